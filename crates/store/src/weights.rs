//! Weights that candle runs, with the arithmetic and the kernels that they are loaded for.

use crate::Files;
use anyhow::Result;
use vivad_config::Precision;
use vivad_models::{Checkpoint, Loader};
use vivad_ops::{Arithmetic, Device, KernelPath, Target};

pub struct Weights {
    pub checkpoint: Checkpoint,
    pub precision: Precision,
}

impl Weights {
    pub fn open(files: &Files, precision: Precision) -> Result<Self> {
        Ok(Self { checkpoint: files.checkpoint()?, precision })
    }

    pub fn arithmetic(&self, target: Target, kernels: KernelPath) -> Arithmetic {
        match (self.precision, target) {
            (Precision::W8a8, Target::Cpu) => Arithmetic::W8a8,
            (Precision::Int8, Target::Cpu) => Arithmetic::Int8,
            (Precision::Int8 | Precision::W8a8, Target::Cuda) if kernels != KernelPath::Plain => Arithmetic::W8a8,
            (Precision::F32, _) => Arithmetic::Float,
            _ => Arithmetic::Int16,
        }
    }

    pub fn loader(&self, device: &Device, kernels: KernelPath) -> Loader<'_> {
        Loader::new(&self.checkpoint, self.arithmetic(device.target(), kernels), &device.with_kernels(kernels))
    }

    /// A loader that only counts the bytes that the weights would take.
    pub fn measuring(&self, target: Target, kernels: KernelPath) -> Loader<'_> {
        Loader::measuring(&self.checkpoint, self.arithmetic(target, kernels), target)
    }
}
