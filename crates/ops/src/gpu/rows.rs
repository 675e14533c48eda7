//! Launches the kernels of `kernels/rows.cuh`. Inputs are contiguous, and callers have checked their shapes.

use super::{
    Argument::{Float, Int, Optional, Pointer},
    Gpu,
};
use crate::Norm;
use candle_core::{DType::F32, Result, Tensor};

/// `kernels/rows.cuh` has the same figure.
pub(super) const ROW_THREADS: u32 = 128;

impl Gpu {
    pub fn norm(&self, norm: &Norm, x: &Tensor) -> Result<Tensor> {
        let ((rows, width), dtype) = (x.dims2()?, x.dtype());
        // SAFETY: a block for each row writes that row.
        unsafe {
            let output = self.output(x.shape(), dtype)?;
            let (scale, shift) = (Pointer(&norm.scale, F32), Optional(norm.shift.as_ref(), F32));
            let arguments = [Pointer(&output, dtype), Pointer(x, dtype), scale, shift, Int(width), Float(norm.epsilon)];
            self.launch(&format!("norm_{}", dtype.as_str()), [rows, 1, 1], ROW_THREADS, &arguments)?;
            Ok(output)
        }
    }

    pub fn swiglu(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        let count = gate.elem_count();
        // SAFETY: a thread for each element writes that element.
        unsafe {
            let output = self.output(gate.shape(), F32)?;
            let arguments = [Pointer(&output, F32), Pointer(gate, F32), Pointer(up, F32), Int(count)];
            self.launch("swiglu", [count.div_ceil(ROW_THREADS as usize), 1, 1], ROW_THREADS, &arguments)?;
            Ok(output)
        }
    }

    /// The rows of `x` may be further apart than they are long.
    pub fn hadamard(&self, x: &Tensor, head_width: usize) -> Result<Tensor> {
        let (tokens, width) = x.dims2()?;
        // SAFETY: a warp for each head of each token writes that head.
        unsafe {
            let output = self.output(x.shape(), F32)?;
            let arguments = [Pointer(&output, F32), Pointer(x, F32), Int(x.stride()[0])];
            self.launch(&format!("hadamard_{head_width}"), [tokens, width / head_width, 1], 32, &arguments)?;
            Ok(output)
        }
    }

    pub fn rope(&self, x: &Tensor, angles: &Tensor, norm: Option<&Norm>) -> Result<Tensor> {
        let (tokens, width) = angles.dims2()?;
        // SAFETY: a warp for each head of each token writes that head.
        unsafe {
            let output = self.output(x.shape(), F32)?;
            let (scale, epsilon) =
                (Optional(norm.map(|norm| &norm.scale), F32), Float(norm.map_or(0.0, |norm| norm.epsilon)));
            let arguments = [Pointer(&output, F32), Pointer(x, F32), Pointer(angles, F32), scale, Int(width), epsilon];
            self.launch("rope", [tokens, x.dim(1)? / width, 1], 32, &arguments)?;
            Ok(output)
        }
    }
}
