//! A language model's sizes, from transformers' config or from a GGUF file.

use super::Options;
use crate::Gguf;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::f32::consts::TAU;
use vivad_ops::{HEAD_DIMS, KvCache, KvType, Lora, StepShape, Target};

/// Architectures that differ from Llama in no more than biases and norms on queries and keys.
pub const ARCHITECTURES: [&str; 4] = ["qwen3", "qwen2", "llama", "mistral"];

/// A layer's projections, in the order of a LoRA adapter's entries.
pub const PROJECTIONS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];

#[derive(Clone, Deserialize, Serialize)]
pub struct Config {
    pub vocabulary: usize,
    pub context: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub(super) epsilon: f32,
    pub(super) frequencies: Vec<f32>,
    pub(super) head_norms: bool,
    pub(super) tied: bool,
    /// GGUF stores Llama's query and key rows with the two halves of each head interleaved.
    pub(super) interleaved: bool,
}

#[derive(Deserialize)]
struct Transformers {
    model_type: String,
    vocab_size: usize,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Rope {
    fn frequencies(&self, theta: Option<f32>, head_dim: usize) -> Result<Vec<f32>> {
        let theta = self.rope_theta.or(theta).unwrap_or(10_000.0);
        let plain = (0..head_dim / 2).map(|i| theta.powf(2.0 * i as f32 / head_dim as f32).recip());
        Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None | Some("default" | "none") => plain.collect(),
            Some("linear") => plain.map(|frequency| frequency / self.factor).collect(),
            Some("llama3") => plain.map(|frequency| self.llama3_rope_scaling(frequency)).collect(),
            Some(other) => bail!("RoPE scaling of the type `{other}` is not supported"),
        })
    }

    fn llama3_rope_scaling(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}

impl Config {
    pub fn from_json(config: &serde_json::Value) -> Result<Self> {
        let config = Transformers::deserialize(config)?;
        let activation = config.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported, only `silu`");
        let head_dim = config.head_dim.unwrap_or(config.hidden_size / config.num_attention_heads.max(1));
        let rope = config.rope_parameters.or(config.rope_scaling).unwrap_or_default();
        // The context is capped at the sliding window, within which sliding-window attention equals full attention.
        let window = config.sliding_window.filter(|_| config.use_sliding_window != Some(false));
        Self {
            vocabulary: config.vocab_size,
            context: config.max_position_embeddings.min(window.unwrap_or(usize::MAX)),
            hidden_size: config.hidden_size,
            intermediate_size: config.intermediate_size,
            layers: config.num_hidden_layers,
            heads: config.num_attention_heads,
            kv_heads: config.num_key_value_heads.unwrap_or(config.num_attention_heads),
            head_dim,
            epsilon: config.rms_norm_eps,
            frequencies: rope.frequencies(config.rope_theta, head_dim)?,
            head_norms: config.model_type == "qwen3",
            tied: config.tie_word_embeddings,
            interleaved: false,
        }
        .checked()
    }

    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let architecture: String = file.required("general.architecture")?;
        ensure!(
            ARCHITECTURES.contains(&architecture.as_str()),
            "the file holds a `{architecture}` model, but [llm] takes one of {ARCHITECTURES:?}"
        );
        let key = |name: &str| format!("{architecture}.{name}");
        let hidden_size: usize = file.required(&key("embedding_length"))?;
        let heads: usize = file.required(&key("attention.head_count"))?;
        let head_dim = file.optional(&key("attention.key_length"))?.unwrap_or(hidden_size / heads.max(1));
        let rope = Rope {
            rope_type: file.optional(&key("rope.scaling.type"))?,
            factor: file.optional(&key("rope.scaling.factor"))?.unwrap_or(1.0),
            ..Rope::default()
        };
        let mut frequencies = rope.frequencies(file.optional(&key("rope.freq_base"))?, head_dim)?;
        if file.checkpoint.has("rope_freqs.weight") {
            let divisors = file.checkpoint.get("rope_freqs.weight", [1, head_dim / 2])?.values()?;
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        Self {
            vocabulary: file.required::<Vec<serde::de::IgnoredAny>>("tokenizer.ggml.tokens")?.len(),
            context: file.required(&key("context_length"))?,
            hidden_size,
            intermediate_size: file.required(&key("feed_forward_length"))?,
            layers: file.required(&key("block_count"))?,
            heads,
            kv_heads: file.optional(&key("attention.head_count_kv"))?.unwrap_or(heads),
            head_dim,
            epsilon: file.required(&key("attention.layer_norm_rms_epsilon"))?,
            frequencies,
            head_norms: architecture == "qwen3",
            tied: !file.checkpoint.has("lm_head.weight"),
            interleaved: architecture == "llama",
        }
        .checked()
    }

    fn checked(self) -> Result<Self> {
        ensure!(
            HEAD_DIMS.contains(&self.head_dim),
            "attention heads of {} values are not supported, only {HEAD_DIMS:?}",
            self.head_dim
        );
        Ok(self)
    }

    /// [outputs, inputs] for each of [`PROJECTIONS`].
    pub fn shapes(&self) -> [[usize; 2]; 7] {
        let hidden_size = self.hidden_size;
        let intermediate_size = self.intermediate_size;
        let queries = self.heads * self.head_dim;
        let keys = self.kv_heads * self.head_dim;
        [
            [queries, hidden_size],
            [keys, hidden_size],
            [keys, hidden_size],
            [hidden_size, queries],
            [intermediate_size, hidden_size],
            [intermediate_size, hidden_size],
            [hidden_size, intermediate_size],
        ]
    }

    pub fn kv_token_bytes(&self, kv_type: KvType, target: Target) -> usize {
        self.layers * KvCache::row_bytes(self.kv_heads * self.head_dim, kv_type, target)
    }

    pub fn step_shape(&self, options: &Options) -> StepShape {
        StepShape {
            hidden_size: self.hidden_size,
            intermediate_size: self.intermediate_size,
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            vocabulary: self.vocabulary,
            context: self.context,
            max_tokens: options.max_tokens,
            max_sequences: options.max_sequences,
            max_lora_rank: options.max_lora_rank,
            lora_shapes: self.shapes().repeat(self.layers),
        }
    }

    /// The same model with only its first layers.
    pub fn with_layers(&self, layers: usize) -> Self {
        Self { layers, ..self.clone() }
    }

    /// The bytes of a LoRA adapter of this rank on every projection.
    pub fn adapter_bytes(&self, rank: usize, target: Target) -> usize {
        Lora::footprint(self.layers * rank * self.shapes().as_flattened().iter().sum::<usize>(), target)
    }

    /// The activations of an eager step with this many tokens and rows of logits.
    pub fn workspace_bytes(&self, tokens: usize, logit_rows: usize) -> usize {
        size_of::<f32>()
            * (tokens * (8 * self.hidden_size + 5 * self.intermediate_size) + 2 * logit_rows * self.vocabulary)
    }
}
