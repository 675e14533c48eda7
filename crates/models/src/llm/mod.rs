//! Qwen3 and the Llama family, over a paged KV cache.

mod adapter;
mod config;
mod load;

pub use adapter::{AdapterConfig, load_adapter};
pub use config::{ARCHITECTURES, Config, PROJECTIONS};
pub use load::{fused_obstacle, matrix_types};
pub use vivad_ops::Sequence;

use anyhow::Result;
use vivad_ops::{
    BLOCK_TOKENS, Device, EagerStep, FusedLogits, FusedStep, KernelPath, KvCache, KvType, LlmBatch, LlmOps, Norm,
    Projection, QkNorm, Sample, SamplerRow, Weight, sample_rows,
};

/// How a model is run. The limits size the fused step's buffers.
#[derive(Clone, Copy)]
pub struct Options {
    pub kernels: KernelPath,
    pub kv_type: KvType,
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_lora_rank: usize,
}

pub struct Llm {
    config: Config,
    options: Options,
    embeddings: Weight,
    layers: Vec<Layer>,
    norm: Norm,
    lm_head: Projection,
    device: Device,
}

struct Layer {
    attention_norm: Norm,
    qkv: Projection,
    qk_norm: Option<QkNorm>,
    output: Projection,
    mlp_norm: Norm,
    gate_up: Projection,
    down: Projection,
}

/// Each layer's keys and values, and on the fused path the buffers and graphs of the steps that use them.
pub struct Cache {
    layers: Vec<KvCache>,
    fused: Option<FusedStep>,
}

/// A row of logits for each output of each sequence, in order. On the fused path they are still being computed.
pub enum Logits<'a> {
    Fused(FusedLogits<'a>),
    Host(Vec<Vec<f32>>),
}

impl Logits<'_> {
    /// A row that is not finite gives `None`.
    pub fn sample(self, rows: &[SamplerRow]) -> Result<Vec<Option<Sample>>> {
        match self {
            Self::Fused(logits) => Ok(logits.sample(rows)?),
            Self::Host(logits) => Ok(sample_rows(rows, &logits)),
        }
    }
}

impl Llm {
    /// The one forward pass, for every device and both GPU paths.
    fn forward(&self, ops: &mut impl LlmOps, caches: &mut [KvCache]) -> candle_core::Result<()> {
        for (layer, cache) in self.layers.iter().zip(caches) {
            let x = ops.rms_norm(&layer.attention_norm)?;
            let qkv = ops.project(x, &layer.qkv)?;
            let attended = ops.attention(qkv, layer.qk_norm.as_ref(), cache)?;
            ops.project_onto_residual(attended, &layer.output)?;

            let x = ops.rms_norm(&layer.mlp_norm)?;
            let gate_up = ops.project(x, &layer.gate_up)?;
            let hidden = ops.silu_and_mul(gate_up)?;
            ops.project_onto_residual(hidden, &layer.down)?;
        }
        ops.lm_head(&self.norm, &self.lm_head)
    }

    /// Starts a step.
    pub fn step<'a>(&'a self, cache: &'a mut Cache, sequences: &[Sequence<'a>]) -> Result<Logits<'a>> {
        let batch = LlmBatch::new(sequences, &self.embeddings, &self.config.frequencies)?;
        if let Some(step) = &mut cache.fused {
            return Ok(Logits::Fused(step.forward(&batch, |ops| self.forward(ops, &mut cache.layers))?));
        }
        let mut step = EagerStep::new(batch, &self.device)?;
        self.forward(&mut step, &mut cache.layers)?;
        Ok(Logits::Host(step.into_logits()))
    }

    /// Runs a step and gives its logits, for checks.
    pub fn logits(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Vec<f32>>> {
        match self.step(cache, sequences)? {
            Logits::Fused(logits) => Ok(logits.into_host()?),
            Logits::Host(logits) => Ok(logits),
        }
    }

    /// Runs a step with greedy sampling over the whole vocabulary, for timing.
    pub fn greedy(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Option<Sample>>> {
        let outputs = sequences.iter().map(|sequence| sequence.outputs.len()).sum();
        self.step(cache, sequences)?.sample(&vec![SamplerRow::GREEDY; outputs])
    }

    pub fn cache(&self, blocks: usize) -> Result<Cache> {
        self.cache_for(blocks, self.options.kernels)
    }

    /// A model that was loaded for the fused kernels can run them with or without graphs.
    pub fn cache_for(&self, blocks: usize, kernels: KernelPath) -> Result<Cache> {
        let rows = blocks * BLOCK_TOKENS;
        let Config { kv_heads, head_dim, .. } = self.config;
        let layer = |_| KvCache::new(rows, kv_heads, head_dim, self.options.kv_type, &self.device);
        let mut layers = self.layers.iter().map(layer).collect::<Result<Vec<_>, _>>()?;
        if kernels == KernelPath::Plain {
            return Ok(Cache { layers, fused: None });
        }
        let mut step = FusedStep::new(self.config.step_shape(&self.options), rows, &self.device)?;
        if kernels == KernelPath::FusedGraphs {
            step.capture(|ops| self.forward(ops, &mut layers))?;
        }
        Ok(Cache { layers, fused: Some(step) })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn kv_token_bytes(&self) -> usize {
        self.config.kv_token_bytes(self.options.kv_type, self.device.target())
    }
}
