//! Where operations run.

use crate::{DeviceProperties, GpuCounts, cpu, gpu::Gpu};
use crate::{Sample, SamplerRow, gpu::sampler};
use candle_core::{DType, Result, Tensor};
use serde::{Deserialize, Serialize};
use std::{fmt, sync::Arc};

/// A kind of device. It is enough to size memory without opening one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda,
}

impl Target {
    /// The type of encoder activations and of attention caches.
    pub fn dtype(self) -> DType {
        match self {
            Self::Cpu => DType::F32,
            Self::Cuda => DType::F16,
        }
    }
}

/// Which kernels run a model on a GPU.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum KernelPath {
    /// cuBLAS and candle's quantised matmuls, with sampling on the host. It is the only path on a CPU.
    #[default]
    Plain,
    Fused,
    FusedGraphs,
}

impl fmt::Display for KernelPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Plain => "plain",
            Self::Fused => "fused",
            Self::FusedGraphs => "fused, with CUDA graphs",
        })
    }
}

#[derive(Clone)]
pub struct Device {
    pub(crate) gpu: Option<Arc<Gpu>>,
    kernels: KernelPath,
}

impl Device {
    pub fn cpu() -> Self {
        Self { gpu: None, kernels: KernelPath::Plain }
    }

    /// Opens the first visible GPU.
    pub fn cuda() -> Result<Self> {
        Ok(Self { gpu: Some(Arc::new(Gpu::open()?)), ..Self::cpu() })
    }

    /// A handle to this device, for a model whose dense matmuls, attention and sampling take this path.
    pub fn with_kernels(&self, kernels: KernelPath) -> Self {
        Self { gpu: self.gpu.clone(), kernels: if self.gpu.is_some() { kernels } else { KernelPath::Plain } }
    }

    pub fn kernels(&self) -> KernelPath {
        self.kernels
    }

    pub fn target(&self) -> Target {
        if self.gpu.is_some() { Target::Cuda } else { Target::Cpu }
    }

    pub fn dtype(&self) -> DType {
        self.target().dtype()
    }

    pub fn candle(&self) -> &candle_core::Device {
        self.gpu.as_ref().map_or(&candle_core::Device::Cpu, |gpu| &gpu.device)
    }

    pub fn name(&self) -> String {
        self.gpu.as_ref().map_or_else(cpu::name, |gpu| format!("cuda ({})", gpu.card.name))
    }

    pub fn card(&self) -> Option<&DeviceProperties> {
        self.gpu.as_ref().map(|gpu| &gpu.card)
    }

    pub fn gpu_counts(&self) -> Option<GpuCounts> {
        self.gpu.as_ref().map(|gpu| *gpu.counts())
    }

    /// Waits for all that has been launched.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.synchronize())
    }

    /// Hands GPU memory that has been freed back to the driver. Until then it is kept for the next allocation.
    pub fn trim_memory(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.trim())
    }

    /// Free and total bytes as the GPU's driver reports them.
    pub fn gpu_memory(&self) -> Option<(u64, u64)> {
        self.gpu.as_ref()?.memory()
    }

    /// Measures the bytes a second that a GPU reads from its memory. `None` on a CPU.
    pub fn read_bandwidth(&self) -> Result<Option<f64>> {
        self.gpu.as_ref().map(|gpu| gpu.read_bandwidth()).transpose()
    }

    /// Sends a matrix to the device, in the type of encoder activations.
    pub fn matrix(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        Tensor::from_vec(values, ((), width), self.candle())?.to_dtype(self.dtype())
    }

    /// Gathers the given rows from a matrix of encoder activations.
    pub fn gather_rows(&self, matrix: &Tensor, rows: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let rows: Vec<_> = rows.into_iter().map(|row| row as u32).collect();
        match self.gpu.as_ref().filter(|_| self.kernels != KernelPath::Plain) {
            Some(gpu) => gpu.gather_rows(&matrix.contiguous()?, rows),
            None => matrix.index_select(&Tensor::new(rows, self.candle())?, 0),
        }
    }

    /// Samples each row of encoder-typed logits greedily. Only on the plain path are the logits copied to the host.
    pub fn sample(&self, logits: &Tensor, rows: &[SamplerRow]) -> Result<Vec<Option<Sample>>> {
        let (count, vocabulary) = logits.dims2()?;
        if count != rows.len() {
            candle_core::bail!("{} rows are asked of {count} rows of logits", rows.len());
        }
        let Some(gpu) = self.gpu.as_ref().filter(|_| self.kernels != KernelPath::Plain) else {
            let logits = logits.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F32)?.to_vec2()?;
            return Ok(rows.iter().zip(logits).map(|(row, logits)| row.sample(&logits)).collect());
        };
        let requests = Tensor::new(sampler::greedy_requests(rows, vocabulary)?, self.candle())?;
        Ok(sampler::results(&gpu.sample(&logits.contiguous()?, &requests)?.to_vec1()?, count))
    }

    pub fn cpu_threads(&self) -> usize {
        cpu::pool().current_num_threads()
    }

    /// Runs a series of operations. On the CPU this is much faster than calling them from
    /// outside, because the worker threads then stay awake between one and the next.
    pub fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        if self.gpu.is_some() { work() } else { cpu::pool().install(work) }
    }
}
