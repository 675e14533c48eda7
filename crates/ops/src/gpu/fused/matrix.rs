//! Q4_K and Q6_K matrices in the layout of `kernels/fused/weight_tiles.cuh`.

use crate::{
    Weight, WeightType,
    gpu::{
        Argument::{Float, Int, Pointer},
        Gpu,
    },
};
use candle_core::{DType::U8, Result, Tensor, bail};
use half::f16;

/// The rows of a block of the matmul, and a tile's rows and columns. The kernels must use the same values.
pub(crate) const BLOCK_ROWS: usize = 128;
const TILE_ROWS: usize = 32;
pub(super) const TILE_COLUMNS: usize = 256;

/// The matrices of one projection, stacked so that one launch serves them all. The Q4_K ones come first, and each is
/// padded to whole blocks of rows.
pub(crate) struct PackedMatrix {
    pub(super) tiles: Tensor,
    pub(super) bias: Option<Tensor>,
    /// For kernels: the first row and the number of rows of each matrix, in the order in which they were given.
    pub(super) shards: Tensor,
    pub(super) output_sizes: Vec<usize>,
    pub(super) q4_blocks: usize,
    /// The power of two that every block's scales were multiplied by.
    pub(super) gain: f32,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl PackedMatrix {
    pub fn takes(dtype: WeightType) -> bool {
        matches!(dtype, WeightType::Q4K | WeightType::Q6K)
    }

    pub fn new(parts: &[ProjectionPart], gpu: &Gpu) -> Result<Self> {
        let columns = parts.first().map_or(0, |part| part.weight.columns());
        let fits = |part: &ProjectionPart| {
            Self::takes(part.weight.dtype())
                && part.weight.columns() == columns
                && part.bias.as_ref().is_none_or(|bias| bias.len() == part.weight.rows())
        };
        if !(1..=3).contains(&parts.len()) || !parts.iter().all(fits) {
            bail!("the fused matmul takes one to three Q4_K or Q6_K matrices of one width");
        }
        let padded_rows = |part: &ProjectionPart| part.weight.rows().next_multiple_of(BLOCK_ROWS);
        let bytes = |part: &ProjectionPart| Weight::stored_bytes(part.weight.dtype(), padded_rows(part) * columns);
        let is_q4 = |part: &ProjectionPart| part.weight.dtype() == WeightType::Q4K;
        let rows = parts.iter().map(padded_rows).sum();
        let mut order: Vec<_> = parts.iter().enumerate().collect();
        order.sort_by_key(|(_, part)| !is_q4(part));

        let gain = gain(parts);
        let tiles = gpu.zeros(parts.iter().map(bytes).sum(), U8)?;
        let mut shards = vec![[0; 2]; parts.len()];
        let mut bias = vec![0.0; rows];
        let mut first_row = 0;
        let mut first_byte = 0;
        for (index, part) in order {
            let blocks = Tensor::from_slice(part.weight.bytes(), part.weight.bytes().len(), &gpu.device)?;
            let own_tiles = tiles.narrow(0, first_byte, bytes(part))?;
            let kernel = if is_q4(part) { "repack_q4k" } else { "repack_q6k" };
            let grid = [padded_rows(part) / TILE_ROWS, columns / TILE_COLUMNS, 1];
            let arguments = [Pointer(&own_tiles, U8), Pointer(&blocks, U8), Int(part.weight.rows()), Float(gain)];
            // SAFETY: a warp writes each of the part's tiles, and reads no row past the last.
            unsafe { gpu.launch(kernel, grid, 32, &arguments) }?;
            if let Some(own) = &part.bias {
                bias[first_row..][..own.len()].copy_from_slice(own);
            }
            shards[index] = [first_row as u32, part.weight.rows() as u32];
            first_row += padded_rows(part);
            first_byte += bytes(part);
        }
        let has_bias = parts.iter().any(|part| part.bias.is_some());
        Ok(Self {
            tiles,
            bias: has_bias.then(|| Tensor::new(bias, &gpu.device)).transpose()?,
            shards: Tensor::new(shards.as_flattened(), &gpu.device)?,
            output_sizes: parts.iter().map(|part| part.weight.rows()).collect(),
            q4_blocks: parts.iter().filter(|part| is_q4(part)).map(padded_rows).sum::<usize>() / BLOCK_ROWS,
            gain,
            rows,
            columns,
        })
    }
}

/// The largest power of two by which every block's scales can be multiplied within the range of f16.
fn gain(parts: &[ProjectionPart]) -> f32 {
    // Where a block has an f16 factor, and the largest integer that the kernel multiplies it by while it is an f16.
    const Q4_FACTORS: &[(usize, f32)] = &[(0, 63.0), (2, 1.0)];
    const Q6_FACTORS: &[(usize, f32)] = &[(208, 128.0)];
    let mut largest = 0f32;
    for ProjectionPart { weight, .. } in parts {
        let factors = if weight.dtype() == WeightType::Q4K { Q4_FACTORS } else { Q6_FACTORS };
        for block in weight.bytes().chunks_exact(weight.dtype().type_size()) {
            for &(offset, times) in factors {
                largest = largest.max(times * f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32().abs());
            }
        }
    }
    (f16::MAX.to_f32() / largest).log2().floor().clamp(0.0, 40.0).exp2()
}

/// One weight matrix of a [`crate::Projection`], as the checkpoint has it.
pub struct ProjectionPart {
    pub weight: Weight,
    pub bias: Option<Vec<f32>>,
}
