//! Tokens and cached audio to logits.

use super::{Alignment, Cache, Config, EPSILON, NAMES};
use crate::{Loader, add, block::Block, packed, select_rows, to_rows};
use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use vivad_ops::{Device, Keys, KvCache, Linear, Norm, Spans, Weight};

#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub slot: usize,
    /// The length of the slot's encoded audio.
    pub positions: usize,
    /// How many earlier tokens the slot holds.
    pub past: usize,
    pub tokens: &'a [u32],
    /// This many of the last tokens are guesses, so the logits before each are wanted too.
    pub guesses: usize,
}

struct CrossAttention {
    norm: Norm,
    query: Linear,
    key_value: Linear,
    output: Linear,
}

pub struct Decoder {
    config: Config,
    tokens: Weight,
    positions: Weight,
    blocks: Vec<Block>,
    cross: Vec<CrossAttention>,
    norm: Norm,
    head: Linear,
    device: Device,
}

impl Decoder {
    pub fn load(config: &Config, prefix: &str, loader: &Loader) -> Result<Self> {
        let width = config.d_model;
        let cross = |layer| {
            let name = |part| format!("{prefix}.layers.{layer}.encoder_attn{part}");
            let bias = [vec![0.0; width], loader.bias(&name(".v_proj"), width)?].concat();
            Ok(CrossAttention {
                norm: loader.layer_norm(&name("_layer_norm"), width, EPSILON)?,
                query: loader.linear(&name(".q_proj"), [width, width])?,
                key_value: loader.product(&[name(".k_proj"), name(".v_proj")], [width, width], Some(bias), Ok)?,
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
            norm: loader.layer_norm(&format!("{prefix}.layer_norm"), width, EPSILON)?,
            head: loader.product(&[format!("{prefix}.embed_tokens")], [config.vocab_size, width], None, Ok)?,
            device: loader.device().clone(),
        })
    }

    fn audio_rows(&self, slot: usize, count: usize) -> Keys<'static> {
        Keys::Rows { first: slot * self.config.max_source_positions, count }
    }

    /// `slots` gives each packed window's slot and length.
    pub fn store_audio(
        &self,
        cache: &mut Cache,
        audio: &Tensor,
        slots: impl Iterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let spans = Spans::full(slots.map(|(slot, count)| (count, self.audio_rows(slot, count))), &self.device)?;
        let width = self.config.d_model;
        for (cross, cache) in self.cross.iter().zip(&mut cache.audio) {
            let both = cross.key_value.forward(audio)?;
            cache.append(&both.narrow(1, 0, width)?, &both.narrow(1, width, width)?, &spans)?;
        }
        Ok(())
    }

    pub fn logits(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Vec<f32>>> {
        let x = self.forward(cache, sequences, |_, _, _| Ok(()))?;
        let rows = packed(sequences.iter().map(|s| s.tokens.len())).zip(sequences);
        let last = rows.flat_map(|((start, length), s)| start + length - 1 - s.guesses..start + length);
        to_rows(&self.head.forward(&self.norm.forward(&select_rows(&x, last)?)?)?)
    }

    pub fn align(&self, cache: &mut Cache, sequence: Sequence, heads: &[[usize; 2]]) -> Result<Alignment> {
        let width = self.config.d_model / self.config.decoder_attention_heads;
        let mut scores = Vec::new();
        self.forward(cache, &[sequence], |layer, queries, audio| {
            for &[_, head] in heads.iter().filter(|pair| pair[0] == layer) {
                let keys = audio.keys(head, sequence.slot * self.config.max_source_positions, sequence.positions)?;
                let queries = (queries.narrow(1, head * width, width)?.to_dtype(DType::F32)? / (width as f64).sqrt())?;
                scores.push(to_rows(&queries.matmul(&keys.to_dtype(DType::F32)?.t()?)?)?);
            }
            Ok(())
        })?;
        Ok(Alignment { scores })
    }

    /// `observe` is shown each layer's cross-attention queries and its cached audio.
    fn forward(
        &self,
        cache: &mut Cache,
        sequences: &[Sequence],
        mut observe: impl FnMut(usize, &Tensor, &KvCache) -> Result<()>,
    ) -> Result<Tensor> {
        let (width, most) = (self.config.d_model, self.config.max_target_positions);
        ensure!(sequences.iter().all(|s| s.past + s.tokens.len() <= most), "a sequence has over {most} tokens");
        let text_rows = |s: &Sequence| Keys::Rows { first: s.slot * most, count: s.past + s.tokens.len() };
        let text = Spans::causal(sequences.iter().map(|s| (s.tokens.len(), text_rows(s))), &self.device)?;
        let audio = sequences.iter().map(|s| (s.tokens.len(), self.audio_rows(s.slot, s.positions)));
        let audio = Spans::full(audio, &self.device)?;

        let mut values = self.tokens.gather(sequences.iter().flat_map(|s| s.tokens).map(|&token| token as usize))?;
        add(&mut values, self.positions.gather(text.positions())?);
        let mut x = self.device.matrix(values, width)?;
        for (layer, (block, cross)) in self.blocks.iter().zip(&self.cross).enumerate() {
            x = block.attend(&x, |qkv| {
                let own = &mut cache.text[layer];
                own.append(&qkv.narrow(1, width, width)?, &qkv.narrow(1, 2 * width, width)?, &text)?;
                Ok(own.attend(&qkv.narrow(1, 0, width)?, &text)?)
            })?;
            let queries = cross.query.forward(&cross.norm.forward(&x)?)?;
            observe(layer, &queries, &cache.audio[layer])?;
            x = block.feed_forward(&cross.output.forward_add(&cache.audio[layer].attend(&queries, &audio)?, &x)?)?;
        }
        Ok(x)
    }
}
