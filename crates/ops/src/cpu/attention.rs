//! Tiled attention with an online softmax: only one tile of scores exists at a time.

use super::{
    Output, Values,
    kv::{Kv, KvTile},
    math,
    microkernel::{F32, Line, PANEL, Rows, multiply},
    pool,
    simd::{LANES, Lanes, with_lanes},
};
use crate::{Spans, attention::KvLayout, spans::Span};
use candle_core::{Result, Tensor};
use rayon::prelude::*;
use std::{cell::RefCell, ops::Range};

/// Query rows in a task, keys in a tile, and query rows in a tile.
const TASK_ROWS: usize = 768;
const TILE_KEYS: usize = 256;
const TILE_ROWS: usize = 24;
/// Below this many query rows, packing the keys into panels costs more than it saves.
const FEW_ROWS: usize = 9;
/// A shared prefix is split into tasks of this many keys (split-KV), or it would give too few tasks for the threads.
const SHARED_KEYS: usize = 1024;
const WIDEST_HEAD: usize = 128;

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> =
        RefCell::new(bytemuck::zeroed_vec((TILE_ROWS + 4 * WIDEST_HEAD) * TILE_KEYS / LANES));
}

pub fn attention(queries: &Tensor, kv: Kv, layout: KvLayout, spans: &Spans) -> Result<Tensor> {
    let (tokens, width) = queries.dims2()?;
    let stride = queries.stride()[0];
    let queries = Values::of(queries)?;
    let group = width / layout.head_dim / layout.heads;
    let tasks = |spans, most_keys| Task::all(kv, layout, spans, group, most_keys);
    let (shared, own) = match &spans.cascade {
        Some(passes) => (tasks(&passes.prefixes, SHARED_KEYS), tasks(&passes.suffixes, usize::MAX)),
        None => (Vec::new(), tasks(spans, usize::MAX)),
    };
    let output = Output::new(tokens, width);
    pool().install(|| {
        let shared: Vec<_> = shared.par_iter().map(|task| (task, task.attend(&queries, stride))).collect();
        own.par_iter().for_each(|task| {
            let mut state = task.attend(&queries, stride);
            for (other, theirs) in shared.iter().filter(|(other, _)| other.head == task.head) {
                let rows = task.batch_rows();
                let their_rows = other.batch_rows();
                for row in rows.start.max(their_rows.start)..rows.end.min(their_rows.end) {
                    state.merge(row - rows.start, theirs, row - their_rows.start);
                }
            }
            task.store(state, &output)
        })
    });
    // SAFETY: the tasks cover every head of every token.
    unsafe { output.finish() }
}

/// Some query rows of one sequence against one of its key heads. A row is a token and one of the
/// `group` query heads that share that key head, so the keys are read once for them all.
struct Task<'a> {
    kv: Kv<'a>,
    layout: KvLayout,
    spans: &'a Spans,
    span: &'a Span,
    head: usize,
    group: usize,
    rows: Range<usize>,
    keys: Range<usize>,
}

/// A task's attention state: the weighted sums of values, not yet divided by the softmax row sums.
struct AttentionState {
    sums: Vec<f32>,
    stride: usize,
    softmaxes: Vec<Softmax>,
}

impl AttentionState {
    /// Merges in the same query's split-KV state over another range of keys.
    fn merge(&mut self, row: usize, other: &Self, other_row: usize) {
        let ours = self.softmaxes[row];
        let theirs = other.softmaxes[other_row];
        let row_max = ours.row_max.max(theirs.row_max);
        let kept = (ours.row_max - row_max).exp();
        let added = (theirs.row_max - row_max).exp();
        let sums = &mut self.sums[row * self.stride..][..self.stride];
        for (sum, other) in sums.iter_mut().zip(&other.sums[other_row * self.stride..]) {
            *sum = kept * *sum + added * other;
        }
        self.softmaxes[row] = Softmax { row_max, row_sum: kept * ours.row_sum + added * theirs.row_sum };
    }
}

/// The state of an online softmax.
#[derive(Clone, Copy)]
struct Softmax {
    row_max: f32,
    row_sum: f32,
}

impl Softmax {
    /// Turns the first `visible` scores into weights and the rest into 0, and rescales `sums` to match.
    #[inline(always)]
    fn weigh<L: Lanes>(&mut self, scores: &mut [f32], visible: usize, sums: &mut [f32]) {
        let (scores, hidden) = scores.split_at_mut(visible.min(scores.len()));
        hidden.fill(0.0);
        let row_max = math::max(scores).max(self.row_max);
        for score in &mut *scores {
            *score = math::exp::<L>(*score - row_max);
        }
        let rescale = math::exp::<L>(self.row_max - row_max);
        for sum in sums {
            *sum *= rescale;
        }
        *self = Self { row_max, row_sum: self.row_sum * rescale + math::sum(scores) };
    }
}

impl<'a> Task<'a> {
    fn all(kv: Kv<'a>, layout: KvLayout, spans: &'a Spans, group: usize, most_keys: usize) -> Vec<Self> {
        let mut tasks = Vec::new();
        for span in &spans.spans {
            let rows = span.queries * group;
            let parts = rows.div_ceil(TASK_ROWS);
            for (head, part) in (0..layout.heads).flat_map(|head| (0..parts).map(move |part| (head, part))) {
                tasks.extend((0..span.keys).step_by(most_keys).map(|first| {
                    let rows = rows * part / parts..rows * (part + 1) / parts;
                    let keys = first..first + most_keys;
                    Self { kv, layout, spans, span, head, group, rows, keys }
                }));
            }
        }
        tasks
    }

    /// The task's query rows, counted from the start of the batch.
    fn batch_rows(&self) -> Range<usize> {
        let first = self.span.first_query * self.group;
        first + self.rows.start..first + self.rows.end
    }

    /// Each row's token and column.
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.batch_rows()
            .map(|row| (row / self.group, (self.head * self.group + row % self.group) * self.layout.head_dim))
    }

    fn attend(&self, queries: &[f32], stride: usize) -> AttentionState {
        SCRATCH.with_borrow_mut(|scratch| {
            let scratch = bytemuck::cast_slice_mut(scratch);
            // SAFETY: `with_lanes!` selects only an instruction set that the processor has.
            unsafe {
                with_lanes!(L, WIDE => match self.layout.head_dim {
                    32 => self.run::<L, 32>(queries, stride, scratch),
                    64 => self.run::<L, 64>(queries, stride, scratch),
                    _ => self.run::<L, WIDEST_HEAD>(queries, stride, scratch),
                })
            }
        })
    }

    fn store(&self, AttentionState { mut sums, stride, softmaxes }: AttentionState, output: &Output) {
        for (((token, column), sums), softmax) in self.places().zip(sums.chunks_exact_mut(stride)).zip(softmaxes) {
            let sums = &mut sums[..self.layout.head_dim];
            for sum in &mut *sums {
                *sum /= softmax.row_sum;
            }
            // SAFETY: no other task that stores has this head of this token.
            unsafe { output.part(token, column, sums) }
        }
    }

    #[inline(always)]
    fn run<L: Lanes, const WIDTH: usize>(
        &self,
        all_queries: &[f32],
        stride: usize,
        scratch: &mut [f32],
    ) -> AttentionState {
        let visible = |index: usize| self.spans.visible(self.span, (self.rows.start + index) / self.group);
        let count = self.rows.len();
        let padded = WIDTH.max(PANEL);
        let scale = (WIDTH as f32).powf(-0.5);
        let mut queries = vec![[0.0; WIDTH]; count];
        for (query, (token, column)) in queries.iter_mut().zip(self.places()) {
            for (scaled, value) in query.iter_mut().zip(&all_queries[token * stride + column..][..WIDTH]) {
                *scaled = value * scale;
            }
        }
        let mut sums = vec![0.0; count * padded];
        let mut softmaxes = vec![Softmax { row_max: f32::NEG_INFINITY, row_sum: 0.0 }; count];
        let (scores, panels) = scratch.split_at_mut(TILE_ROWS * TILE_KEYS);
        let (panels, expanded) = panels.split_at_mut(2 * WIDEST_HEAD * TILE_KEYS);
        let (key_panels, value_panels) = panels.split_at_mut(WIDEST_HEAD * TILE_KEYS);

        let mut offsets = [0; TILE_KEYS];
        let end = visible(count - 1).min(self.keys.end);
        for first_key in (self.keys.start..end).step_by(TILE_KEYS) {
            let offsets = &mut offsets[..TILE_KEYS.min(end - first_key)];
            for (key, offset) in offsets.iter_mut().enumerate() {
                *offset = self.layout.offset(self.head, self.spans.key_row(self.span, first_key + key));
            }
            let tile = self.kv.tile::<WIDTH>(self.layout, offsets, expanded);
            if count >= FEW_ROWS {
                Self::pack::<WIDTH>(tile, key_panels, value_panels);
            }
            for first in (0..count).step_by(TILE_ROWS) {
                let rows = TILE_ROWS.min(count - first);
                let keys = visible(first + rows - 1).saturating_sub(first_key).min(tile.offsets.len());
                let seen = KvTile { offsets: &tile.offsets[..keys], ..tile };
                let queries = &queries[first..][..rows];
                let sums = &mut sums[first * padded..][..rows * padded];
                if count < FEW_ROWS {
                    self.score_directly::<L, WIDTH>(queries, seen, scores);
                } else {
                    let queries = Rows { values: queries.as_flattened(), stride: WIDTH, count: rows };
                    for (index, panel) in key_panels.chunks(WIDTH * PANEL).take(keys.div_ceil(PANEL)).enumerate() {
                        multiply::<F32>(
                            queries,
                            bytemuck::cast_slice(panel),
                            &mut scores[index * PANEL..],
                            TILE_KEYS,
                            true,
                        );
                    }
                }
                for (row, sums) in sums.chunks_exact_mut(padded).enumerate() {
                    let visible = visible(first + row).saturating_sub(first_key);
                    softmaxes[first + row].weigh::<L>(&mut scores[row * TILE_KEYS..][..keys], visible, sums);
                }
                if count < FEW_ROWS {
                    Self::mix_directly::<WIDTH>(scores, seen, sums);
                } else {
                    let weights = Rows { values: scores, stride: TILE_KEYS, count: rows };
                    for (index, panel) in value_panels.chunks(TILE_KEYS * PANEL).take(padded / PANEL).enumerate() {
                        let panel = bytemuck::cast_slice(&panel[..keys * PANEL]);
                        multiply::<F32>(weights, panel, &mut sums[index * PANEL..], padded, false);
                    }
                }
            }
        }
        AttentionState { sums, stride: padded, softmaxes }
    }

    #[inline(always)]
    fn pack<const WIDTH: usize>(tile: KvTile, key_panels: &mut [f32], value_panels: &mut [f32]) {
        for (key, &offset) in tile.offsets.iter().enumerate() {
            let column = &mut key_panels[key / PANEL * WIDTH * PANEL + key % PANEL..][..(WIDTH - 1) * PANEL + 1];
            for (depth, value) in tile.keys[offset..][..WIDTH].iter().enumerate() {
                column[depth * PANEL] = *value;
            }
            for (index, part) in tile.values[offset..][..WIDTH].chunks(PANEL).enumerate() {
                value_panels[(index * TILE_KEYS + key) * PANEL..][..part.len()].copy_from_slice(part);
            }
        }
    }

    #[inline(always)]
    fn score_directly<L: Lanes, const WIDTH: usize>(&self, queries: &[[f32; WIDTH]], tile: KvTile, scores: &mut [f32]) {
        for (index, &offset) in tile.offsets.iter().enumerate() {
            let key = &tile.keys[offset..][..WIDTH];
            for line in (0..WIDTH).step_by(LANES) {
                L::prefetch(tile.values.as_ptr().wrapping_add(offset + line).cast());
                L::prefetch(key.as_ptr().wrapping_add(8 * self.layout.row_stride + line).cast());
            }
            for (row, query) in queries.iter().enumerate() {
                scores[row * TILE_KEYS + index] = math::dot(query, key);
            }
        }
    }

    #[inline(always)]
    fn mix_directly<const WIDTH: usize>(weights: &[f32], tile: KvTile, sums: &mut [f32]) {
        for (sums, weights) in sums.chunks_exact_mut(WIDTH.max(PANEL)).zip(weights.chunks(TILE_KEYS)) {
            let mut tile_sums = [0.0; WIDTH];
            for (weight, &offset) in weights.iter().zip(tile.offsets) {
                let value = &tile.values[offset..][..WIDTH];
                for i in 0..WIDTH {
                    tile_sums[i] += weight * value[i];
                }
            }
            for (sum, tile_sum) in sums.iter_mut().zip(tile_sums) {
                *sum += tile_sum;
            }
        }
    }
}
