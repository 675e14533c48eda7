//! The transformer block that Whisper, ViT and BERT share.

use crate::{Loader, select_rows};
use anyhow::{Result, ensure};
use candle_core::Tensor;
use serde::Deserialize;
use vivad_ops::{HEAD_WIDTHS, Linear, Norm, Spans, Target, self_attention};

/// The sizes of a stack of blocks, under the names that BERT's and ViT's configs use.
#[derive(Clone, Deserialize)]
pub struct Stack {
    #[serde(rename = "hidden_size")]
    pub width: usize,
    #[serde(rename = "intermediate_size")]
    pub inner: usize,
    #[serde(rename = "num_attention_heads")]
    pub heads: usize,
    #[serde(rename = "num_hidden_layers")]
    pub layers: usize,
    #[serde(rename = "layer_norm_eps")]
    pub epsilon: f32,
    #[serde(rename = "hidden_act")]
    pub activation: String,
}

impl Stack {
    /// The most that one token's activations take at a time.
    pub fn token_bytes(&self, target: Target) -> usize {
        (8 * self.width + 2 * self.inner) * target.dtype().size_in_bytes()
    }
}

/// What a model calls each part of a block.
pub(crate) struct Names {
    pub qkv: [&'static str; 3],
    pub output: &'static str,
    pub attention_norm: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub mlp_norm: &'static str,
    /// Before each half of the block, or else after it.
    pub norm_first: bool,
}

pub(crate) struct Block {
    qkv: Linear,
    output: Linear,
    attention_norm: Norm,
    up: Linear,
    down: Linear,
    mlp_norm: Norm,
    heads: usize,
    norm_first: bool,
}

impl Block {
    pub fn load_all(loader: &Loader, prefix: &str, names: &Names, stack: &Stack) -> Result<Vec<Self>> {
        let Stack { width, inner, heads, epsilon, .. } = *stack;
        ensure!(stack.activation == "gelu", "the activation `{}` is not supported, only `gelu`", stack.activation);
        ensure!(
            HEAD_WIDTHS.iter().any(|head| head * heads == width),
            "{heads} attention heads over {width} values are not supported; a head must have one of {HEAD_WIDTHS:?}"
        );
        let load = |layer| {
            let name = |part: &str| format!("{prefix}.{layer}.{part}");
            let [query, key, value] = names.qkv.map(name);
            // A key's bias moves all of a query's scores alike, which softmax undoes. Whisper stores none.
            let bias = [loader.bias(&query, width)?, vec![0.0; width], loader.bias(&value, width)?].concat();
            Ok(Self {
                qkv: loader.product(&[query, key, value], [width, width], Some(bias), Ok)?,
                output: loader.linear(&name(names.output), [width, width])?,
                attention_norm: loader.layer_norm(&name(names.attention_norm), width, epsilon)?,
                up: loader.linear(&name(names.up), [inner, width])?,
                down: loader.linear(&name(names.down), [width, inner])?,
                mlp_norm: loader.layer_norm(&name(names.mlp_norm), width, epsilon)?,
                heads,
                norm_first: names.norm_first,
            })
        };
        (0..stack.layers).map(load).collect()
    }

    /// Runs packed sequences, in which each token sees its whole sequence, through `blocks`.
    pub fn encode(blocks: &[Self], x: Tensor, spans: &Spans) -> Result<Tensor> {
        blocks.iter().try_fold(x, |x, block| {
            block.feed_forward(&block.attend(&x, |qkv| Ok(self_attention(qkv, spans, block.heads)?))?)
        })
    }

    /// The same, for only these rows of the result. The last block then does a quarter of its work.
    pub fn encode_rows(
        blocks: &[Self],
        x: Tensor,
        spans: &Spans,
        rows: impl Iterator<Item = usize> + Clone,
    ) -> Result<Tensor> {
        let Some((last, blocks)) = blocks.split_last().filter(|split| split.0.norm_first) else {
            return select_rows(&Self::encode(blocks, x, spans)?, rows);
        };
        let x = Self::encode(blocks, x, spans)?;
        let mixed = self_attention(&last.qkv.forward(&last.attention_norm.forward(&x)?)?, spans, last.heads)?;
        last.feed_forward(&last.output.forward_add(&select_rows(&mixed, rows.clone())?, &select_rows(&x, rows)?)?)
    }

    /// The block's first half. `attention` takes the joined queries, keys and values.
    pub fn attend(&self, x: &Tensor, attention: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.half(x, &self.attention_norm, &self.output, |x| attention(&self.qkv.forward(x)?))
    }

    pub fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        self.half(x, &self.mlp_norm, &self.down, |x| Ok(self.up.forward_gelu(x)?))
    }

    fn half(
        &self,
        x: &Tensor,
        norm: &Norm,
        last: &Linear,
        inner: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        Ok(match self.norm_first {
            true => last.forward_add(&inner(&norm.forward(x)?)?, x)?,
            false => norm.forward(&last.forward_add(&inner(x)?, x)?)?,
        })
    }
}
