//! The transformer block that Whisper, ViT and BERT share.

use crate::Loader;
use anyhow::{Result, ensure};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};
use vivad_ops::{HEAD_DIMS, Linear, Norm, Spans, Target, self_attention};

/// The sizes of a stack of blocks, under the names that BERT's and ViT's configs use.
#[derive(Clone, Deserialize, Serialize)]
pub struct Stack {
    pub hidden_size: usize,
    pub intermediate_size: usize,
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
    /// The peak bytes of activations for one token.
    pub fn token_bytes(&self, target: Target) -> usize {
        (8 * self.hidden_size + 2 * self.intermediate_size) * target.dtype().size_in_bytes()
    }
}

/// The names of a block's tensors in a model's checkpoint.
pub(crate) struct Names {
    pub qkv: [&'static str; 3],
    pub output: &'static str,
    pub attention_norm: &'static str,
    pub up: &'static str,
    pub down: &'static str,
    pub mlp_norm: &'static str,
    pub is_pre_norm: bool,
}

pub(crate) struct Block {
    attention: Sublayer,
    mlp: Sublayer,
    heads: usize,
}

/// Two matmuls with a residual connection around them.
struct Sublayer {
    /// The first matmul. In a pre-norm model it applies the norm too.
    first: Linear,
    last: Linear,
    post_norm: Option<Norm>,
}

impl Sublayer {
    fn new(first: Linear, last: Linear, norm: Norm, is_pre_norm: bool) -> Result<Self> {
        Ok(match is_pre_norm {
            true => Self { first: first.after_norm(norm)?, last, post_norm: None },
            false => Self { first, last, post_norm: Some(norm) },
        })
    }

    fn finish(&self, hidden: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let sum = self.last.forward_add(hidden, residual)?;
        Ok(match &self.post_norm {
            Some(norm) => norm.forward(&sum)?,
            None => sum,
        })
    }
}

impl Block {
    pub fn load_all(loader: &Loader, prefix: &str, names: &Names, stack: &Stack) -> Result<Vec<Self>> {
        let Stack { hidden_size, intermediate_size, heads, epsilon, .. } = *stack;
        ensure!(stack.activation == "gelu", "the activation `{}` is not supported, only `gelu`", stack.activation);
        ensure!(
            HEAD_DIMS.iter().any(|head| head * heads == hidden_size),
            "{heads} attention heads over {hidden_size} values are not supported; a head must have one of {HEAD_DIMS:?}"
        );
        let load = |layer| {
            let name = |part: &str| format!("{prefix}.{layer}.{part}");
            let [query, key, value] = names.qkv.map(name);
            // A key's bias moves all of a query's scores alike, which softmax undoes. Whisper stores none.
            let bias =
                [loader.bias(&query, hidden_size)?, vec![0.0; hidden_size], loader.bias(&value, hidden_size)?].concat();
            let norm = |part| loader.layer_norm(&name(part), hidden_size, epsilon);
            let qkv = loader.joined_linear(&[query, key, value], [hidden_size, hidden_size], Some(bias), Ok)?;
            let output = loader.linear(&name(names.output), [hidden_size, hidden_size])?;
            let up = loader.linear(&name(names.up), [intermediate_size, hidden_size])?;
            let down = loader.linear(&name(names.down), [hidden_size, intermediate_size])?;
            Ok(Self {
                attention: Sublayer::new(qkv, output, norm(names.attention_norm)?, names.is_pre_norm)?,
                mlp: Sublayer::new(up, down, norm(names.mlp_norm)?, names.is_pre_norm)?,
                heads,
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

    /// Like [`Self::encode`], but returns only `rows`. The last block runs its output projection and MLP on those rows
    /// alone, which leaves about a quarter of its work.
    pub fn encode_rows(
        blocks: &[Self],
        x: Tensor,
        spans: &Spans,
        rows: impl Iterator<Item = usize> + Clone,
    ) -> Result<Tensor> {
        let keep = |matrix: &Tensor| spans.device().gather_rows(matrix, rows.clone());
        let Some((last, blocks)) = blocks.split_last() else { return Ok(keep(&x)?) };
        let x = Self::encode(blocks, x, spans)?;
        let attended = self_attention(&last.attention.first.forward(&x)?, spans, last.heads)?;
        last.feed_forward(&last.attention.finish(&keep(&attended)?, &keep(&x)?)?)
    }

    /// The attention sublayer. `attention` is given the output of the fused QKV projection.
    pub fn attend(&self, x: &Tensor, attention: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.attention.finish(&attention(&self.attention.first.forward(x)?)?, x)
    }

    pub fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        self.mlp.finish(&self.mlp.first.forward_gelu(x)?, x)
    }
}
