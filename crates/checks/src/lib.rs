//! `vivad doctor`, `vivad bench` and the kernels' trial, which compare vivad with plain references and with
//! candle-transformers as the baseline.
//!
//! It depends on `vivad-engine`, `-models`, `-ops` and `-scheduler`.

mod baseline;
pub mod bench;
pub mod doctor;
mod llm_steps;
pub mod trial;

pub use vivad_ops::PTX;

use anyhow::Result;
use candle_core::{DType, Tensor};
use vivad_models::llm;
use vivad_ops::{Device, Lora, LoraWeights, Weight, WeightType};

/// Values between `-spread` and `spread`.
fn noise(seed: u64, [rows, columns]: [usize; 2], spread: f32) -> Result<Vec<f32>> {
    Ok(Weight::seeded(seed, WeightType::F32, [rows, columns], 0.0, spread)?.values()?)
}

fn flat(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

fn factors(seed: u64, rank: usize, [outputs, inputs]: [usize; 2]) -> Result<LoraWeights> {
    let lora_a = noise(seed, [rank, inputs], (inputs as f32).sqrt().recip())?;
    Ok(LoraWeights { rank, lora_a, lora_b: noise(seed + 1, [rank, outputs], 0.2)? })
}

/// An adapter on every projection.
fn seeded_adapter(seed: u64, rank: usize, model: &llm::Config, device: &Device) -> Result<Lora> {
    let shapes = model.shapes().repeat(model.layers).into_iter().zip(seed << 16..);
    Ok(Lora::new(shapes.map(|(shape, seed)| factors(seed, rank, shape).map(Some)).collect::<Result<_>>()?, device)?)
}

/// A narrow Qwen3 whose vocabulary ends partway through a block of the fused matmul, and through a word of a token
/// mask.
fn tiny_llm(heads: usize, kv_heads: usize, head_dim: usize, layers: usize) -> Result<llm::Config> {
    llm::Config::from_json(&serde_json::json!({
        "model_type": "qwen3", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim, "vocab_size": 1100,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    }))
}

/// Token ids that every vocabulary has.
fn tokens(seed: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| (2 + (seed * 101 + index * 37) % 251) as u32).collect()
}
