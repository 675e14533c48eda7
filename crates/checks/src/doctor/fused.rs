//! The fused LLM step on a GPU, against the same model on the CPU.

use super::{Comparison, Doctor, rows};
use crate::{llm_steps, tiny_llm};
use anyhow::Result;
use vivad_models::{Checkpoint, llm};
use vivad_ops::{Device, KernelPath, KvType, Target, WeightType};

const LAYERS: usize = 2;

pub(super) fn run(doctor: &mut Doctor) {
    if doctor.device.target() != Target::Cuda {
        return;
    }
    // An int8 KV cache needs a wider tolerance, because a value may round up on one device and down on the other.
    for (kv_type, cache, tolerance) in [(KvType::Float, "f16", 6e-3), (KvType::Int8, "int8", 2e-2)] {
        // Three query heads for each KV head leave a row of every attention tile unused.
        for (heads, kv_heads, head_dim) in [(4, 1, 128), (12, 4, 64)] {
            doctor.check(format!("fused step, heads of {head_dim}, {cache} cache"), tolerance, |device| {
                let config = tiny_llm(heads, kv_heads, head_dim, LAYERS)?;
                against_cpu(&config, &seeded(&config), kv_type, device)
            });
        }
    }
    // Qwen3's own pass 65,504 at the input of `down_proj`.
    doctor.check("fused step, activations past the range of f16", 6e-3, |device| {
        let config = tiny_llm(2, 1, 128, LAYERS)?;
        let weights = seeded(&config).with_gains(&[("post_attention_layernorm.weight", 1000.0)]);
        against_cpu(&config, &weights, KvType::Float, device)
    });
    // The matrices of one projection share the power of two that brings their scales into the range of f16.
    doctor.check("fused step, weights of very different sizes", 6e-3, |device| {
        let config = tiny_llm(2, 1, 128, LAYERS)?;
        let weights = seeded(&config).with_gains(&[("q_proj.weight", 200.0), ("gate_proj.weight", 200.0)]);
        against_cpu(&config, &weights, KvType::Float, device)
    });
    doctor.check("fused step, replayed as graphs", 0.0, |device| {
        let config = tiny_llm(2, 1, 128, 1)?;
        let [replayed, launched] = [KernelPath::FusedGraphs, KernelPath::Fused]
            .map(|kernels| logits(&config, &seeded(&config), kernels, KvType::Int8, device));
        rows(replayed?, launched?)
    });
    doctor.check("sampler", 0.0, |device| {
        let weights = Checkpoint::seeded(WeightType::Q4K, 1);
        let model = llm_steps::load(&tiny_llm(2, 1, 128, 1)?, &weights, KernelPath::Fused, KvType::Float, device)?;
        let samples = llm_steps::samples(&model, &mut model.cache(2)?)?;
        Ok((samples.got, samples.expected, 1))
    });
}

fn seeded(config: &llm::Config) -> Checkpoint {
    Checkpoint::seeded(WeightType::Q4K, config.layers).with_qkv_biases()
}

fn against_cpu(config: &llm::Config, weights: &Checkpoint, kv_type: KvType, device: &Device) -> Result<Comparison> {
    rows(
        logits(config, weights, KernelPath::Fused, kv_type, device)?,
        logits(config, weights, KernelPath::Plain, kv_type, &Device::cpu())?,
    )
}

fn logits(
    config: &llm::Config,
    weights: &Checkpoint,
    kernels: KernelPath,
    kv_type: KvType,
    device: &Device,
) -> Result<Vec<Vec<f32>>> {
    let model = llm_steps::load(config, weights, kernels, kv_type, device)?;
    llm_steps::logits(&model, &mut model.cache(llm_steps::BLOCKS)?, &llm_steps::adapters(config, device)?)
}
