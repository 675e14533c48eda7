//! `vivad doctor` and `vivad bench`, which hold vivad against plain references and stock candle-transformers.
//!
//! It depends on `vivad-engine`, `-models` and `-ops`.

pub mod bench;
pub mod doctor;
mod stock;

use anyhow::Result;
use candle_core::{DType, Tensor};
use vivad_models::llm;
use vivad_ops::{Device, Factors, LowRank, Weight, WeightType};

/// Values between `-spread` and `spread`.
fn noise(seed: u64, [rows, columns]: [usize; 2], spread: f32) -> Result<Vec<f32>> {
    Ok(Weight::seeded(seed, WeightType::F32, [rows, columns], 0.0, spread)?.values()?)
}

fn flat(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

fn factors(seed: u64, rank: usize, [outputs, inputs]: [usize; 2]) -> Result<Factors> {
    let down = noise(seed, [rank, inputs], (inputs as f32).sqrt().recip())?;
    Ok(Factors { rank, down, up: noise(seed + 1, [rank, outputs], 0.2)? })
}

/// An adapter on every projection.
fn seeded_adapter(seed: u64, rank: usize, model: &llm::Config, device: &Device) -> Result<LowRank> {
    let shapes = model.shapes().repeat(model.layers).into_iter().zip(seed << 16..);
    Ok(LowRank::new(shapes.map(|(shape, seed)| factors(seed, rank, shape).map(Some)).collect::<Result<_>>()?, device)?)
}

/// Token ids that every vocabulary has.
fn tokens(seed: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| (2 + (seed * 101 + index * 37) % 251) as u32).collect()
}
