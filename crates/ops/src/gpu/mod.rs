//! The CUDA back end: cuBLAS and candle's quantised products, and our own kernels for the rest.
//!
//! Only `driver` needs the `cuda` feature. All else also runs against `kernels/emulator.cpp`.

mod attention;
#[cfg(feature = "cuda")]
mod driver;
mod emulator;
mod linear;
mod low_rank;
mod rows;

pub(crate) use linear::Linear;

use candle_core::{DType, Result, Shape, Tensor, bail};

pub(crate) struct Gpu {
    pub device: candle_core::Device,
    pub name: String,
    runtime: Box<dyn Runtime>,
}

/// Runs kernels in the order of the calls, on the stream that candle's own operations use.
trait Runtime: Send + Sync {
    /// The address of the tensor's first element.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// # Safety
    /// `arguments` must match the kernel's parameters, and cover all that it reads and writes.
    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, arguments: &[u64]) -> Result<()>;

    fn memory(&self) -> Option<(u64, u64)>;
}

/// A kernel's parameter.
enum Argument<'a> {
    /// A tensor and the type that the kernel takes it for.
    Pointer(&'a Tensor, DType),
    /// f32 values, or a null pointer.
    Optional(Option<&'a Tensor>),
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

    /// # Safety
    /// As for [`Runtime::launch`].
    unsafe fn launch(&self, kernel: &str, grid: [usize; 3], threads: u32, arguments: &[Argument]) -> Result<()> {
        let pointer = |tensor: &Tensor, dtype: DType| match tensor.dtype() == dtype {
            true => self.runtime.address(tensor),
            false => bail!("{kernel} takes {dtype:?}, not {:?}", tensor.dtype()),
        };
        // A 4-byte parameter is read from the start of its slot, which on a little-endian host is its value.
        let slots = arguments.iter().map(|argument| match *argument {
            Argument::Pointer(tensor, dtype) => pointer(tensor, dtype),
            Argument::Optional(tensor) => tensor.map_or(Ok(0), |tensor| pointer(tensor, DType::F32)),
            Argument::Int(value) => Ok(i32::try_from(value)? as u64),
            Argument::Float(value) => Ok(value.to_bits().into()),
        });
        let slots = slots.collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller's promise.
        unsafe { self.runtime.launch(kernel, grid.map(|blocks| blocks as u32), threads, &slots) }
    }

    /// # Safety
    /// A kernel must write every element before anything reads one.
    unsafe fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }
}
