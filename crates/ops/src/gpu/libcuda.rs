//! Loads NVIDIA's driver library when a GPU is opened, and not when the program starts.
//!
//! candle links against `libcuda.so.1`, which only a host with the driver has, so `vivad plan` and `vivad pull` could
//! not run in an init container. This module defines each driver function that the program calls as a jump to the real
//! one. The linker then has no use for the library, and drops it. A function that is missing from the list brings the
//! dependency back, which a test notices.

use candle_core::{Result, bail};
use std::{
    ffi::{CStr, c_void},
    sync::atomic::{AtomicPtr, Ordering::Release},
};

/// The stub for a driver function that has not been loaded, or that the driver is too old to have.
extern "C" fn not_found() -> u32 {
    const CUDA_ERROR_NOT_FOUND: u32 = 500;
    CUDA_ERROR_NOT_FOUND
}

/// `name` ends in a NUL.
fn resolve(name: &str, target: &AtomicPtr<c_void>) {
    // SAFETY: the name is a C string. The search starts after this program, so it finds a preloaded library's function
    // or the driver's, and never the jump itself.
    let address = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) };
    if !address.is_null() {
        target.store(address, Release);
    }
}

macro_rules! forward {
    ($($name:ident)*) => {
        $(#[allow(non_snake_case)]
        mod $name {
            use super::*;

            pub static TARGET: AtomicPtr<c_void> = AtomicPtr::new(not_found as *mut c_void);

            // SAFETY: a jump leaves the arguments and the return address as the caller set them.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!("mov r11, [rip + {}@GOTPCREL]", "jmp [r11]", sym TARGET)
            }
        })*

        fn resolve_all() {
            $(resolve(concat!(stringify!($name), "\0"), &$name::TARGET);)*
        }
    };
}

forward! {
    cuCtxDestroy_v2 cuCtxGetCurrent cuCtxSetCurrent cuCtxSynchronize cuDeviceGet cuDeviceGetAttribute cuDeviceGetMemPool
    cuDeviceGetName cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuDriverGetVersion cuEventCreate
    cuEventDestroy_v2 cuEventRecord cuEventSynchronize cuFuncSetAttribute cuGetErrorName cuGetErrorString cuGraphDestroy
    cuGraphExecDestroy cuGraphInstantiateWithFlags cuGraphLaunch cuGraphUpload cuInit cuLaunchKernel cuMemAllocAsync
    cuMemAlloc_v2 cuMemFreeAsync cuMemFreeHost cuMemFree_v2 cuMemGetInfo_v2 cuMemHostAlloc cuMemPoolSetAttribute
    cuMemPoolTrimTo cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuMemcpyPeerAsync cuMemsetD8Async
    cuModuleGetFunction cuModuleLoad cuModuleLoadData cuModuleUnload cuStreamBeginCapture_v2 cuStreamCreate
    cuStreamDestroy_v2 cuStreamEndCapture cuStreamIsCapturing cuStreamSynchronize cuStreamWaitEvent
}

pub(super) fn load() -> Result<()> {
    // SAFETY: this is the library that the program would otherwise have loaded at its start. It is never unloaded.
    unsafe {
        if libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
            bail!("NVIDIA's driver is not installed: {}", CStr::from_ptr(libc::dlerror()).to_string_lossy());
        }
    }
    resolve_all();
    Ok(())
}
