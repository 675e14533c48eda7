//! Kernels compiled for the CPU, over tensors in host memory.

use super::{Gpu, Runtime};
use candle_core::{CpuStorage, Device, Error, Result, Storage, Tensor, bail};
use libloading::Library;
use std::path::Path;

struct Emulator(Library);

/// Returns the number of parameters that the kernel has, and runs it only if that is `count`.
type Entry = unsafe extern "C" fn(grid: *const u32, threads: u32, arguments: *const u64, count: usize) -> usize;

impl Gpu {
    pub fn emulate(library: &Path) -> Result<Self> {
        // SAFETY: the library is our own emulator, which does nothing as it loads.
        let library = unsafe { Library::new(library) }.map_err(Error::wrap)?;
        Ok(Self { device: Device::Cpu, name: "emulated".into(), runtime: Box::new(Emulator(library)) })
    }
}

impl Runtime for Emulator {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(match &*storage {
            Storage::Cpu(CpuStorage::F16(values)) => values[layout.start_offset()..].as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values[layout.start_offset()..].as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values[layout.start_offset()..].as_ptr() as u64,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }

    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, arguments: &[u64]) -> Result<()> {
        // SAFETY: each kernel is exported as an `Entry`; the rest is the caller's promise.
        let parameters = unsafe {
            let entry = self.0.get::<Entry>(format!("emulate_{kernel}").as_bytes()).map_err(Error::wrap)?;
            entry(grid.as_ptr(), threads, arguments.as_ptr(), arguments.len())
        };
        if parameters != arguments.len() {
            bail!("{kernel} has {parameters} parameters, but was given {}", arguments.len());
        }
        Ok(())
    }

    fn memory(&self) -> Option<(u64, u64)> {
        None
    }
}
