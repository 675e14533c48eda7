//! Kernels compiled for the CPU, over tensors in host memory.

use super::{DeviceProperties, Gpu, Launch, Replay, Runtime};
use candle_core::{CpuStorage, Device, Error, Result, Storage, Tensor, bail};
use libloading::Library;
use std::{path::Path, sync::Arc};

/// Launches are shaped as for a T4.
const MULTIPROCESSORS: usize = 40;

#[derive(Clone)]
struct Emulator(Arc<Library>);

struct Recorded {
    emulator: Emulator,
    launches: Vec<Launch>,
}

/// Returns the number of parameters that the kernel has, and runs it only if that is `count`.
type Entry = unsafe extern "C" fn(grid: *const u32, threads: u32, arguments: *const u64, count: usize) -> usize;

impl Gpu {
    pub fn emulate(library: &Path) -> Result<Self> {
        // SAFETY: the library is our own emulator, which does nothing as it loads.
        let library = unsafe { Library::new(library) }.map_err(Error::wrap)?;
        let card = DeviceProperties {
            name: "emulated".into(),
            multiprocessors: MULTIPROCESSORS,
            driver_version: String::new(),
            is_emulated: true,
        };
        Ok(Self { device: Device::Cpu, card, runtime: Box::new(Emulator(library.into())), counts: Default::default() })
    }
}

impl Runtime for Emulator {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(match &*storage {
            Storage::Cpu(CpuStorage::U8(values)) => values[layout.start_offset()..].as_ptr() as u64,
            Storage::Cpu(CpuStorage::F16(values)) => values[layout.start_offset()..].as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values[layout.start_offset()..].as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values[layout.start_offset()..].as_ptr() as u64,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }

    unsafe fn launch(&self, Launch { kernel, grid, threads, arguments, .. }: &Launch) -> Result<()> {
        // SAFETY: each kernel is exported as an `Entry`; the rest is the caller's promise.
        let parameters = unsafe {
            let entry = self.0.get::<Entry>(format!("emulate_{kernel}").as_bytes()).map_err(Error::wrap)?;
            entry(grid.as_ptr(), *threads, arguments.as_ptr(), arguments.len())
        };
        if parameters != arguments.len() {
            bail!("{kernel} has {parameters} parameters, but was given {}", arguments.len());
        }
        Ok(())
    }

    fn instantiate(&self, launches: Vec<Launch>) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Recorded { emulator: self.clone(), launches }))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        // SAFETY: any size may be asked for.
        let memory = unsafe { libc::malloc(bytes) };
        if memory.is_null() {
            bail!("the host is out of memory");
        }
        Ok(memory.cast())
    }

    unsafe fn free_pinned(&self, memory: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { libc::free(memory.cast()) }
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, to.len()) };
        Ok(())
    }

    fn memory(&self) -> Option<(u64, u64)> {
        None
    }
}

impl Replay for Recorded {
    unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.launches.iter().try_for_each(|launch| unsafe { self.emulator.launch(launch) })
    }
}
