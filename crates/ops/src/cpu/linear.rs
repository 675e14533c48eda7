//! Tiles a matmul across threads and caches, and runs each tile's epilogue while the tile is still in cache.

use super::{
    Output, Values, fixed, math,
    microkernel::{Bf16, F16, F32, Format, Int4, Int8, Line, PANEL, Rows, expand, multiply, tiles},
    packing::{pack, with_format},
    pool,
    simd::{LANES, with_lanes},
};
use crate::{Weight, WeightType, linear::Epilogue};
use candle_core::{Result, Tensor};
use rayon::prelude::*;
use std::cell::RefCell;

/// A block of rows and a block of a panel stay in the second-level cache together.
const BLOCK_ROWS: usize = 204;
const BLOCK_DEPTH: usize = 512;
/// Up to this many rows, dequantising the weights in the inner loop is faster than expanding them to f32 first.
const FEW_ROWS: usize = 12;

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = RefCell::new(bytemuck::zeroed_vec((BLOCK_ROWS + BLOCK_DEPTH) * PANEL / LANES));
}

pub struct Linear {
    weights: Weights,
    bias: Vec<f32>,
}

enum Weights {
    Stored(WeightType, Vec<Line>),
    Fixed(fixed::Panels),
}

impl Linear {
    pub fn new(weight: &Weight, bias: Option<Vec<f32>>, bits: Option<fixed::Bits>) -> Result<Self> {
        let bias = bias.unwrap_or_else(|| vec![0.0; weight.rows()]);
        let weights = match bits {
            Some(bits) => Weights::Fixed(fixed::Panels::new(weight, bits)?),
            None => Weights::Stored(weight.dtype(), pack(weight)?),
        };
        Ok(Self { weights, bias })
    }

    pub fn apply(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        let (rows, inputs) = x.dims2()?;
        let x = Values::of(x)?;
        let residual = if let Epilogue::Add(residual) = epilogue { Some(Values::of(residual)?) } else { None };
        let outputs = self.bias.len();
        let gelu = matches!(epilogue, Epilogue::Gelu);
        let output = Output::new(rows, outputs);
        let panels = outputs.div_ceil(PANEL);
        let blocks: Vec<_> = tiles(rows, BLOCK_ROWS).map(|(first, height)| first..first + height).collect();
        let rounded = match &self.weights {
            Weights::Fixed(weights) => fixed::QuantizedActivations::blocks(&x, inputs, &blocks, weights.bits),
            Weights::Stored(..) => Vec::new(),
        };
        let part = |task: usize, scratch: &mut [f32]| {
            let block = task / panels;
            let panel = task % panels;
            let first = blocks[block].start;
            let end = blocks[block].end;
            let (sums, expanded) = scratch.split_at_mut(BLOCK_ROWS * PANEL);
            match &self.weights {
                Weights::Fixed(weights) => weights.multiply(&rounded[block], panel, sums),
                Weights::Stored(dtype, lines) => {
                    let block = Rows { values: &x[first * inputs..], stride: inputs, count: end - first };
                    let weights = bytemuck::cast_slice(&lines[panel * lines.len() / panels..][..lines.len() / panels]);
                    with_format!(*dtype, F => multiply_blocks::<F>(block, weights, sums, expanded));
                }
            }

            let column = panel * PANEL;
            let bias = &self.bias[column..outputs.min(column + PANEL)];
            // SAFETY: `with_lanes!` selects only an instruction set that the processor has, and no other task has this
            // block of this panel.
            unsafe {
                with_lanes!(L, WIDE => for (row, sums) in (first..end).zip(sums.as_chunks_mut::<PANEL>().0) {
                    add(sums, bias);
                    if gelu {
                        for sum in &mut *sums {
                            *sum = math::gelu::<L>(*sum);
                        }
                    }
                    if let Some(residual) = &residual {
                        add(sums, &residual[row * outputs + column..][..bias.len()]);
                    }
                    output.part(row, column, &sums[..bias.len()]);
                })
            }
        };
        pool().install(|| {
            let tasks = (0..blocks.len() * panels).into_par_iter();
            tasks.for_each(|task| SCRATCH.with_borrow_mut(|scratch| part(task, bytemuck::cast_slice_mut(scratch))))
        });
        // SAFETY: the tasks cover every block of every panel.
        unsafe { output.finish() }
    }
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

fn multiply_blocks<F: Format>(rows: Rows, panel: &[u8], sums: &mut [f32], expanded: &mut [f32]) {
    for (index, block) in panel.chunks(BLOCK_DEPTH / F::DEPTH * F::BYTES).enumerate() {
        let rows = Rows { values: &rows.values[index * BLOCK_DEPTH..], ..rows };
        if rows.count <= FEW_ROWS || F::BYTES == F32::BYTES {
            multiply::<F>(rows, block, sums, PANEL, index == 0);
        } else {
            let expanded = &mut expanded[..block.len() / F::BYTES * F::DEPTH * PANEL];
            expand::<F>(block, expanded);
            multiply::<F32>(rows, bytemuck::cast_slice(expanded), sums, PANEL, index == 0);
        }
    }
}
