//! Qwen3 and the Llama family, over a cache in blocks. Activations are f32 on every device.

mod adapter;
mod config;

pub use adapter::{AdapterConfig, load_adapter};
pub use config::{ARCHITECTURES, Config, PROJECTIONS};

use crate::{Loader, packed, select_rows, to_rows};
use anyhow::Result;
use candle_core::Tensor;
use std::collections::BTreeMap;
use vivad_ops::{
    BLOCK_TOKENS, Device, Keys, KvCache, Linear, LowRank, LowRankBatch, Norm, Rotation, Spans, Weight, swiglu,
};

/// The part of one sequence that a step computes.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// How many earlier tokens `blocks` hold.
    pub past: usize,
    pub blocks: &'a [u32],
    pub adapter: Option<&'a LowRank>,
    pub wants_logits: bool,
}

/// Each layer's keys and values.
pub struct Cache(Vec<KvCache>);

pub struct Llm {
    config: Config,
    tokens: Weight,
    layers: Vec<Layer>,
    norm: Norm,
    head: Linear,
    device: Device,
}

struct Layer {
    index: usize,
    /// In the order of [`PROJECTIONS`].
    projections: Vec<Linear>,
    attention_norm: Norm,
    mlp_norm: Norm,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
}

/// What all layers of a step share.
struct Batch<'a> {
    spans: Spans,
    rotation: Rotation,
    adapters: LowRankBatch<'a>,
    device: &'a Device,
}

impl Llm {
    pub fn load(config: &Config, loader: &Loader) -> Result<Self> {
        let shape = [config.vocabulary, config.width];
        Ok(Self {
            config: config.clone(),
            tokens: loader.table("model.embed_tokens.weight", shape)?,
            layers: (0..config.layers).map(|index| Layer::load(index, config, loader)).collect::<Result<_>>()?,
            norm: loader.rms_norm("model.norm", config.width, config.epsilon)?,
            head: loader.product(&[if config.tied { "model.embed_tokens" } else { "lm_head" }], shape, None, Ok)?,
            device: loader.device().clone(),
        })
    }

    pub fn cache(&self, blocks: usize) -> Result<Cache> {
        let layer = |_| KvCache::new(blocks * BLOCK_TOKENS, self.config.kv_heads, self.config.head_width, &self.device);
        Ok(Cache(self.layers.iter().map(layer).collect::<Result<_, _>>()?))
    }

    /// The logits after the last token of each sequence that wants them.
    pub fn forward(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Vec<f32>>> {
        // This puts those that share a prefix side by side.
        let mut order: Vec<_> = sequences.iter().enumerate().collect();
        order.sort_by_key(|(_, s)| s.blocks);
        let (places, sequences): (Vec<_>, Vec<&Sequence>) = order.into_iter().unzip();
        let keys = sequences
            .iter()
            .map(|s| (s.tokens.len(), Keys::Blocks { table: s.blocks, count: s.past + s.tokens.len() }));
        let spans = Spans::causal(keys, &self.device)?;
        let batch = Batch {
            rotation: Rotation::new(&self.config.frequencies, &spans)?,
            adapters: LowRankBatch::new(sequences.iter().map(|s| (s.tokens.len(), s.adapter)), &self.device)?,
            device: &self.device,
            spans,
        };
        let values = self.tokens.gather(sequences.iter().flat_map(|s| s.tokens).map(|&token| token as usize))?;
        let mut x = Tensor::from_vec(values, (batch.spans.tokens(), self.config.width), self.device.candle())?;
        for (layer, cache) in self.layers.iter().zip(&mut cache.0) {
            x = layer.forward(&x, cache, &batch)?;
        }
        let ends = packed(sequences.iter().map(|s| s.tokens.len())).map(|(start, length)| start + length - 1);
        let rows: BTreeMap<_, _> = places.into_iter().zip(ends.zip(&sequences)).collect();
        let wanted: Vec<_> = rows.into_values().filter(|(_, s)| s.wants_logits).map(|(row, _)| row).collect();
        if wanted.is_empty() {
            // The step must be over when this returns, or its cost would be charged to the next one.
            self.device.candle().synchronize()?;
            return Ok(Vec::new());
        }
        to_rows(&self.head.forward(&self.norm.forward(&select_rows(&x, wanted)?)?)?)
    }
}

impl Layer {
    fn load(index: usize, config: &Config, loader: &Loader) -> Result<Self> {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let projection = |(number, shape): (usize, [usize; 2])| {
            let (name, head) = (name(PROJECTIONS[number]), config.head_width);
            let mut bias = loader.has(&format!("{name}.bias")).then(|| loader.bias(&name, shape[0])).transpose()?;
            // Undoing GGUF's order here lets adapters, which PEFT saves in transformers' order, apply as they are.
            let reorder = config.interleaved && number < 2;
            let rows = (0..shape[0]).map(|row| row / head * head + 2 * (row % (head / 2)) + row % head / (head / 2));
            if reorder {
                bias = bias.map(|bias| rows.clone().map(|row| bias[row]).collect());
            }
            loader.product(&[name], shape, bias, |weight| Ok(if reorder { weight.select(rows) } else { weight }))
        };
        let norm = |part, width| loader.rms_norm(&name(part), width, config.epsilon);
        let head_norm = |part| config.head_norms.then(|| norm(part, config.head_width)).transpose();
        Ok(Self {
            index,
            projections: config.shapes().into_iter().enumerate().map(projection).collect::<Result<_>>()?,
            attention_norm: norm("input_layernorm", config.width)?,
            mlp_norm: norm("post_attention_layernorm", config.width)?,
            query_norm: head_norm("self_attn.q_norm")?,
            key_norm: head_norm("self_attn.k_norm")?,
        })
    }

    fn forward(&self, x: &Tensor, cache: &mut KvCache, batch: &Batch) -> Result<Tensor> {
        let [query, key, value, output, gate, up, down] = std::array::from_fn(|number| {
            move |x: &Tensor, residual: Option<&Tensor>| {
                let base = match residual {
                    Some(residual) => self.projections[number].forward_add(x, residual)?,
                    None => self.projections[number].forward(x)?,
                };
                batch.adapters.add(self.index * PROJECTIONS.len() + number, x, base)
            }
        });
        let normed = self.attention_norm.forward(x)?;
        let queries = batch.rotation.apply(&query(&normed, None)?, self.query_norm.as_ref())?;
        let keys = batch.rotation.apply(&key(&normed, None)?, self.key_norm.as_ref())?;
        cache.append(&keys, &value(&normed, None)?, &batch.spans)?;
        let x = output(&cache.attend(&queries, &batch.spans)?, Some(x))?;
        let normed = self.mlp_norm.forward(&x)?;
        Ok(down(&swiglu(&gate(&normed, None)?, &up(&normed, None)?, batch.device)?, Some(&x))?)
    }
}
