//! From a checkpoint's tensors to the model.

use super::{Config, Layer, Llm, Options, PROJECTIONS};
use crate::{Checkpoint, Loader};
use anyhow::Result;
use std::ops::Range;
use vivad_ops::{KernelPath, Projection, ProjectionPart, QkNorm, WeightType};

const EMBEDDINGS: &str = "model.embed_tokens";

fn lm_head(config: &Config) -> &'static str {
    if config.tied { EMBEDDINGS } else { "lm_head" }
}

/// Every matrix of the model that a matmul reads, with its shape.
fn matrices(config: &Config) -> impl Iterator<Item = (String, [usize; 2])> {
    let layer = |layer| {
        let projections = PROJECTIONS.iter().zip(config.shapes());
        projections.map(move |(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape))
    };
    let head = (format!("{}.weight", lm_head(config)), [config.vocabulary, config.hidden_size]);
    (0..config.layers).flat_map(layer).chain([head])
}

/// The types that the model's matrices are stored in, each once, in the order in which they first come.
pub fn matrix_types(config: &Config, checkpoint: &Checkpoint) -> Result<Vec<WeightType>> {
    let mut types = Vec::new();
    for (name, shape) in matrices(config) {
        let dtype = checkpoint.dtype(&name, shape)?;
        if !types.contains(&dtype) {
            types.push(dtype);
        }
    }
    Ok(types)
}

/// Why the fused kernels cannot run this model.
pub fn fused_obstacle(config: &Config, options: &Options, checkpoint: &Checkpoint) -> Option<&'static str> {
    if !matrices(config).all(|(name, shape)| checkpoint.dtype(&name, shape).is_ok_and(Projection::can_be_fused)) {
        return Some("the fused step takes only Q4_K and Q6_K weights");
    }
    config.step_shape(options).obstacle()
}

impl Llm {
    pub fn load(config: &Config, options: Options, loader: &Loader) -> Result<Self> {
        let table = [config.vocabulary, config.hidden_size];
        let embeddings = loader.table(&format!("{EMBEDDINGS}.weight"), table)?;
        let layers = (0..config.layers).map(|index| Layer::load(index, config, options.kernels, loader));
        let layers = layers.collect::<Result<_>>()?;
        let head = loader.projection_part(lm_head(config), table, Ok)?;
        Ok(Self {
            config: config.clone(),
            options,
            embeddings,
            layers,
            norm: loader.rms_norm("model.norm", config.hidden_size, config.epsilon)?,
            lm_head: Projection::new(vec![head], None, options.kernels, loader.device())?,
            device: loader.device().clone(),
        })
    }
}

impl Layer {
    fn load(index: usize, config: &Config, kernels: KernelPath, loader: &Loader) -> Result<Self> {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let part = |number: usize| {
            let is_query_or_key = number < 2;
            loader.projection_part(&name(PROJECTIONS[number]), config.shapes()[number], |part| {
                Ok(if config.interleaved && is_query_or_key { deinterleave(part, config.head_dim) } else { part })
            })
        };
        let projection = |numbers: Range<usize>| -> Result<Projection> {
            let first_lora = index * PROJECTIONS.len() + numbers.start;
            let parts = numbers.map(part).collect::<Result<_>>()?;
            Ok(Projection::new(parts, Some(first_lora), kernels, loader.device())?)
        };
        let norm = |part, size| loader.rms_norm(&name(part), size, config.epsilon);
        let qk_norm = || -> Result<QkNorm> {
            let query = norm("self_attn.q_norm", config.head_dim)?;
            Ok(QkNorm { query, key: norm("self_attn.k_norm", config.head_dim)? })
        };
        Ok(Self {
            qkv: projection(0..3)?,
            output: projection(3..4)?,
            gate_up: projection(4..6)?,
            down: projection(6..7)?,
            attention_norm: norm("input_layernorm", config.hidden_size)?,
            mlp_norm: norm("post_attention_layernorm", config.hidden_size)?,
            qk_norm: config.head_norms.then(qk_norm).transpose()?,
        })
    }
}

/// Puts GGUF's query or key rows back into transformers' order, in which PEFT saves adapters.
fn deinterleave(ProjectionPart { weight, bias }: ProjectionPart, head_dim: usize) -> ProjectionPart {
    let half = head_dim / 2;
    let rows = (0..weight.rows()).map(|row| row / head_dim * head_dim + 2 * (row % half) + row % head_dim / half);
    ProjectionPart { bias: bias.map(|bias| rows.clone().map(|row| bias[row]).collect()), weight: weight.select(rows) }
}
