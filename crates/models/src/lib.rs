//! Weights and forward passes, one module for each architecture.
//!
//! It depends on `vivad-ops` and the optional engines' libraries alone, and knows nothing of requests, text or media.

mod block;
mod checkpoint;
pub mod engines;
pub mod llm;
mod loader;
pub mod sentence;
pub mod vit;
pub mod whisper;
pub mod yunet;

pub use checkpoint::{Checkpoint, Gguf};
pub use loader::Loader;

use candle_core::{DType, Tensor};

/// A matrix's rows on the host, in f32.
fn to_rows(matrix: &Tensor) -> anyhow::Result<Vec<Vec<f32>>> {
    Ok(matrix.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F32)?.to_vec2()?)
}

/// Where each of these packed sequences starts, with its length.
fn packed(lengths: impl IntoIterator<Item = usize>) -> impl Iterator<Item = (usize, usize)> {
    lengths.into_iter().scan(0, |next, length| Some((std::mem::replace(next, *next + length), length)))
}

pub fn softmax(mut values: Vec<f32>) -> Vec<f32> {
    let peak = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    values.iter_mut().for_each(|value| *value = (*value - peak).exp());
    let total = values.iter().map(|&value| f64::from(value)).sum::<f64>() as f32;
    values.iter_mut().for_each(|value| *value /= total);
    values
}

fn add(sums: &mut [f32], terms: Vec<f32>) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
