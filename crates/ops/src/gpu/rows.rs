//! Launches the kernels of `kernels/rows.cuh` and `greedy.cuh`. Inputs are contiguous, and callers have checked their
//! shapes.

use super::{
    Argument::{Float, Int, Optional, Pointer},
    Gpu,
};
use crate::{Norm, Pooling, Spans};
use candle_core::{
    Context,
    DType::{F16, F32, U32},
    Result, Tensor, bail,
};

/// This must match `ROW_THREADS` in `kernels/rows.cuh`.
pub(super) const ROW_THREADS: u32 = 128;

impl Gpu {
    pub fn norm(&self, norm: &Norm, x: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let dtype = x.dtype();
        // SAFETY: a block for each row writes that row.
        unsafe {
            let output = self.output(x.shape(), dtype)?;
            let scale = Pointer(&norm.scale, F32);
            let shift = Optional(norm.shift.as_ref(), F32);
            let arguments = [Pointer(&output, dtype), Pointer(x, dtype), scale, shift, Int(width), Float(norm.epsilon)];
            self.launch(&format!("norm_{}", dtype.as_str()), [rows, 1, 1], ROW_THREADS, &arguments)?;
            Ok(output)
        }
    }

    pub fn gather_rows(&self, matrix: &Tensor, rows: Vec<u32>) -> Result<Tensor> {
        let (height, width) = matrix.dims2()?;
        if rows.iter().any(|&row| row as usize >= height) {
            bail!("a row past the end of a matrix of {height} was asked for");
        }
        let rows = Tensor::new(rows, &self.device)?;
        // SAFETY: a block for each row writes that row, from one that the matrix has.
        unsafe {
            let output = self.output((rows.elem_count(), width), F16)?;
            let arguments = [Pointer(&output, F16), Pointer(matrix, F16), Pointer(&rows, U32), Int(width)];
            self.launch("gather_rows", [rows.elem_count(), 1, 1], ROW_THREADS, &arguments)?;
            Ok(output)
        }
    }

    /// `x` must have a row for each of the spans' tokens.
    pub fn pool_rows(&self, x: &Tensor, spans: &Spans, pooling: Pooling) -> Result<Tensor> {
        let width = x.dim(1)?;
        let batch = spans.uploaded.as_ref().context("the batch is not on the GPU")?;
        // SAFETY: a thread for each column of each sequence writes that element.
        unsafe {
            let output = self.output((spans.spans.len(), width), F32)?;
            let arguments =
                [Pointer(&output, F32), Pointer(x, F16), Pointer(batch, U32), Int(width), Int(pooling as usize)];
            let grid = [spans.spans.len(), width.div_ceil(ROW_THREADS as usize), 1];
            self.launch("pool_rows", grid, ROW_THREADS, &arguments)?;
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

    /// The Hadamard transform of each head. `x` may have a row stride larger than its width.
    pub fn hadamard(&self, x: &Tensor, head_dim: usize) -> Result<Tensor> {
        let (tokens, width) = x.dims2()?;
        // SAFETY: a warp for each head of each token writes that head.
        unsafe {
            let output = self.output(x.shape(), F32)?;
            let arguments = [Pointer(&output, F32), Pointer(x, F32), Int(x.stride()[0])];
            self.launch(&format!("hadamard_{head_dim}"), [tokens, width / head_dim, 1], 32, &arguments)?;
            Ok(output)
        }
    }

    pub fn rope(&self, x: &Tensor, angles: &Tensor, norm: Option<&Norm>) -> Result<Tensor> {
        let (tokens, width) = angles.dims2()?;
        // SAFETY: a warp for each head of each token writes that head.
        unsafe {
            let output = self.output(x.shape(), F32)?;
            let scale = Optional(norm.map(|norm| &norm.scale), F32);
            let epsilon = Float(norm.map_or(0.0, |norm| norm.epsilon));
            let arguments = [Pointer(&output, F32), Pointer(x, F32), Pointer(angles, F32), scale, Int(width), epsilon];
            self.launch("rope", [tokens, x.dim(1)? / width, 1], 32, &arguments)?;
            Ok(output)
        }
    }
}
