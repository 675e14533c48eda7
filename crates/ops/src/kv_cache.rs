//! One layer's cache of keys and values.
//!
//! An int8 cache has an f16 scale for each 32 values. Each head is first rotated by a Hadamard transform, which spreads
//! a key's few large channels over all of them. Queries get the same rotation, so scores are unchanged, and the output
//! is rotated back.

use crate::{Device, Spans, Target, attention::KvLayout, cpu};
use candle_core::{DType, Result, Tensor, bail};
use half::f16;

/// The number of int8 values that share a scale. It must match `kernels/kv_cache.cuh`.
pub(crate) const SCALE_GROUP: usize = 32;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum KvType {
    /// f16 on a GPU and f32 on a CPU.
    #[default]
    Float,
    Int8,
}

/// The values are [2, heads, rows, head width]. The caller decides which rows each sequence uses.
pub struct KvCache {
    pub(crate) layout: KvLayout,
    pub(crate) rows: usize,
    pub(crate) store: Store,
}

pub(crate) enum Store {
    Host(Vec<f32>),
    HostInt8 {
        values: Vec<i8>,
        scales: Vec<f16>,
    },
    /// f16 values, or bytes and their scales.
    Gpu {
        values: Tensor,
        scales: Option<Tensor>,
    },
}

impl KvCache {
    pub fn new(rows: usize, heads: usize, head_dim: usize, kv_type: KvType, device: &Device) -> Result<Self> {
        let half = heads * rows * head_dim;
        let count = 2 * half;
        let zeros = |count, dtype| Tensor::zeros(count, dtype, device.candle());
        let store = match (device.target(), kv_type) {
            (Target::Cpu, KvType::Float) => Store::Host(vec![0.0; count]),
            (Target::Cpu, KvType::Int8) => {
                Store::HostInt8 { values: vec![0; count], scales: bytemuck::zeroed_vec(count / SCALE_GROUP) }
            }
            (Target::Cuda, KvType::Float) => Store::Gpu { values: zeros(count, DType::F16)?, scales: None },
            (Target::Cuda, KvType::Int8) => {
                Store::Gpu { values: zeros(count, DType::U8)?, scales: Some(zeros(count / SCALE_GROUP, DType::F16)?) }
            }
        };
        let layout = KvLayout {
            heads,
            head_dim,
            first_key: 0,
            first_value: half,
            head_stride: rows * head_dim,
            row_stride: head_dim,
        };
        Ok(Self { layout, rows, store })
    }

    /// The bytes of one row, whose heads have `width` values in all.
    pub fn row_bytes(width: usize, kv_type: KvType, target: Target) -> usize {
        match kv_type {
            KvType::Float => 2 * width * target.dtype().size_in_bytes(),
            KvType::Int8 => 2 * (width + width / SCALE_GROUP * size_of::<f16>()),
        }
    }

    /// Stores `keys` and `values`, both [tokens, heads * head width], as each span's last rows.
    pub fn append(&mut self, keys: &Tensor, values: &Tensor, spans: &Spans) -> Result<()> {
        let layout = self.layout;
        layout.check(keys, spans, self.rows)?;
        if keys.dim(1)? != layout.heads * layout.head_dim
            || (keys.shape(), keys.stride(), keys.dtype()) != (values.shape(), values.stride(), values.dtype())
        {
            bail!("keys of {:?} and values of {:?} do not fit the cache", keys.shape(), values.shape());
        }
        let keys = &self.rotate(keys, &spans.device)?;
        let values = &self.rotate(values, &spans.device)?;
        match (&mut self.store, &spans.device.gpu) {
            (Store::Host(store), None) => cpu::append(layout, keys, values, spans, |index, head| {
                store[index..][..head.len()].copy_from_slice(head)
            }),
            (Store::HostInt8 { values: store, scales }, None) => {
                cpu::append(layout, keys, values, spans, |index, head| {
                    cpu::quantize(head, &mut store[index..], &mut scales[index / SCALE_GROUP..])
                })
            }
            (Store::Gpu { values: store, scales }, Some(gpu)) => {
                gpu.append(store, scales.as_ref(), layout, keys, values, spans)
            }
            _ => bail!("the cache and the batch are on different devices"),
        }
    }

    /// One head's keys in `count` rows from `first` on, as [count, head width].
    pub fn keys(&self, head: usize, first: usize, count: usize) -> Result<Tensor> {
        if head >= self.layout.heads || first + count > self.rows {
            bail!("the cache has no head {head} with {} rows", first + count);
        }
        let start = self.layout.offset(head, first);
        let width = self.layout.head_dim;
        match &self.store {
            Store::Host(store) => {
                Tensor::from_slice(&store[start..][..count * width], (count, width), &candle_core::Device::Cpu)
            }
            Store::Gpu { values, scales: None } => values.narrow(0, start, count * width)?.reshape((count, width)),
            _ => bail!("an int8 cache does not give its keys back"),
        }
    }

    /// `queries`: [tokens, query heads * head width]. Neighbouring query heads share a KV head (grouped-query
    /// attention).
    pub fn attend(&self, queries: &Tensor, spans: &Spans) -> Result<Tensor> {
        self.layout.check(queries, spans, self.rows)?;
        let queries = &self.rotate(queries, &spans.device)?;
        let output = match (&self.store, &spans.device.gpu) {
            (Store::Host(store), None) => cpu::attention(queries, cpu::Kv::F32(store), self.layout, spans),
            (Store::HostInt8 { values, scales }, None) => {
                cpu::attention(queries, cpu::Kv::Int8 { values, scales }, self.layout, spans)
            }
            (Store::Gpu { values, scales }, Some(gpu)) => {
                gpu.attention(queries, values, scales.as_ref(), self.layout, spans)
            }
            _ => bail!("the cache and the batch are on different devices"),
        };
        self.rotate(&output?, &spans.device)
    }

    /// The Hadamard transform of each head of `x` (f32) for an int8 cache, and otherwise `x` itself.
    fn rotate(&self, x: &Tensor, device: &Device) -> Result<Tensor> {
        match (&self.store, &device.gpu) {
            (Store::HostInt8 { .. }, None) => cpu::hadamard(&x.contiguous()?, self.layout.head_dim),
            (Store::Gpu { scales: Some(_), .. }, Some(gpu)) => gpu.hadamard(x, self.layout.head_dim),
            _ => Ok(x.clone()),
        }
    }
}
