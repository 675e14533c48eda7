//! Attention that never stores its score matrix, over packed sequences. Attention over a KV cache is in `kv_cache.rs`.

use crate::{Spans, cpu};
use candle_core::{Result, Tensor, bail};

/// The widths of an attention head that there are kernels for.
pub const HEAD_DIMS: [usize; 3] = [32, 64, 128];

/// Where the keys and values are in one buffer, in elements.
#[derive(Clone, Copy)]
pub(crate) struct KvLayout {
    pub heads: usize,
    pub head_dim: usize,
    pub first_key: usize,
    pub first_value: usize,
    pub head_stride: usize,
    pub row_stride: usize,
}

/// `qkv`: [tokens, 3 * width]. Returns [tokens, width].
pub fn self_attention(qkv: &Tensor, spans: &Spans, heads: usize) -> Result<Tensor> {
    let (tokens, row_stride) = qkv.dims2()?;
    let width = row_stride / 3;
    let head_dim = width / heads;
    let layout =
        KvLayout { heads, head_dim, first_key: width, first_value: 2 * width, head_stride: head_dim, row_stride };
    let qkv = qkv.contiguous()?;
    let queries = qkv.narrow(1, 0, width)?;
    layout.check(&queries, spans, tokens)?;
    match &spans.device.gpu {
        Some(gpu) => gpu.attention(&queries, &qkv, None, layout, spans),
        None => cpu::attention(&queries, cpu::Kv::F32(&cpu::Values::of(&qkv)?), layout, spans),
    }
}

impl KvLayout {
    /// Checks that `x` and `spans` fit this layout and `rows` rows of keys. The kernels' memory safety depends on it.
    pub fn check(&self, x: &Tensor, spans: &Spans, rows: usize) -> Result<()> {
        let (tokens, width) = x.dims2()?;
        if !HEAD_DIMS.contains(&self.head_dim) {
            bail!("attention heads of {} values are not supported, only {HEAD_DIMS:?}", self.head_dim);
        }
        if tokens != spans.tokens()
            || x.stride()[1] != 1
            || !width.is_multiple_of(self.heads * self.head_dim)
            || spans.key_rows > rows
        {
            bail!("{:?} does not fit a batch of {} tokens over {rows} rows", x.shape(), spans.tokens());
        }
        Ok(())
    }

    #[inline(always)]
    pub fn offset(&self, head: usize, row: usize) -> usize {
        head * self.head_stride + row * self.row_stride
    }
}
