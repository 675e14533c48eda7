//! Matmuls, with the norm before them and their bias, activation and residual fused in.

use crate::{
    Device, KernelPath, Norm, Target, Weight, WeightType,
    cpu::{self, fixed::Bits},
    gpu, w8a8,
};
use candle_core::{Result, Tensor, bail};

/// The operation that is fused onto a matmul's result, after the bias and before the store.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Plain,
    Gelu,
    Add(&'a Tensor),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    /// The device's own floating-point type: f32 on a CPU and f16 on a GPU.
    Float,
    /// Lets a CPU run dense matmuls in int16 where that is faster. The error is about that of a GPU's f16.
    Int16,
    /// A CPU quantises dense weights and their activations to int8. A GPU stays in f16.
    Int8,
    /// [`w8a8`] on a GPU's fused path. A CPU simulates it by fake quantisation, at the speed of `Int16`.
    W8a8,
}

impl Arithmetic {
    fn bits(self, dtype: WeightType) -> Option<Bits> {
        match self {
            _ if dtype.block_size() > 1 => None,
            Self::Float => None,
            Self::Int16 | Self::W8a8 => cpu::has_only_avx2().then_some(Bits::Sixteen),
            Self::Int8 => Some(Bits::Eight),
        }
    }

    fn is_w8a8(self, dtype: WeightType, inputs: usize) -> bool {
        self == Self::W8a8 && dtype.block_size() == 1 && w8a8::takes(inputs)
    }

    /// The type in which dense matmuls are taken.
    pub fn name(self, target: Target) -> &'static str {
        match self.bits(WeightType::F32).filter(|_| target == Target::Cpu) {
            _ if self == Self::W8a8 => "w8a8",
            Some(Bits::Sixteen) => "int16",
            Some(Bits::Eight) => "int8",
            None => target.dtype().as_str(),
        }
    }
}

/// `x · weightᵀ + bias`, for dense or quantised weights. The result has the type of `x`.
pub struct Linear {
    inputs: usize,
    outputs: usize,
    /// The norm to apply to the input. It is `None` if there is none, or if it is fused into the matmul.
    norm: Option<Norm>,
    has_norm: bool,
    matmul: Matmul,
}

enum Matmul {
    Cpu(cpu::Linear),
    CpuW8a8(cpu::Linear),
    Plain(gpu::Linear),
    Fused(gpu::DenseMatmul),
}

impl Linear {
    pub fn new(weight: &Weight, bias: Option<Vec<f32>>, arithmetic: Arithmetic, device: &Device) -> Result<Self> {
        if bias.as_ref().is_some_and(|bias| bias.len() != weight.rows()) {
            bail!("a bias does not have one value for each of {} outputs", weight.rows());
        }
        let is_w8a8 = arithmetic.is_w8a8(weight.dtype(), weight.columns());
        let bits = arithmetic.bits(weight.dtype());
        let matmul = match &device.gpu {
            Some(gpu) if device.kernels() != KernelPath::Plain && gpu::DenseMatmul::takes(weight) => {
                Matmul::Fused(gpu::DenseMatmul::new(weight, bias, is_w8a8, gpu)?)
            }
            Some(gpu) => Matmul::Plain(gpu::Linear::new(weight, bias, gpu)?),
            None if is_w8a8 => Matmul::CpuW8a8(cpu::Linear::new(&w8a8::fake_quantize_weight(weight)?, bias, bits)?),
            None => Matmul::Cpu(cpu::Linear::new(weight, bias, bits)?),
        };
        Ok(Self { inputs: weight.columns(), outputs: weight.rows(), norm: None, has_norm: false, matmul })
    }

    /// Makes this layer apply `norm` to its input first. On the fused path the norm is fused into the matmul.
    pub fn after_norm(mut self, norm: Norm) -> Result<Self> {
        if std::mem::replace(&mut self.has_norm, true) {
            bail!("a matmul takes one norm at most");
        }
        match &mut self.matmul {
            Matmul::Fused(matmul) if norm.scale.elem_count() == self.inputs => matmul.fuse_norm(norm)?,
            _ => self.norm = Some(norm),
        }
        Ok(self)
    }

    /// The bytes that a matrix of this type and shape takes on the device.
    pub fn footprint(
        dtype: WeightType,
        [outputs, inputs]: [usize; 2],
        arithmetic: Arithmetic,
        target: Target,
    ) -> usize {
        match target {
            Target::Cpu => match arithmetic.bits(dtype) {
                Some(bits) => bits.footprint(outputs, inputs),
                None if arithmetic.is_w8a8(dtype, inputs) => cpu::packed_bytes(WeightType::F32, outputs, inputs),
                None => cpu::packed_bytes(dtype, outputs, inputs),
            },
            Target::Cuda if arithmetic.is_w8a8(dtype, inputs) => outputs * (inputs + size_of::<f32>()),
            Target::Cuda if dtype.block_size() == 1 => outputs * inputs * 2,
            Target::Cuda => Weight::stored_bytes(dtype, outputs.next_multiple_of(gpu::fused::BLOCK_ROWS) * inputs),
        }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x, Epilogue::Plain)
    }

    pub fn forward_gelu(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x, Epilogue::Gelu)
    }

    /// `residual + forward(x)`. An f32 `x` may exceed the range of f16 here.
    pub fn forward_add(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        if residual.dims() != [x.dim(0)?, self.outputs] || residual.dtype() != x.dtype() {
            bail!("a residual of {:?} does not fit a matmul with {} outputs", residual.shape(), self.outputs);
        }
        self.apply(x, Epilogue::Add(&residual.contiguous()?))
    }

    fn apply(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        if x.dims2()?.1 != self.inputs {
            bail!("a matmul with {} inputs was given {:?}", self.inputs, x.shape());
        }
        let x = self.norm.as_ref().map_or_else(|| x.contiguous(), |norm| norm.forward(x))?;
        match &self.matmul {
            Matmul::Cpu(matmul) => matmul.apply(&x, epilogue),
            Matmul::CpuW8a8(matmul) => matmul.apply(&w8a8::fake_quantize(&x)?, epilogue),
            Matmul::Plain(matmul) => matmul.apply(&x, epilogue),
            Matmul::Fused(matmul) => matmul.apply(&x, epilogue),
        }
    }
}

/// `silu(gate) * up`, in f32.
pub fn swiglu(gate: &Tensor, up: &Tensor, device: &Device) -> Result<Tensor> {
    if gate.shape() != up.shape() {
        bail!("a gate of {:?} does not fit {:?}", gate.shape(), up.shape());
    }
    let gate = gate.contiguous()?;
    let up = up.contiguous()?;
    match &device.gpu {
        Some(gpu) => gpu.swiglu(&gate, &up),
        None => cpu::swiglu(&gate, &up),
    }
}
