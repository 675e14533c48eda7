//! W8A8: a matmul of int8 weights and int8 activations, which is what a GPU's int8 tensor cores take.
//!
//! Each row of either operand has one scale, so that sums stay integers over the whole depth. Whisper's few huge
//! activations would then leave the others with almost no precision. So each group of both operands is first rotated by
//! a Hadamard transform, which spreads them out, leaves the product unchanged, and needs no calibration data.

use crate::{Weight, WeightType, cpu};
use candle_core::{DType, Result, Tensor};

/// These constants must match `kernels/dense/prepare.cuh`.
const HADAMARD_GROUP: usize = 128;
const MAX_INPUTS: usize = 5120;

/// Whether W8A8 supports a matmul with this many inputs. Other matmuls keep their precision.
pub fn takes(inputs: usize) -> bool {
    inputs.is_multiple_of(HADAMARD_GROUP) && inputs <= MAX_INPUTS
}

/// Rotates, quantises and dequantises `x` on the CPU. A matmul of two such operands has the error of W8A8 on a GPU.
pub fn fake_quantize(x: &Tensor) -> Result<Tensor> {
    cpu::round_to_int8(&cpu::hadamard(x, HADAMARD_GROUP)?)
}

pub fn fake_quantize_weight(weight: &Weight) -> Result<Weight> {
    let rounded = fake_quantize(&weight.to_tensor(DType::F32, &candle_core::Device::Cpu)?)?;
    Weight::from_values(rounded.flatten_all()?.to_vec1()?, weight.columns(), WeightType::F32)
}
