//! Kernels on a real card.

use super::{Gpu, Runtime};
use candle_core::{
    CudaDevice, Device, Result, Storage, Tensor, bail,
    cuda::{
        CudaStorageSlice, WrapErr,
        cudarc::driver::{CudaFunction, DevicePtr, LaunchConfig, PushKernelArg, result::mem_get_info},
    },
};
use std::{collections::HashMap, sync::Mutex};

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

struct Driver {
    device: CudaDevice,
    functions: Mutex<HashMap<String, CudaFunction>>,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        // One explicit stream orders the loaders' uploads and the device thread's steps alike.
        let device = CudaDevice::new_with_stream(0)?;
        // SAFETY: events only order work between streams, and there is one.
        unsafe { device.disable_event_tracking() };
        let context = device.cuda_stream().context().clone();
        let (name, (major, minor)) = (context.name().w()?, context.compute_capability().w()?);
        if (major, minor) < (7, 5) {
            bail!("{name} has compute capability {major}.{minor}; vivad needs 7.5 (Turing) or later");
        }
        let runtime = Box::new(Driver { device: device.clone(), functions: Mutex::default() });
        Ok(Self { device: Device::Cuda(device), name, runtime })
    }
}

impl Runtime for Driver {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("a kernel was given a tensor on another device") };
        let stream = self.device.cuda_stream();
        let start = match &storage.slice {
            CudaStorageSlice::F16(slice) => slice.device_ptr(&stream).0,
            CudaStorageSlice::F32(slice) => slice.device_ptr(&stream).0,
            CudaStorageSlice::U32(slice) => slice.device_ptr(&stream).0,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, arguments: &[u64]) -> Result<()> {
        let mut functions = self.functions.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if !functions.contains_key(kernel) {
            let function = self.device.get_or_load_custom_func(kernel, "vivad", PTX)?;
            functions.insert(kernel.into(), function.into_cuda_function());
        }
        let stream = self.device.cuda_stream();
        let mut call = stream.launch_builder(&functions[kernel]);
        for argument in arguments {
            call.arg(argument);
        }
        let config = LaunchConfig { grid_dim: grid.into(), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller's promise. Memory is freed in stream order, so it outlives the kernel.
        unsafe { call.launch(config) }.w().map(drop)
    }

    fn memory(&self) -> Option<(u64, u64)> {
        self.device.cuda_stream().context().bind_to_thread().ok()?;
        mem_get_info().ok().map(|(free, total)| (free as u64, total as u64))
    }
}
