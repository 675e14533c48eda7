//! The plain path's matmuls: cuBLAS or candle's quantised kernels, followed by one epilogue kernel for bias, GELU and
//! residual.

use super::{
    Argument::{Int, Optional, Pointer},
    Gpu,
    rows::ROW_THREADS,
};
use crate::{Weight, linear::Epilogue};
use candle_core::{
    DType, Module, Result, Tensor,
    quantized::{QMatMul, ggml_file::qtensor_from_ggml},
};
use std::sync::Arc;

pub struct Linear {
    matrix: Matrix,
    bias: Option<Tensor>,
    gpu: Arc<Gpu>,
}

enum Matrix {
    /// f16, as a view of [inputs, outputs].
    Dense(Tensor),
    /// candle's kernels read rows in pairs, so a matrix with an odd count of `outputs` has its last row twice.
    Quantised { matrix: QMatMul, outputs: usize },
}

impl Linear {
    pub fn new(weight: &Weight, bias: Option<Vec<f32>>, gpu: &Arc<Gpu>) -> Result<Self> {
        let matrix = if weight.dtype().block_size() == 1 {
            Matrix::Dense(weight.to_tensor(DType::F16, &gpu.device)?.t()?)
        } else {
            let outputs = weight.rows();
            let padded = (outputs % 2 == 1).then(|| weight.select((0..outputs).chain([outputs - 1])));
            let weight = padded.as_ref().unwrap_or(weight);
            let tensor =
                qtensor_from_ggml(weight.dtype(), weight.bytes(), vec![weight.rows(), weight.columns()], &gpu.device)?;
            Matrix::Quantised { matrix: QMatMul::from_qtensor(tensor)?, outputs }
        };
        let bias = bias.map(|bias| Tensor::new(bias, &gpu.device)).transpose()?;
        Ok(Self { matrix, bias, gpu: gpu.clone() })
    }

    pub fn apply(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        super::graph::refuse_in_capture("a library's matmul")?;
        let (sums, scales) = match (&self.matrix, x.dtype(), epilogue) {
            (Matrix::Dense(matrix), DType::F16, _) => (x.matmul(matrix)?, None),
            (Matrix::Dense(matrix), ..) => {
                let (x, scales) = self.scale_rows(x, DType::F16)?;
                (x.matmul(matrix)?, Some(scales))
            }
            // Quantised kernels keep each block's sum in f16, which a large input would overflow.
            (Matrix::Quantised { matrix, outputs }, _, Epilogue::Add(_)) => {
                let (x, scales) = self.scale_rows(x, DType::F32)?;
                (self.quantised_matmul(&x, matrix, *outputs)?, Some(scales))
            }
            (Matrix::Quantised { matrix, outputs }, ..) => (self.quantised_matmul(x, matrix, *outputs)?, None),
        };
        if matches!(epilogue, Epilogue::Plain) && self.bias.is_none() && scales.is_none() {
            return Ok(sums);
        }
        let (rows, width) = sums.dims2()?;
        let kernel = format!("epilogue_{}_{}", sums.dtype().as_str(), x.dtype().as_str());
        // SAFETY: the kernel writes each element of `output` once, and may do so in place. The caller
        // checked the residual's shape; there is a scale for each row and a bias for each column.
        unsafe {
            let in_place = sums.dtype() == x.dtype();
            let output = if in_place { sums.clone() } else { self.gpu.output((rows, width), x.dtype())? };
            let residual = if let Epilogue::Add(residual) = epilogue {
                Pointer(residual, x.dtype())
            } else {
                Optional(None, x.dtype())
            };
            let arguments = [
                Pointer(&output, x.dtype()),
                Pointer(&sums, sums.dtype()),
                Optional(scales.as_ref(), DType::F32),
                Optional(self.bias.as_ref(), DType::F32),
                residual,
                Int(width),
                Int(matches!(epilogue, Epilogue::Gelu).into()),
            ];
            self.gpu.launch(&kernel, [rows, width.div_ceil(4 * ROW_THREADS as usize), 1], ROW_THREADS, &arguments)?;
            Ok(output)
        }
    }

    /// `round_blocks` in `kernels/rows.cuh` says why the input is rounded first.
    fn quantised_matmul(&self, x: &Tensor, matrix: &QMatMul, outputs: usize) -> Result<Tensor> {
        let count = x.elem_count();
        let wide = x.to_dtype(DType::F32)?;
        // SAFETY: a thread for each element writes that element. Quantised rows are whole blocks of 32, so every warp
        // is whole.
        let rounded = unsafe {
            let output = self.gpu.output(x.shape(), DType::F32)?;
            let arguments = [Pointer(&output, DType::F32), Pointer(&wide, DType::F32), Int(count)];
            self.gpu.launch("round_blocks", [count.div_ceil(ROW_THREADS as usize), 1, 1], ROW_THREADS, &arguments)?;
            output
        };
        matrix.forward(&rounded)?.narrow(1, 0, outputs)?.contiguous()?.to_dtype(x.dtype())
    }

    /// Divides each row of an f32 matrix by a power of two that brings it well inside the range of f16.
    fn scale_rows(&self, x: &Tensor, dtype: DType) -> Result<(Tensor, Tensor)> {
        let (rows, width) = x.dims2()?;
        // SAFETY: a block for each row writes that row and its scale.
        unsafe {
            let output = self.gpu.output((rows, width), dtype)?;
            let scales = self.gpu.output(rows, DType::F32)?;
            let arguments = [Pointer(&output, dtype), Pointer(&scales, DType::F32), Pointer(x, DType::F32), Int(width)];
            self.gpu.launch(&format!("scale_rows_{}", dtype.as_str()), [rows, 1, 1], ROW_THREADS, &arguments)?;
            Ok((output, scales))
        }
    }
}
