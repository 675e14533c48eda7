//! The decoder's weights and forward pass.

use super::{Alignment, Config, EPSILON, LayerCache, NAMES, Sequence};
use crate::{Loader, add, block::Block, to_rows};
use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use vivad_ops::{Device, Keys, KvCache, Linear, Spans, Weight};

/// A step's tokens as the forward pass takes them.
pub(super) struct Inputs {
    pub embeddings: Vec<f32>,
    pub text: Spans,
    pub audio: Spans,
}

struct CrossAttention {
    query: Linear,
    key_value: Linear,
    output: Linear,
}

pub struct Decoder {
    pub(super) config: Config,
    tokens: Weight,
    positions: Weight,
    blocks: Vec<Block>,
    cross: Vec<CrossAttention>,
    /// The LM head, which also applies the final layer norm.
    pub(super) head: Linear,
    pub(super) device: Device,
}

impl Decoder {
    pub fn load(config: &Config, prefix: &str, loader: &Loader) -> Result<Self> {
        let width = config.d_model;
        let cross = |layer| {
            let name = |part| format!("{prefix}.layers.{layer}.encoder_attn{part}");
            let bias = [vec![0.0; width], loader.bias(&name(".v_proj"), width)?].concat();
            let norm = loader.layer_norm(&name("_layer_norm"), width, EPSILON)?;
            Ok(CrossAttention {
                query: loader.linear(&name(".q_proj"), [width, width])?.after_norm(norm)?,
                key_value: loader.joined_linear(&[name(".k_proj"), name(".v_proj")], [width, width], Some(bias), Ok)?,
                output: loader.linear(&name(".out_proj"), [width, width])?,
            })
        };
        Ok(Self {
            config: config.clone(),
            tokens: loader.table(&format!("{prefix}.embed_tokens.weight"), [config.vocab_size, width])?,
            positions: loader
                .table(&format!("{prefix}.embed_positions.weight"), [config.max_target_positions, width])?,
            blocks: Block::load_all(loader, &format!("{prefix}.layers"), &NAMES, &config.decoder())?,
            cross: (0..config.decoder_layers).map(cross).collect::<Result<_>>()?,
            head: loader
                .joined_linear(&[format!("{prefix}.embed_tokens")], [config.vocab_size, width], None, Ok)?
                .after_norm(loader.layer_norm(&format!("{prefix}.layer_norm"), width, EPSILON)?)?,
            device: loader.device().clone(),
        })
    }

    fn audio_rows(&self, slot: usize, count: usize) -> Keys<'static> {
        Keys::Rows { first: slot * self.config.max_source_positions, count }
    }

    /// Fills the cross-attention KV cache from the encoder's output. `slots` gives each packed window's slot and
    /// length.
    pub(super) fn store_audio(
        &self,
        caches: &mut [LayerCache],
        audio: &Tensor,
        slots: impl Iterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let spans = Spans::full(slots.map(|(slot, count)| (count, self.audio_rows(slot, count))), &self.device)?;
        let width = self.config.d_model;
        for (cross, cache) in self.cross.iter().zip(caches) {
            let both = cross.key_value.forward(audio)?;
            cache.audio.append(&both.narrow(1, 0, width)?, &both.narrow(1, width, width)?, &spans)?;
        }
        Ok(())
    }

    pub(super) fn align(
        &self,
        caches: &mut [LayerCache],
        sequence: Sequence,
        heads: &[[usize; 2]],
    ) -> Result<Alignment> {
        let width = self.config.d_model / self.config.decoder_attention_heads;
        let mut scores = Vec::new();
        let inputs = self.inputs(&[sequence], &self.device)?;
        let x = self.device.matrix(inputs.embeddings, self.config.d_model)?;
        self.forward(caches, x, &inputs.text, &inputs.audio, |layer, queries, audio| {
            for &[_, head] in heads.iter().filter(|pair| pair[0] == layer) {
                let keys = audio.keys(head, sequence.slot * self.config.max_source_positions, sequence.positions)?;
                let queries = (queries.narrow(1, head * width, width)?.to_dtype(DType::F32)? / (width as f64).sqrt())?;
                scores.push(to_rows(&queries.matmul(&keys.to_dtype(DType::F32)?.t()?)?)?);
            }
            Ok(())
        })?;
        Ok(Alignment { scores })
    }

    /// Builds a step's embeddings on the host, and its attention spans for `device`.
    pub(super) fn inputs(&self, sequences: &[Sequence], device: &Device) -> Result<Inputs> {
        let most = self.config.max_target_positions;
        ensure!(sequences.iter().all(|s| s.past + s.tokens.len() <= most), "a sequence has over {most} tokens");
        let text_rows = |s: &Sequence| Keys::Rows { first: s.slot * most, count: s.past + s.tokens.len() };
        let text = Spans::causal(sequences.iter().map(|s| (s.tokens.len(), text_rows(s))), device)?;
        let audio =
            Spans::full(sequences.iter().map(|s| (s.tokens.len(), self.audio_rows(s.slot, s.positions))), device)?;
        let mut embeddings =
            self.tokens.gather(sequences.iter().flat_map(|s| s.tokens).map(|&token| token as usize))?;
        add(&mut embeddings, self.positions.gather(text.positions())?);
        Ok(Inputs { embeddings, text, audio })
    }

    /// From embeddings to the head's input. `observe` is called with each layer's cross-attention queries and
    /// cross-attention KV cache.
    pub(super) fn forward(
        &self,
        caches: &mut [LayerCache],
        mut x: Tensor,
        text: &Spans,
        audio: &Spans,
        mut observe: impl FnMut(usize, &Tensor, &KvCache) -> Result<()>,
    ) -> Result<Tensor> {
        let width = self.config.d_model;
        for (layer, ((block, cross), cache)) in self.blocks.iter().zip(&self.cross).zip(caches).enumerate() {
            x = block.attend(&x, |qkv| {
                cache.text.append(&qkv.narrow(1, width, width)?, &qkv.narrow(1, 2 * width, width)?, text)?;
                Ok(cache.text.attend(&qkv.narrow(1, 0, width)?, text)?)
            })?;
            let queries = cross.query.forward(&x)?;
            observe(layer, &queries, &cache.audio)?;
            x = block.feed_forward(&cross.output.forward_add(&cache.audio.attend(&queries, audio)?, &x)?)?;
        }
        Ok(x)
    }
}
