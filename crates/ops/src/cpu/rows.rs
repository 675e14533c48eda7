//! Operations that treat each row by itself.

use super::{
    Values, math, pool,
    simd::{Portable, vectorised},
};
use crate::Norm;
use candle_core::{Result, Tensor};
use rayon::prelude::*;

/// Fewer values than this are not worth another thread.
const TASK_VALUES: usize = 16_384;

/// A matrix of `x`'s shape, with each row written by `fill(row, input, output)`.
#[inline(always)]
fn map_rows(x: &Tensor, fill: impl Fn(usize, &[f32], &mut [f32]) + Sync) -> Result<Tensor> {
    let input = Values::of(x)?;
    let width = x.dim(1)?;
    let mut output = vec![0.0; x.elem_count()];
    pool().install(|| {
        let rows = output.par_chunks_mut(width).enumerate().with_min_len(TASK_VALUES.div_ceil(width));
        rows.for_each(|(row, output)| {
            vectorised(
                #[inline(always)]
                || fill(row, &input[row * width..][..width], output),
            )
        })
    });
    Tensor::from_vec(output, x.shape(), x.device())
}

#[inline(always)]
fn rms_scale(values: &mut [f32], scale: &[f32], epsilon: f32) {
    let factor = 1.0 / (math::dot(values, values) / values.len() as f32 + epsilon).sqrt();
    for (value, scale) in values.iter_mut().zip(scale) {
        *value = *value * factor * scale;
    }
}

pub fn norm(norm: &Norm, x: &Tensor) -> Result<Tensor> {
    let scale = Values::of(&norm.scale)?;
    let shift = norm.shift.as_ref().map(Values::of).transpose()?;
    map_rows(
        x,
        #[inline(always)]
        |_, input, output| {
            let mean = if shift.is_some() { math::sum(input) / input.len() as f32 } else { 0.0 };
            for (output, input) in output.iter_mut().zip(input) {
                *output = input - mean;
            }
            rms_scale(output, &scale, norm.epsilon);
            for (output, shift) in output.iter_mut().zip(shift.as_deref().unwrap_or_default()) {
                *output += shift;
            }
        },
    )
}

pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let up = Values::of(up)?;
    map_rows(
        gate,
        #[inline(always)]
        |row, gate, output| {
            for ((output, gate), up) in output.iter_mut().zip(gate).zip(&up[row * gate.len()..]) {
                *output = gate / (1.0 + math::exp::<Portable>(-gate)) * up;
            }
        },
    )
}

pub fn rope(x: &Tensor, angles: &Tensor, norm: Option<&Norm>) -> Result<Tensor> {
    let width = angles.dim(1)?;
    let angles = Values::of(angles)?;
    let scale = norm.map(|norm| Values::of(&norm.scale)).transpose()?;
    map_rows(
        x,
        #[inline(always)]
        |row, input, output| {
            output.copy_from_slice(input);
            let (cos, sin) = angles[row * width..][..width].split_at(width / 2);
            for head in output.chunks_exact_mut(width) {
                if let Some((norm, scale)) = norm.zip(scale.as_deref()) {
                    rms_scale(head, scale, norm.epsilon);
                }
                let (first, second) = head.split_at_mut(width / 2);
                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        },
    )
}

/// The orthonormal Walsh-Hadamard transform of each head.
pub fn hadamard(x: &Tensor, head_dim: usize) -> Result<Tensor> {
    let factor = (head_dim as f32).sqrt().recip();
    map_rows(
        x,
        #[inline(always)]
        |_, input, output| {
            for (output, input) in output.iter_mut().zip(input) {
                *output = input * factor;
            }
            for distance in (0..head_dim.ilog2()).map(|stage| 1 << stage) {
                for pairs in output.chunks_exact_mut(2 * distance) {
                    let (low, high) = pairs.split_at_mut(distance);
                    for (a, b) in low.iter_mut().zip(high) {
                        (*a, *b) = (*a + *b, *a - *b);
                    }
                }
            }
        },
    )
}

/// Fake-quantises each row to symmetric int8, with the row's absmax mapped to 127. The result stays in f32.
pub fn round_to_int8(x: &Tensor) -> Result<Tensor> {
    map_rows(
        x,
        #[inline(always)]
        |_, input, output| {
            let step = (math::absmax(input) / 127.0).max(f32::MIN_POSITIVE);
            for (output, input) in output.iter_mut().zip(input) {
                *output = (input / step).round_ties_even() * step;
            }
        },
    )
}
