//! Cuts a step's attention into tiles, one for each warp of `kernels/fused/paged_attention.cuh`.

use super::{
    inputs::{AttentionTile, Token},
    shape::StepShape,
};
use crate::{BLOCK_TOKENS, Spans};
use std::ops::Range;

/// A split of fewer keys would spend more on writing and merging its state than on reading them.
const MIN_SPLIT_KEYS: usize = 64;
/// Limits the splits of a range of keys, because one warp merges a token's split-KV states serially.
const MAX_SPLITS: usize = 32;

pub(super) struct AttentionPlan {
    pub tokens: Vec<Token>,
    pub tiles: Vec<AttentionTile>,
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
        let token =
            |(position, row)| Token { position: position as u32, cache_row: row as u32, first_state: 0, states: 0 };
        let mut tokens: Vec<_> = spans.positions().zip(spans.new_rows()).map(token).collect();
        let rectangles = rectangles(spans, shape.tile_tokens());
        let all_keys: usize = rectangles.iter().map(|rectangle| rectangle.keys.len()).sum();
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
        tiles.sort_by_key(|tile| (tile.block_table, tile.first_key));
        Self { tokens, tiles }
    }
}

/// The shared prefixes come first, and then each sequence's own keys.
fn rectangles(spans: &Spans, tile_tokens: usize) -> Vec<Rectangle> {
    let runs = |first: usize, count: usize| {
        (first..first + count).step_by(tile_tokens).map(move |start| start..(start + tile_tokens).min(first + count))
    };
    let mut rectangles = Vec::new();
    let prefixes = spans.cascade.iter().flat_map(|passes| &passes.prefixes.spans);
    for prefix in prefixes.filter(|prefix| prefix.keys > 0) {
        let rectangle = |tokens| Rectangle { tokens, keys: 0..prefix.keys, table: prefix.first_key };
        rectangles.extend(runs(prefix.first_query, prefix.queries).map(rectangle));
    }
    for (index, span) in spans.spans.iter().enumerate() {
        let shared = spans.cascade.as_ref().map_or(0, |passes| span.keys - passes.suffixes.spans[index].keys);
        rectangles.extend(runs(span.first_query, span.queries).map(|tokens| Rectangle {
            keys: shared..spans.visible(span, tokens.end - 1 - span.first_query),
            tokens,
            table: span.first_key,
        }));
    }
    rectangles
}
