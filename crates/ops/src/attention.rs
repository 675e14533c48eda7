//! Attention that never stores its score matrix, over packed sequences or a cache.

use crate::{Device, Spans, Target, cpu};
use candle_core::{Result, Tensor, bail};

/// The widths of an attention head that there are kernels for.
pub const HEAD_WIDTHS: [usize; 3] = [32, 64, 128];

/// Where the keys and values are in one buffer, in elements.
#[derive(Clone, Copy)]
pub(crate) struct KvLayout {
    pub heads: usize,
    pub head_width: usize,
    pub first_key: usize,
    pub first_value: usize,
    pub head_stride: usize,
    pub row_stride: usize,
}

/// `qkv`: [tokens, 3 * width]. Returns [tokens, width].
pub fn self_attention(qkv: &Tensor, spans: &Spans, heads: usize) -> Result<Tensor> {
    let (tokens, row_stride) = qkv.dims2()?;
    let width = row_stride / 3;
    let head_width = width / heads;
    let layout =
        KvLayout { heads, head_width, first_key: width, first_value: 2 * width, head_stride: head_width, row_stride };
    let qkv = qkv.contiguous()?;
    let queries = qkv.narrow(1, 0, width)?;
    layout.check(&queries, spans, tokens)?;
    match &spans.device.gpu {
        Some(gpu) => gpu.attention(&queries, &qkv, layout, spans),
        None => cpu::attention(&queries, &cpu::Values::of(&qkv)?, layout, spans),
    }
}

/// One layer's keys and values, as [2, heads, rows, head width]. Callers hand out the rows.
pub struct KvCache {
    layout: KvLayout,
    rows: usize,
    store: Store,
}

enum Store {
    Host(Vec<f32>),
    Gpu(Tensor),
}

impl KvCache {
    pub fn new(rows: usize, heads: usize, head_width: usize, device: &Device) -> Result<Self> {
        let half = heads * rows * head_width;
        let store = match device.gpu {
            Some(_) => Store::Gpu(Tensor::zeros(2 * half, device.dtype(), device.candle())?),
            None => Store::Host(vec![0.0; 2 * half]),
        };
        let (head_stride, row_stride) = (rows * head_width, head_width);
        let layout = KvLayout { heads, head_width, first_key: 0, first_value: half, head_stride, row_stride };
        Ok(Self { layout, rows, store })
    }

    /// The bytes of one row, whose heads have `width` values in all.
    pub fn row_bytes(width: usize, target: Target) -> usize {
        2 * width * target.dtype().size_in_bytes()
    }

    /// Stores `keys` and `values`, both [tokens, heads * head width], as each span's last rows.
    pub fn append(&mut self, keys: &Tensor, values: &Tensor, spans: &Spans) -> Result<()> {
        self.layout.check(keys, spans, self.rows)?;
        if keys.dim(1)? != self.layout.heads * self.layout.head_width
            || (keys.shape(), keys.stride(), keys.dtype()) != (values.shape(), values.stride(), values.dtype())
        {
            bail!("keys of {:?} and values of {:?} do not fit the cache", keys.shape(), values.shape());
        }
        match (&mut self.store, &spans.device.gpu) {
            (Store::Host(store), None) => cpu::append(store, self.layout, keys, values, spans),
            (Store::Gpu(store), Some(gpu)) => gpu.append(store, self.layout, keys, values, spans),
            _ => bail!("the cache and the batch are on different devices"),
        }
    }

    /// One head's keys in `count` rows from `first` on, as [count, head width].
    pub fn keys(&self, head: usize, first: usize, count: usize) -> Result<Tensor> {
        if head >= self.layout.heads || first + count > self.rows {
            bail!("the cache has no head {head} with {} rows", first + count);
        }
        let (start, width) = (self.layout.offset(head, first), self.layout.head_width);
        match &self.store {
            Store::Host(store) => {
                Tensor::from_slice(&store[start..][..count * width], (count, width), &candle_core::Device::Cpu)
            }
            Store::Gpu(store) => store.narrow(0, start, count * width)?.reshape((count, width)),
        }
    }

    /// `queries`: [tokens, query heads * head width]. Neighbouring query heads share a cached head.
    pub fn attend(&self, queries: &Tensor, spans: &Spans) -> Result<Tensor> {
        self.layout.check(queries, spans, self.rows)?;
        match (&self.store, &spans.device.gpu) {
            (Store::Host(store), None) => cpu::attention(queries, store, self.layout, spans),
            (Store::Gpu(store), Some(gpu)) => gpu.attention(queries, store, self.layout, spans),
            _ => bail!("the cache and the batch are on different devices"),
        }
    }
}

impl KvLayout {
    /// The kernels' memory accesses rest on this check.
    fn check(&self, x: &Tensor, spans: &Spans, rows: usize) -> Result<()> {
        let (tokens, width) = x.dims2()?;
        if !HEAD_WIDTHS.contains(&self.head_width) {
            bail!("attention heads of {} values are not supported, only {HEAD_WIDTHS:?}", self.head_width);
        }
        if tokens != spans.tokens()
            || x.stride()[1] != 1
            || !width.is_multiple_of(self.heads * self.head_width)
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
