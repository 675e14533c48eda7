//! The CUDA back end. The plain path is cuBLAS and candle's quantised matmuls, with our own kernels for the rest.
//! `fused` is the LLM's step on our own kernels alone, and `dense` has our own matmul kernels for Whisper, the ViT and
//! the embedder.
//!
//! Only `driver` and `libcuda` need the `cuda` feature. A build without it has the rest, and never opens a
//! GPU.

#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod attention;
mod bandwidth;
mod dense;
#[cfg(feature = "cuda")]
mod driver;
pub(crate) mod fused;
mod graph;
pub(crate) mod graph_workspace;
#[cfg(all(feature = "cuda", target_arch = "x86_64"))]
mod libcuda;
mod linear;
mod lora;
mod pinned;
mod rows;
pub mod sampler;

pub(crate) use dense::DenseMatmul;
pub(crate) use linear::Linear;

use candle_core::{DType, Result, Shape, Tensor, bail};
use graph::{Launch, Replay};
use parking_lot::{Mutex, MutexGuard};

/// Every kernel, for sm_75. A build without the `cuda` feature has none.
#[cfg(feature = "cuda")]
pub const PTX: Option<&str> = Some(driver::PTX);
#[cfg(not(feature = "cuda"))]
pub const PTX: Option<&str> = None;

pub(crate) struct Gpu {
    pub device: candle_core::Device,
    pub card: DeviceProperties,
    runtime: Box<dyn Runtime>,
    counts: Mutex<GpuCounts>,
}

#[derive(Clone, Debug)]
pub struct DeviceProperties {
    pub name: String,
    pub multiprocessors: usize,
    pub driver_version: String,
}

/// What vivad's own GPU code has done since the device was opened. candle's operations are not counted.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct GpuCounts {
    /// Kernels, whether launched one by one or in a graph.
    pub launches: usize,
    pub graph_replays: usize,
    pub allocations: usize,
    pub bytes_to_host: usize,
}

/// Runs kernels and copies in the order of the calls, on the stream that candle's own operations use.
trait Runtime: Send + Sync {
    /// The address of the tensor's first element.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// # Safety
    /// The arguments must match the kernel's parameters, and cover all that it reads and writes.
    unsafe fn launch(&self, launch: &Launch) -> Result<()>;

    /// The launches as a graph. None of them runs.
    fn instantiate(&self, launches: Vec<Launch>) -> Result<Box<dyn Replay>>;

    /// Page-locked host memory, which the card copies from without the driver's help.
    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8>;

    /// # Safety
    /// `memory` must come from `allocate_pinned`, and be in no further use.
    unsafe fn free_pinned(&self, memory: *mut u8);

    /// # Safety
    /// `to` must have room for all of `from`, and `from` must not change until the stream has been synchronised.
    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()>;

    /// # Safety
    /// `from` must hold `to.len()` bytes, and `to` must not be used until the stream has been synchronised.
    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()>;

    /// Makes the CUDA context current on this thread, which freeing device memory requires.
    fn bind_to_thread(&self);

    /// Hands memory that is pooled but unused back to the driver.
    fn trim(&self) -> Result<()>;

    /// Free and total bytes.
    fn memory(&self) -> Option<(u64, u64)>;
}

/// A kernel's parameter.
#[derive(Clone, Copy)]
enum Argument<'a> {
    /// A tensor, and the element type that the kernel expects it to have.
    Pointer(&'a Tensor, DType),
    /// A tensor and its expected element type, or a null pointer for `None`.
    Optional(Option<&'a Tensor>, DType),
    /// A pointer into a tensor of u32, at an offset in words.
    Words(&'a Tensor, usize),
    Int(usize),
    Float(f32),
}

impl Gpu {
    #[cfg(not(feature = "cuda"))]
    pub fn open() -> Result<Self> {
        Err(candle_core::Error::Msg("this binary has no CUDA support; build it with `--features cuda`".into()))
    }

    pub fn memory(&self) -> Option<(u64, u64)> {
        self.runtime.memory()
    }

    pub fn bind_to_thread(&self) {
        self.runtime.bind_to_thread();
    }

    pub fn trim(&self) -> Result<()> {
        self.synchronize()?;
        self.runtime.trim()
    }

    pub fn counts(&self) -> MutexGuard<'_, GpuCounts> {
        self.counts.lock()
    }

    pub fn synchronize(&self) -> Result<()> {
        graph::refuse_in_capture("a wait")?;
        self.device.synchronize()
    }

    /// # Safety
    /// As for [`Runtime::launch`].
    unsafe fn launch(&self, kernel: &str, grid: [usize; 3], threads: u32, arguments: &[Argument]) -> Result<()> {
        let pointer = |tensor: &Tensor, dtype: DType| {
            if tensor.dtype() != dtype {
                bail!("{kernel} takes {dtype:?}, not {:?}", tensor.dtype());
            }
            graph::keep_alive_in_capture(tensor);
            self.runtime.address(tensor)
        };
        // A 4-byte parameter is read from the start of its slot, which on a little-endian host is its value.
        let slots = arguments.iter().map(|argument| match *argument {
            Argument::Pointer(tensor, dtype) => pointer(tensor, dtype),
            Argument::Optional(tensor, dtype) => tensor.map_or(Ok(0), |tensor| pointer(tensor, dtype)),
            Argument::Words(tensor, offset) => Ok(pointer(tensor, DType::U32)? + (offset * size_of::<u32>()) as u64),
            Argument::Int(value) => Ok(i32::try_from(value)? as u64),
            Argument::Float(value) => Ok(value.to_bits().into()),
        });
        let is_pointer = |&slot: &usize| !matches!(arguments[slot], Argument::Int(_) | Argument::Float(_));
        let launch = Launch {
            kernel: kernel.into(),
            grid: grid.map(|blocks| blocks as u32),
            threads,
            arguments: slots.collect::<Result<_>>()?,
            pointer_slots: (0..arguments.len()).filter(is_pointer).collect(),
        };
        let Some(launch) = graph::record_in_capture(launch) else { return Ok(()) };
        self.counts().launches += 1;
        // SAFETY: the caller's promise.
        unsafe { self.runtime.launch(&launch) }
    }

    fn count_allocation(&self) -> Result<()> {
        graph::refuse_in_capture("an allocation")?;
        self.counts().allocations += 1;
        Ok(())
    }

    /// # Safety
    /// A kernel must write every element before anything reads one.
    unsafe fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        let output = unsafe { Tensor::empty(shape, dtype, &self.device) }?;
        if !graph::take_as_temporary(&output) {
            self.count_allocation()?;
        }
        Ok(output)
    }

    fn zeros(&self, count: usize, dtype: DType) -> Result<Tensor> {
        self.count_allocation()?;
        Tensor::zeros(count, dtype, &self.device)
    }
}
