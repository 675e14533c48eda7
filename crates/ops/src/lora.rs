//! LoRA updates, left unmerged so that one batch can mix adapters over a quantised base.

use crate::{Device, Target, cpu};
use candle_core::{Result, Tensor, bail};

/// The LoRA update `x · lora_aᵀ · lora_b` of one projection. `lora_b` is the transpose of PEFT's.
pub struct LoraWeights {
    pub rank: usize,
    /// [rank, inputs]
    pub lora_a: Vec<f32>,
    /// [rank, outputs], with the adapter's scale in it.
    pub lora_b: Vec<f32>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    /// Where `lora_a` starts among the values. `lora_b` follows it.
    pub offset: usize,
    pub rank: usize,
    pub inputs: usize,
    pub outputs: usize,
}

/// One adapter's LoRA matrices for all of a model's projections, in the order in which the model numbers them.
pub struct Lora {
    pub(crate) entries: Vec<Entry>,
    pub(crate) values: Tensor,
    /// For kernels: each entry's offset and rank.
    pub(crate) index: Tensor,
    device: Device,
}

impl Drop for Lora {
    /// The last request that uses an adapter frees it, on any thread, so that thread needs the CUDA context.
    fn drop(&mut self) {
        self.device.gpu.iter().for_each(|gpu| gpu.bind_to_thread());
    }
}

impl Lora {
    pub fn new(projections: Vec<Option<LoraWeights>>, device: &Device) -> Result<Self> {
        let mut entries = Vec::new();
        let mut values = Vec::new();
        for factors in projections {
            let Some(LoraWeights { rank, lora_a, lora_b }) = factors.filter(|factors| factors.rank > 0) else {
                entries.push(Entry::default());
                continue;
            };
            entries.push(Entry {
                offset: values.len(),
                rank,
                inputs: lora_a.len() / rank,
                outputs: lora_b.len() / rank,
            });
            values.extend(lora_a.into_iter().chain(lora_b));
        }
        u32::try_from(values.len())?;
        values.shrink_to_fit();
        let index = entries.iter().flat_map(|entry| [entry.offset as u32, entry.rank as u32]);
        let index = Tensor::from_iter(index, device.candle())?;
        // Converted on the host, so that the device never holds more than the memory plan has counted.
        let values = Device::cpu().matrix(values, 1)?.to_dtype(device.dtype())?.to_device(device.candle())?;
        Ok(Self { entries, values, index, device: device.clone() })
    }

    pub fn bytes(&self) -> usize {
        Self::footprint(self.values.elem_count(), self.device.target())
    }

    /// The bytes that this many values take on the device.
    pub fn footprint(values: usize, target: Target) -> usize {
        values * target.dtype().size_in_bytes()
    }
}

/// Which adapter each token of a batch uses.
pub struct LoraBatch<'a> {
    pub(crate) tokens: Vec<Option<&'a Lora>>,
    /// For kernels: the addresses of each token's values and index.
    pub(crate) table: Option<Tensor>,
    used: Vec<&'a Lora>,
    device: &'a Device,
}

impl<'a> LoraBatch<'a> {
    /// For each sequence, its count of tokens and its adapter.
    pub fn new(sequences: impl IntoIterator<Item = (usize, Option<&'a Lora>)>, device: &'a Device) -> Result<Self> {
        let mut this = Self { tokens: Vec::new(), table: None, used: Vec::new(), device };
        for (count, adapter) in sequences {
            this.tokens.extend(std::iter::repeat_n(adapter, count));
            this.used.extend(adapter);
        }
        if let Some(gpu) = device.gpu.as_ref().filter(|_| !this.used.is_empty()) {
            this.table = Some(gpu.lora_table(&this.tokens)?);
        }
        Ok(this)
    }

    /// `base` plus each token's update of `projection` for the input `x`, in f32.
    pub fn add(&self, projection: usize, x: &Tensor, base: Tensor) -> Result<Tensor> {
        let mut rank = 0;
        for adapter in &self.used {
            let Some(entry) = adapter.entries.get(projection) else {
                bail!("an adapter lacks projection {projection}")
            };
            let shapes = ([self.tokens.len(), entry.inputs], [self.tokens.len(), entry.outputs]);
            if entry.rank > 0 && (x.dims() != shapes.0 || base.dims() != shapes.1) {
                bail!("an adapter does not fit a projection from {:?} to {:?}", x.shape(), base.shape());
            }
            rank = rank.max(entry.rank);
        }
        if rank == 0 {
            return Ok(base);
        }
        let x = x.contiguous()?;
        let base = base.contiguous()?;
        match self.device.gpu.as_ref().zip(self.table.as_ref()) {
            Some((gpu, table)) => gpu.lora(table, projection, rank, &x, &base),
            None => cpu::lora(&self.tokens, projection, &x, &base),
        }
    }
}
