//! Cuts a step's attention into tiles, each for a block of `kernels/fused/prefill_attention.cuh` or for a warp of
//! `paged_attention.cuh`.

use super::shape::{PREFILL_WARPS, StepShape};
use crate::{BLOCK_TOKENS, Spans};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// A split of fewer keys would spend more on writing and merging its state than on reading them.
const MIN_SPLIT_KEYS: usize = 64;
/// Limits the splits of a range of keys, because one warp merges a token's split-KV states serially.
const MAX_SPLITS: usize = 32;

pub(super) struct AttentionPlan {
    pub tokens: Vec<Token>,
    pub tiles: Vec<AttentionTile>,
    /// How many of the tiles, from the first on, are `prefill_attention`'s.
    pub prefill_tiles: usize,
}

/// Up to one tile's worth of query tokens, with a range of keys that they attend to, before split-KV divides that
/// range.
struct Rectangle {
    tokens: Range<usize>,
    keys: Range<usize>,
    /// Where the sequence's blocks start in the batch's table.
    table: usize,
}

impl AttentionPlan {
    /// `block_tables` is the offset at which the kernel finds the batch's table.
    pub fn new(spans: &Spans, shape: &StepShape, block_tables: u32) -> Self {
        let token = |(position, row)| Token { position: position as u32, cache_row: row as u32, ..Token::default() };
        let mut tokens: Vec<_> = spans.positions().zip(spans.new_rows()).map(token).collect();
        let rectangles = rectangles(spans, shape);
        let warps = |rectangle: &Rectangle| rectangle.tokens.len().div_ceil(shape.tile_tokens());
        let all_keys: usize = rectangles.iter().map(|rectangle| warps(rectangle) * rectangle.keys.len()).sum();
        let split_keys = all_keys.div_ceil(shape.split_tiles()).max(MIN_SPLIT_KEYS);
        let mut tiles = Vec::new();
        for Rectangle { tokens: own, keys, table } in rectangles {
            let splits = keys.len().div_ceil(split_keys).min(MAX_SPLITS);
            let each = keys.len().div_ceil(splits).next_multiple_of(BLOCK_TOKENS);
            for first_key in keys.clone().step_by(each) {
                tiles.push(AttentionTile {
                    first_token: own.start as u32,
                    tokens: own.len() as u32,
                    first_key: first_key as u32,
                    end_key: keys.end.min(first_key + each) as u32,
                    block_table: block_tables + table as u32,
                    // The tile's tokens all have the same count of states so far, because every rectangle of one prefix
                    // is split alike.
                    state: tokens[own.start].states,
                });
                tokens[own.clone()].iter_mut().for_each(|token| token.states += 1);
            }
        }
        let mut first_state = 0;
        for token in &mut tokens {
            token.first_state = first_state;
            first_state += token.states;
        }
        // Sorting puts tiles that read the same keys on neighbouring warps, which then find those keys in the L1 cache.
        let is_prefill = |tile: &AttentionTile| shape.is_prefill_tile(tile.tokens as usize);
        tiles.sort_by_key(|tile| (!is_prefill(tile), tile.block_table, tile.first_key));
        Self { tokens, prefill_tiles: tiles.partition_point(is_prefill), tiles }
    }
}

/// Cuts `count` tokens into runs that each make a tile.
fn runs(first: usize, count: usize, shape: &StepShape) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    let mut rest = first..first + count;
    while !rest.is_empty() {
        let warps = if shape.is_prefill_tile(rest.len()) { PREFILL_WARPS } else { 1 };
        let end = rest.end.min(rest.start + warps * shape.tile_tokens());
        runs.push(rest.start..end);
        rest.start = end;
    }
    runs
}

/// The shared prefixes come first, and then each sequence's own keys.
fn rectangles(spans: &Spans, shape: &StepShape) -> Vec<Rectangle> {
    let mut rectangles = Vec::new();
    let prefixes = spans.cascade.iter().flat_map(|passes| &passes.prefixes.spans);
    for prefix in prefixes.filter(|prefix| prefix.keys > 0) {
        let rectangle = |tokens| Rectangle { tokens, keys: 0..prefix.keys, table: prefix.first_key };
        rectangles.extend(runs(prefix.first_query, prefix.queries, shape).into_iter().map(rectangle));
    }
    for (index, span) in spans.spans.iter().enumerate() {
        let shared = spans.cascade.as_ref().map_or(0, |passes| span.keys - passes.suffixes.spans[index].keys);
        rectangles.extend(runs(span.first_query, span.queries, shape).into_iter().map(|tokens| Rectangle {
            keys: shared..spans.visible(span, tokens.end - 1 - span.first_query),
            tokens,
            table: span.first_key,
        }));
    }
    rectangles
}

/// The addresses of an adapter's values and of its index, or zeros for none.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Adapter {
    pub factors: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Token {
    pub position: u32,
    pub cache_row: u32,
    pub first_state: u32,
    pub states: u32,
    pub adapter: Adapter,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AttentionTile {
    pub first_token: u32,
    pub tokens: u32,
    pub first_key: u32,
    pub end_key: u32,
    pub block_table: u32,
    pub state: u32,
}
