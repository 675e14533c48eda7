//! Tiled attention with a running softmax: only one tile of scores exists at a time.

use super::{
    Output, Values, math, pool,
    product::{F32, Line, PANEL, Rows, multiply},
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
const WIDEST_HEAD: usize = 128;

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> =
        RefCell::new(bytemuck::zeroed_vec((TILE_ROWS + 2 * WIDEST_HEAD) * TILE_KEYS / LANES));
}

pub fn append(store: &mut [f32], layout: KvLayout, keys: &Tensor, values: &Tensor, spans: &Spans) -> Result<()> {
    let width = layout.head_width;
    for (source, first) in [(keys, layout.first_key), (values, layout.first_value)] {
        let (stride, source) = (source.stride()[0], Values::of(source)?);
        for (token, row) in spans.new_rows().enumerate() {
            for head in 0..layout.heads {
                store[first + layout.offset(head, row)..][..width]
                    .copy_from_slice(&source[token * stride + head * width..][..width]);
            }
        }
    }
    Ok(())
}

pub fn attention(queries: &Tensor, kv: &[f32], layout: KvLayout, spans: &Spans) -> Result<Tensor> {
    let (tokens, width) = queries.dims2()?;
    let (stride, queries) = (queries.stride()[0], Values::of(queries)?);
    let group = width / layout.head_width / layout.heads;
    let mut tasks = Vec::new();
    for span in &spans.spans {
        let rows = span.queries * group;
        let parts = rows.div_ceil(TASK_ROWS);
        for head in 0..layout.heads {
            let part = |part| rows * part / parts..rows * (part + 1) / parts;
            tasks.extend((0..parts).map(|i| Task { kv, layout, spans, span, head, group, rows: part(i) }));
        }
    }
    let output = Output::new(tokens, width);
    pool().install(|| {
        tasks.par_iter().for_each(|task| {
            SCRATCH.with_borrow_mut(|scratch| {
                let scratch = bytemuck::cast_slice_mut(scratch);
                // SAFETY: the macro runs only what the processor has.
                unsafe {
                    with_lanes!(L, WIDE => match layout.head_width {
                        32 => task.run::<L, 32>(&queries, stride, scratch, &output),
                        64 => task.run::<L, 64>(&queries, stride, scratch, &output),
                        _ => task.run::<L, WIDEST_HEAD>(&queries, stride, scratch, &output),
                    })
                }
            })
        })
    });
    // SAFETY: the tasks cover every head of every token.
    unsafe { output.finish() }
}

/// Some query rows of one sequence against one of its key heads. A row is a token and one of the
/// `group` query heads that share that key head, so the keys are read once for them all.
struct Task<'a> {
    kv: &'a [f32],
    layout: KvLayout,
    spans: &'a Spans,
    span: &'a Span,
    head: usize,
    group: usize,
    rows: Range<usize>,
}

/// A softmax taken tile by tile.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

impl Softmax {
    /// Turns the first `visible` scores into weights and the rest into 0, and rescales `sums` to match.
    #[inline(always)]
    fn weigh<L: Lanes>(&mut self, scores: &mut [f32], visible: usize, sums: &mut [f32]) {
        let (scores, hidden) = scores.split_at_mut(visible.min(scores.len()));
        hidden.fill(0.0);
        let peak = math::max(scores).max(self.peak);
        for score in &mut *scores {
            *score = math::exp::<L>(*score - peak);
        }
        let shrink = math::exp::<L>(self.peak - peak);
        for sum in sums {
            *sum *= shrink;
        }
        *self = Self { peak, total: self.total * shrink + math::sum(scores) };
    }
}

impl Task<'_> {
    #[inline(always)]
    fn run<L: Lanes, const WIDTH: usize>(
        &self,
        all_queries: &[f32],
        stride: usize,
        scratch: &mut [f32],
        output: &Output,
    ) {
        let place = |row: usize| {
            (self.span.first_query + row / self.group, (self.head * self.group + row % self.group) * WIDTH)
        };
        let visible = |index: usize| self.spans.visible(self.span, (self.rows.start + index) / self.group);
        let (count, padded, scale) = (self.rows.len(), WIDTH.max(PANEL), (WIDTH as f32).powf(-0.5));
        let mut queries = vec![[0.0; WIDTH]; count];
        for (query, (token, column)) in queries.iter_mut().zip(self.rows.clone().map(place)) {
            for (scaled, value) in query.iter_mut().zip(&all_queries[token * stride + column..][..WIDTH]) {
                *scaled = value * scale;
            }
        }
        let mut sums = vec![0.0; count * padded];
        let mut softmaxes = vec![Softmax { peak: f32::NEG_INFINITY, total: 0.0 }; count];
        let (scores, panels) = scratch.split_at_mut(TILE_ROWS * TILE_KEYS);
        let (key_panels, value_panels) = panels.split_at_mut(WIDEST_HEAD * TILE_KEYS);

        let mut offsets = [0; TILE_KEYS];
        for first_key in (0..visible(count - 1)).step_by(TILE_KEYS) {
            let offsets = &mut offsets[..TILE_KEYS.min(visible(count - 1) - first_key)];
            for (key, offset) in offsets.iter_mut().enumerate() {
                *offset = self.layout.offset(self.head, self.spans.key_row(self.span, first_key + key));
            }
            if count >= FEW_ROWS {
                self.pack::<WIDTH>(offsets, key_panels, value_panels);
            }
            for first in (0..count).step_by(TILE_ROWS) {
                let rows = TILE_ROWS.min(count - first);
                let keys = visible(first + rows - 1).saturating_sub(first_key).min(offsets.len());
                let (queries, sums) = (&queries[first..][..rows], &mut sums[first * padded..][..rows * padded]);
                if count < FEW_ROWS {
                    self.score_directly::<L, WIDTH>(queries, &offsets[..keys], scores);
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
                    self.mix_directly::<WIDTH>(scores, &offsets[..keys], sums);
                } else {
                    let weights = Rows { values: scores, stride: TILE_KEYS, count: rows };
                    for (index, panel) in value_panels.chunks(TILE_KEYS * PANEL).take(padded / PANEL).enumerate() {
                        let panel = bytemuck::cast_slice(&panel[..keys * PANEL]);
                        multiply::<F32>(weights, panel, &mut sums[index * PANEL..], padded, false);
                    }
                }
            }
        }
        for ((row, sums), softmax) in self.rows.clone().zip(sums.chunks_exact_mut(padded)).zip(softmaxes) {
            for sum in &mut *sums {
                *sum /= softmax.total;
            }
            let (token, column) = place(row);
            // SAFETY: no other task has this head of this token.
            unsafe { output.part(token, column, &sums[..WIDTH]) }
        }
    }

    #[inline(always)]
    fn pack<const WIDTH: usize>(&self, offsets: &[usize], key_panels: &mut [f32], value_panels: &mut [f32]) {
        for (key, offset) in offsets.iter().enumerate() {
            let column = &mut key_panels[key / PANEL * WIDTH * PANEL + key % PANEL..][..(WIDTH - 1) * PANEL + 1];
            for (depth, value) in self.kv[self.layout.first_key + offset..][..WIDTH].iter().enumerate() {
                column[depth * PANEL] = *value;
            }
            for (index, part) in self.kv[self.layout.first_value + offset..][..WIDTH].chunks(PANEL).enumerate() {
                value_panels[(index * TILE_KEYS + key) * PANEL..][..part.len()].copy_from_slice(part);
            }
        }
    }

    #[inline(always)]
    fn score_directly<L: Lanes, const WIDTH: usize>(
        &self,
        queries: &[[f32; WIDTH]],
        offsets: &[usize],
        scores: &mut [f32],
    ) {
        for (index, offset) in offsets.iter().enumerate() {
            let key = &self.kv[self.layout.first_key + offset..][..WIDTH];
            for line in (0..WIDTH).step_by(LANES) {
                L::prefetch(self.kv.as_ptr().wrapping_add(self.layout.first_value + offset + line).cast());
                L::prefetch(key.as_ptr().wrapping_add(8 * self.layout.row_stride + line).cast());
            }
            for (row, query) in queries.iter().enumerate() {
                scores[row * TILE_KEYS + index] = math::dot(query, key);
            }
        }
    }

    #[inline(always)]
    fn mix_directly<const WIDTH: usize>(&self, weights: &[f32], offsets: &[usize], sums: &mut [f32]) {
        for (sums, weights) in sums.chunks_exact_mut(WIDTH.max(PANEL)).zip(weights.chunks(TILE_KEYS)) {
            let mut mixed = [0.0; WIDTH];
            for (weight, offset) in weights.iter().zip(offsets) {
                let value = &self.kv[self.layout.first_value + offset..][..WIDTH];
                for i in 0..WIDTH {
                    mixed[i] += weight * value[i];
                }
            }
            for (sum, mixed) in sums.iter_mut().zip(mixed) {
                *sum += mixed;
            }
        }
    }
}
