//! Launches the kernels of `kernels/dense/`: matmuls in f16 or W8A8, with the norm before them and their epilogue fused
//! in.

use super::{
    Argument::{Float, Int, Optional, Pointer},
    Gpu,
    rows::ROW_THREADS,
};
use crate::{Norm, Weight, linear::Epilogue};
use candle_core::{
    Context,
    DType::{F16, F32, U8},
    Result, Tensor,
};
use std::sync::Arc;

/// Kernels load this many bytes at a time.
const CHUNK_BYTES: usize = 16;
/// Up to this many rows, a matmul is bound by reading the weights, and runs on the skinny kernel.
const MAX_SKINNY_ROWS: usize = 64;
/// Up to this many row tiles are scheduled together, so that they share the weights in the L2 cache.
const GROUP_TILES: usize = 8;

pub struct DenseMatmul {
    weights: Operand,
    bias: Tensor,
    /// The layer norm before the matmul. In f16 it is folded into the weights and the bias, and only its epsilon is
    /// read from here. In W8A8 it runs as the input is quantised.
    norm: Option<Norm>,
    gpu: Arc<Gpu>,
}

/// A matrix of f16, or of int8 with a scale for each row.
struct Operand {
    values: Tensor,
    scales: Option<Tensor>,
}

struct Tiling {
    kernel: &'static str,
    grid: [usize; 3],
    threads: u32,
}

impl DenseMatmul {
    pub fn takes(weight: &Weight) -> bool {
        weight.dtype().block_size() == 1 && (2 * weight.columns()).is_multiple_of(CHUNK_BYTES)
    }

    pub fn new(weight: &Weight, bias: Option<Vec<f32>>, is_w8a8: bool, gpu: &Arc<Gpu>) -> Result<Self> {
        let values = weight.to_tensor(F16, &gpu.device)?;
        let weights = if is_w8a8 { quantize(&values, None, gpu)? } else { Operand { values, scales: None } };
        let bias = Tensor::new(bias.unwrap_or_else(|| vec![0.0; weight.rows()]), &gpu.device)?;
        Ok(Self { weights, bias, norm: None, gpu: gpu.clone() })
    }

    /// Fuses a layer norm of the input into the matmul. The norm must be as wide as the input, and only one may be
    /// fused.
    pub fn fuse_norm(&mut self, norm: Norm) -> Result<()> {
        let shift = norm.shift.as_ref().context("only a layer norm can be fused into a matmul")?;
        if self.weights.scales.is_none() {
            let (outputs, inputs) = self.weights.values.dims2()?;
            let arguments = [
                Pointer(&self.weights.values, F16),
                Pointer(&self.bias, F32),
                Pointer(&norm.scale, F32),
                Pointer(shift, F32),
                Int(inputs),
            ];
            // SAFETY: a block for each output rewrites its weights and its bias, which nothing else shares.
            unsafe { self.gpu.launch("fold_norm", [outputs, 1, 1], ROW_THREADS, &arguments) }?;
        }
        self.norm = Some(norm);
        Ok(())
    }

    pub fn apply(&self, x: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
        let is_w8a8 = self.weights.scales.is_some();
        let x = if is_w8a8 {
            quantize(x, self.norm.as_ref(), &self.gpu)?
        } else {
            Operand { values: x.clone(), scales: None }
        };
        let folded_norm = self.norm.as_ref().filter(|_| !is_w8a8);
        let dtype = self.weights.values.dtype();
        let (rows, inputs) = x.values.dims2()?;
        let columns = self.bias.elem_count();
        let Tiling { kernel, grid, threads } = Tiling::of(rows, columns, self.gpu.card.multiprocessors);
        // SAFETY: the grid covers the output, and the kernels keep within both operands. The caller checked the shapes.
        unsafe {
            let output = self.gpu.output((rows, columns), F16)?;
            let arguments = [
                Pointer(&output, F16),
                Pointer(&x.values, dtype),
                Pointer(&self.weights.values, dtype),
                Optional(x.scales.as_ref(), F32),
                Optional(self.weights.scales.as_ref(), F32),
                Pointer(&self.bias, F32),
                Optional(if let Epilogue::Add(residual) = epilogue { Some(residual) } else { None }, F16),
                Int(rows),
                Int(columns),
                Int(inputs * dtype.size_in_bytes() / CHUNK_BYTES),
                Int(matches!(epilogue, Epilogue::Gelu).into()),
                Int(folded_norm.is_some().into()),
                Float(folded_norm.map_or(0.0, |norm| norm.epsilon)),
            ];
            self.gpu.launch(
                &format!("{kernel}_{}", if is_w8a8 { "int8" } else { "f16" }),
                grid,
                threads,
                &arguments,
            )?;
            Ok(output)
        }
    }
}

impl Tiling {
    fn of(rows: usize, columns: usize, multiprocessors: usize) -> Self {
        if rows <= MAX_SKINNY_ROWS || !(2 * columns).is_multiple_of(CHUNK_BYTES) {
            let (kernel, height) = if rows <= 8 { ("skinny_matmul_8", 8) } else { ("skinny_matmul_32", 32) };
            return Self { kernel, grid: [rows.div_ceil(height), columns.div_ceil(16), 1], threads: 256 };
        }
        // Tiles of 128 load half as much as tiles of 64, and are faster once there are two for each multiprocessor.
        let fills_the_card = rows.div_ceil(128) * columns.div_ceil(128) >= 2 * multiprocessors;
        let (kernel, tile) = if fills_the_card { ("tiled_matmul_128", 128) } else { ("tiled_matmul_64", 64) };
        let groups = rows.div_ceil(tile * GROUP_TILES);
        Self { kernel, grid: [rows.div_ceil(tile * groups), columns.div_ceil(tile), groups], threads: 128 }
    }
}

/// Quantises each row to int8, after `norm` if there is one. The width must pass `w8a8::takes`.
fn quantize(x: &Tensor, norm: Option<&Norm>, gpu: &Gpu) -> Result<Operand> {
    let (rows, width) = x.dims2()?;
    // SAFETY: a block for each row writes that row and its scale.
    unsafe {
        let values = gpu.output((rows, width), U8)?;
        let scales = gpu.output(rows, F32)?;
        let arguments = [
            Pointer(&values, U8),
            Pointer(&scales, F32),
            Pointer(x, F16),
            Optional(norm.map(|norm| &norm.scale), F32),
            Optional(norm.and_then(|norm| norm.shift.as_ref()), F32),
            Int(width),
            Float(norm.map_or(0.0, |norm| norm.epsilon)),
        ];
        gpu.launch("quantize_rows", [rows, 1, 1], ROW_THREADS, &arguments)?;
        Ok(Operand { values, scales: Some(scales) })
    }
}
