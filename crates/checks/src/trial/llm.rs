//! The trial of the LLM.

use super::{LAYERS, Model, Run, fastest_s, revealing_weights};
use crate::{flat, llm_steps, noise, tokens};
use anyhow::{Context, Result};
use candle_core::Tensor;
use vivad_models::llm::{self, Llm, Sequence};
use vivad_ops::{Arithmetic, BLOCK_TOKENS, Device, KernelPath, KvType, Linear, Projection, Weight, WeightType};

/// Each tolerance is about twice the error that the path's rounding gives at Qwen3-8B's widths. The fused step and a
/// dense model's plain path round activations to f16.
const F16_TOLERANCE: f64 = 8e-3;
/// In an int8 cache, a value may round up on one device and down on the other.
const INT8_CACHE_TOLERANCE: f64 = 2e-2;
/// candle's quantised matmuls round activations to 8 bits.
const INT8_ACTIVATIONS_TOLERANCE: f64 = 6e-2;

/// Only the fused step samples on the device. For a model that cannot take it, a large vocabulary would add gigabytes
/// to the trial and nothing to the check.
const PLAIN_VOCABULARY: usize = 8191;

/// A step to time, in which each of `sequences` sequences has `tokens` new tokens.
struct Workload {
    sequences: usize,
    tokens: usize,
}

const PAST: usize = 512;
const PREFILL_TOKENS: usize = 192;
const WORKLOADS: [Workload; 4] = [
    Workload { sequences: 1, tokens: 1 },
    Workload { sequences: 8, tokens: 1 },
    Workload { sequences: 4, tokens: 6 },
    Workload { sequences: 1, tokens: PREFILL_TOKENS },
];
const SEQUENCE_BLOCKS: usize = (PAST + PREFILL_TOKENS) / BLOCK_TOKENS;
const BLOCKS: usize = 8 * SEQUENCE_BLOCKS;
const _: () = assert!(BLOCKS >= llm_steps::BLOCKS);

pub(super) struct LlmTrial {
    config: llm::Config,
    /// The layers of the whole model, to which times are scaled.
    layers: usize,
    kv_type: KvType,
    /// The type of the seeded matrices. Q4_K stands for its mixture with Q6_K.
    matrices: WeightType,
    /// The model's other quantised types, each of which is checked in a matmul of its own.
    other_types: Vec<WeightType>,
}

impl LlmTrial {
    pub fn new(whole: &llm::Config, int8_kv: bool, types: &[String]) -> Result<Self> {
        let mut types = types.iter().map(|name| weight_type(name)).collect::<Result<Vec<_>>>()?;
        let mut config = whole.with_layers(LAYERS);
        if types.iter().copied().all(Projection::can_be_fused) {
            types = vec![WeightType::Q4K];
        } else {
            config.vocabulary = config.vocabulary.min(PLAIN_VOCABULARY);
        }
        // The type with the smallest blocks fits every matrix.
        types.sort_by_key(|dtype| dtype.block_size());
        let (&matrices, others) = types.split_first().context("the model has no matrix")?;
        let other_types = others.iter().copied().filter(|dtype| dtype.block_size() > 1).collect();
        let kv_type = if int8_kv { KvType::Int8 } else { KvType::Float };
        Ok(Self { config, layers: whole.layers, kv_type, matrices, other_types })
    }
}

fn weight_type(name: &str) -> Result<WeightType> {
    use WeightType::{BF16, F16, F32, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0, Q8_1, Q8K};
    let all = [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K];
    all.into_iter()
        .find(|dtype| format!("{dtype:?}") == name)
        .with_context(|| format!("`{name}` is no type of weights"))
}

impl Model for LlmTrial {
    fn arithmetic(&self, _: KernelPath) -> Arithmetic {
        Arithmetic::Float
    }

    fn tolerance(&self, path: KernelPath) -> f64 {
        let is_quantised = self.matrices.block_size() > 1 || !self.other_types.is_empty();
        match (path, self.kv_type) {
            (KernelPath::Plain, _) if is_quantised => INT8_ACTIVATIONS_TOLERANCE,
            (_, KvType::Int8) => INT8_CACHE_TOLERANCE,
            (_, KvType::Float) => F16_TOLERANCE,
        }
    }

    fn run(&self, path: KernelPath, _: Arithmetic, device: &Device) -> Result<Run<'_>> {
        let weights = revealing_weights(self.matrices, 1.0).with_qkv_biases();
        let model = llm_steps::load(&self.config, &weights, path, self.kv_type, device)?;
        let mut cache = model.cache(BLOCKS)?;
        let mut rows = llm_steps::logits(&model, &mut cache, &llm_steps::adapters(&self.config, device)?)?;
        for &dtype in &self.other_types {
            rows.extend(lone_matmuls(dtype, device)?);
        }
        let mut has_wrong_samples = false;
        if path != KernelPath::Plain {
            let samples = llm_steps::samples(&model, &mut cache)?;
            has_wrong_samples = samples.got != samples.expected;
        }
        let time = move || WORKLOADS.iter().map(|work| work.seconds(&model, &mut cache, self.layers)).collect();
        Ok(Run { rows, has_wrong_samples, time: Box::new(time) })
    }
}

/// candle has one kernel for up to 8 rows, and another for more. It does not check their launches, so on a card that
/// they were not built for they leave garbage and report nothing.
fn lone_matmuls(dtype: WeightType, device: &Device) -> Result<Vec<Vec<f32>>> {
    const WIDTH: usize = 512;
    let linear = Linear::new(&Weight::seeded(1, dtype, [128, WIDTH], 0.0, 0.1)?, None, Arithmetic::Float, device)?;
    let product = |rows: usize| {
        flat(&linear.forward(&Tensor::from_vec(noise(2, [rows, WIDTH], 1.0)?, (rows, WIDTH), device.candle())?)?)
    };
    [1, 33].into_iter().map(product).collect()
}

impl Workload {
    /// Extrapolates the step's time to a model of `layers` layers. The LM head and the sampler run only once in a step,
    /// so they are timed separately.
    fn seconds(&self, model: &Llm, cache: &mut llm::Cache, layers: usize) -> Result<f64> {
        let blocks: Vec<_> = (0..BLOCKS as u32).collect();
        let tokens = &tokens(0, self.tokens);
        let mut fastest = |outputs: &[usize]| {
            let tables = blocks.chunks(SEQUENCE_BLOCKS).take(self.sequences);
            let sequences: Vec<_> =
                tables.map(|blocks| Sequence { tokens, past: PAST, blocks, adapter: None, outputs }).collect();
            fastest_s(|| model.greedy(cache, &sequences))
        };
        let without_head = fastest(&[])?;
        let head = (fastest(&[self.tokens - 1])? - without_head).max(0.0);
        Ok(without_head * layers as f64 / LAYERS as f64 + head)
    }
}
