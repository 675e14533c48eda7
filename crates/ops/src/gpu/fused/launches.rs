//! The LLM's operations as launches of `kernels/fused/`: ten for a layer, and eight more where a step has adapters.

use super::{
    BLOCK_ROWS, FusedStep, PackedMatrix,
    inputs::{LOGIT_ROW_COUNT, Sections, TOKEN_COUNT},
    matrix::TILE_COLUMNS,
    shape::{Bucket, LORA_SPLITS, block_tokens},
};
use crate::{
    KvCache, LlmOps, Norm, Projection, QkNorm,
    gpu::Argument::{self, Float, Int, Optional, Pointer, Words},
    kv_cache::Store,
    llm::Matrices,
};
use candle_core::{
    DType::{F16, F32, U8, U32},
    Result, Tensor, bail,
};

/// A block has four warps, except in the kernels that take a whole row, which use `ROW_THREADS`.
const WARPS: usize = 4;
const THREADS: u32 = 32 * WARPS as u32;
const ROW_THREADS: u32 = 512;
const MAX_SPLITS: usize = 8;

pub struct FusedOps<'a> {
    step: &'a FusedStep,
    bucket: Bucket,
    sections: Sections,
    /// The number of split-K partial sums that the next norm must add to the residual stream.
    pending_splits: usize,
}

/// A handle to the step's activations buffer, which currently holds rows of this width.
pub struct Activations {
    width: usize,
}

/// A handle to the step's sums buffer, which currently holds a projection's split-K partial sums.
pub struct PartialSums {
    shards: Tensor,
    output_sizes: Vec<usize>,
    width: usize,
    splits: usize,
}

/// Which of a step's two counts of rows a launch covers.
#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Tokens,
    Logits,
}

fn packed(projection: &Projection) -> Result<&PackedMatrix> {
    match &projection.matrices {
        Matrices::Packed(matrix) => Ok(matrix),
        Matrices::Plain(_) => bail!("the weights are not packed for the fused kernels"),
    }
}

impl<'a> FusedOps<'a> {
    pub(super) fn new(step: &'a FusedStep, bucket: Bucket) -> Self {
        Self { step, bucket, sections: Sections::new(&step.shape, bucket), pending_splits: 0 }
    }

    fn input(&self, offset: usize) -> Argument<'a> {
        Words(&self.step.buffers.inputs.on_device, offset)
    }

    fn counts(&self) -> Argument<'a> {
        self.input(0)
    }

    fn count(&self, rows: Rows) -> Argument<'a> {
        self.input(if rows == Rows::Tokens { TOKEN_COUNT } else { LOGIT_ROW_COUNT })
    }

    fn capacity(&self, rows: Rows) -> usize {
        if rows == Rows::Tokens { self.bucket.tokens } else { self.bucket.logit_rows }
    }

    fn activations(&self) -> Argument<'a> {
        Pointer(&self.step.buffers.activations, F16)
    }

    fn activation_scales(&self) -> Argument<'a> {
        Pointer(&self.step.buffers.activation_scales, F32)
    }

    fn sums(&self) -> Argument<'a> {
        Pointer(&self.step.buffers.sums, F32)
    }

    fn add_rms_norm(&mut self, norm: &Norm, rows: Rows) -> Result<Activations> {
        let width = self.step.shape.hidden_size;
        if norm.scale.elem_count() != width || norm.shift.is_some() {
            bail!("the fused step takes an RMS norm of {width} values");
        }
        let arguments = [
            self.activations(),
            self.activation_scales(),
            self.input(self.sections.residual),
            self.sums(),
            self.count(rows),
            if rows == Rows::Logits { self.input(self.sections.logit_rows) } else { Optional(None, U32) },
            Pointer(&norm.scale, F32),
            Int(width),
            Int(std::mem::take(&mut self.pending_splits)),
            Float(norm.epsilon),
        ];
        // SAFETY: a block takes each row, no two rows are the same token, and the buffers hold the bucket.
        unsafe { self.step.gpu.launch("add_rms_norm", [self.capacity(rows), 1, 1], ROW_THREADS, &arguments) }?;
        Ok(Activations { width })
    }

    /// Chooses the split-K factor with which the matmul finishes soonest, counting whole waves of blocks.
    fn splits(&self, matrix: &PackedMatrix) -> usize {
        let tokens = self.bucket.tokens;
        // The blocks that are resident on a multiprocessor, which follow from the launch bounds in
        // `quantized_matmul.cuh`.
        let resident = match block_tokens(tokens) {
            ..=8 => 4,
            9..=32 => 3,
            _ => 2,
        };
        let blocks = tokens / block_tokens(tokens) * (matrix.rows / BLOCK_ROWS);
        let tiles = matrix.columns / TILE_COLUMNS;
        let room = self.step.buffers.sums.elem_count() / (tokens * matrix.rows);
        // A block's start and its partial sums cost about as much as one more tile.
        let time = |&splits: &usize| {
            (blocks * splits).div_ceil(resident * self.step.gpu.card.multiprocessors) * (tiles.div_ceil(splits) + 1)
        };
        (1..=MAX_SPLITS.min(tiles).min(room)).min_by_key(time).unwrap_or(1)
    }

    fn matmul(&self, x: &Activations, matrix: &PackedMatrix, rows: Rows, splits: usize) -> Result<()> {
        let tokens = self.capacity(rows);
        if x.width != matrix.columns || tokens * splits * matrix.rows > self.step.buffers.sums.elem_count() {
            bail!("a matrix of {} × {} does not fit the fused step", matrix.rows, matrix.columns);
        }
        let arguments = [
            self.sums(),
            self.activations(),
            self.activation_scales(),
            self.count(rows),
            Pointer(&matrix.tiles, U8),
            Optional(matrix.bias.as_ref(), F32),
            Int(matrix.q4_blocks),
            Int(matrix.columns),
        ];
        let block = block_tokens(tokens);
        let grid = [tokens / block, matrix.rows / BLOCK_ROWS, splits];
        // SAFETY: the activations hold whole blocks of tokens, and the sums have room, as just checked.
        unsafe { self.step.gpu.launch(&format!("quantized_matmul_{block}"), grid, THREADS, &arguments) }
    }

    fn lora(&self, matrix: &PackedMatrix, first_projection: usize, splits: usize) -> Result<()> {
        let shape = &self.step.shape;
        let projections = matrix.output_sizes.len();
        let own = matrix.output_sizes.iter().map(|&rows| [rows, matrix.columns]);
        if !own.eq(shape.lora_shapes.iter().copied().skip(first_projection).take(projections)) {
            bail!("adapters have no projection {first_projection} of this shape");
        }
        let shrunk = Pointer(&self.step.buffers.lora_shrunk, F32);
        let tiles = self.input(self.sections.lora_tiles);
        // This many blocks cover a batch with three adapters side by side. The kernels loop over any further tiles.
        let blocks = self.bucket.tokens / 8 + 2;
        let shrink = [
            shrunk,
            self.activations(),
            self.counts(),
            tiles,
            Int(first_projection),
            Int(matrix.columns),
            Int(shape.max_lora_rank),
        ];
        let expand = [
            self.sums(),
            shrunk,
            self.activation_scales(),
            self.counts(),
            tiles,
            Pointer(&matrix.shards, U32),
            Int(first_projection),
            Int(matrix.columns),
            Int(splits * matrix.rows),
            Int(shape.max_lora_rank),
        ];
        let widest = matrix.output_sizes.iter().max().unwrap_or(&1);
        // SAFETY: each step's adapters are checked against `lora_shapes`, which this matrix has too.
        unsafe {
            self.step.gpu.launch("lora_shrink", [blocks, projections, LORA_SPLITS / WARPS], THREADS, &shrink)?;
            self.step.gpu.launch(
                "lora_expand",
                [blocks, projections, widest.div_ceil(2 * THREADS as usize)],
                THREADS,
                &expand,
            )
        }
    }
}

impl LlmOps for FusedOps<'_> {
    type Activations = Activations;
    type Projected = PartialSums;

    fn rms_norm(&mut self, norm: &Norm) -> Result<Activations> {
        self.add_rms_norm(norm, Rows::Tokens)
    }

    fn project(&mut self, x: Activations, projection: &Projection) -> Result<PartialSums> {
        let matrix = packed(projection)?;
        let splits = self.splits(matrix);
        self.matmul(&x, matrix, Rows::Tokens, splits)?;
        if let Some(first) = projection.first_lora.filter(|_| self.bucket.has_lora) {
            self.lora(matrix, first, splits)?;
        }
        Ok(PartialSums {
            shards: matrix.shards.clone(),
            output_sizes: matrix.output_sizes.clone(),
            width: matrix.rows,
            splits,
        })
    }

    fn project_onto_residual(&mut self, x: Activations, projection: &Projection) -> Result<()> {
        let sums = self.project(x, projection)?;
        if sums.output_sizes != [self.step.shape.hidden_size] || sums.width != self.step.shape.hidden_size {
            bail!("outputs of {:?} do not fit the residual stream", sums.output_sizes);
        }
        self.pending_splits = sums.splits;
        Ok(())
    }

    fn attention(&mut self, qkv: PartialSums, norm: Option<&QkNorm>, cache: &mut KvCache) -> Result<Activations> {
        let FusedStep { shape, buffers, gpu, cache_rows, .. } = self.step;
        let width = shape.head_dim;
        let Store::Gpu { values, scales } = &cache.store else { bail!("the cache is not on the GPU") };
        if qkv.output_sizes != [shape.heads, shape.kv_heads, shape.kv_heads].map(|heads| heads * width)
            || (cache.layout.heads, cache.layout.head_dim, cache.rows) != (shape.kv_heads, width, *cache_rows)
            || norm.is_some_and(|norm| [&norm.query, &norm.key].iter().any(|norm| norm.scale.elem_count() != width))
        {
            bail!("a layer's attention does not fit the fused step");
        }
        let queries = Pointer(&buffers.queries, F16);
        let states = Pointer(&buffers.attention_states, F32);
        let cached = Pointer(values, values.dtype());
        let cached_scales = Optional(scales.as_ref(), F16);
        let tokens = self.input(self.sections.tokens);
        let rope = [
            queries,
            cached,
            cached_scales,
            self.sums(),
            self.counts(),
            tokens,
            Pointer(&qkv.shards, U32),
            self.input(self.sections.angles),
            Optional(norm.map(|norm| &norm.query.scale), F32),
            Optional(norm.map(|norm| &norm.key.scale), F32),
            Int(qkv.width),
            Int(qkv.splits),
            Int(shape.heads),
            Int(shape.kv_heads),
            Int(*cache_rows),
            Float(norm.map_or(0.0, |norm| norm.query.epsilon)),
        ];
        let tiles = self.input(self.sections.attention_tiles);
        let attend = [
            states,
            queries,
            cached,
            cached_scales,
            self.counts(),
            tokens,
            tiles,
            Int(shape.group()),
            Int(*cache_rows),
        ];
        let is_int8 = scales.is_some();
        let merge = [
            self.activations(),
            self.activation_scales(),
            states,
            self.counts(),
            tokens,
            Int(shape.heads),
            Int(is_int8.into()),
        ];
        let rope_grid = [self.bucket.tokens, (shape.heads + 2 * shape.kv_heads).div_ceil(WARPS), 1];
        // The grid is sized for the usual number of attention tiles. The kernel loops over any further ones.
        let usual_tiles = shape.split_tiles() + self.bucket.tokens.div_ceil(shape.tile_tokens());
        let attention = format!("paged_attention_{width}_{}", if is_int8 { "int8" } else { "f16" });
        let merge_grid = [self.bucket.tokens, shape.heads.div_ceil(WARPS), 1];
        // SAFETY: the shapes were just checked, and each step's cache rows, tiles and states are checked as it is
        // written.
        unsafe {
            gpu.launch(&format!("rope_and_cache_{width}"), rope_grid, THREADS, &rope)?;
            gpu.launch(&attention, [usual_tiles.div_ceil(WARPS), shape.kv_heads, 1], THREADS, &attend)?;
            gpu.launch(&format!("merge_attention_states_{width}"), merge_grid, THREADS, &merge)?;
        }
        Ok(Activations { width: shape.heads * width })
    }

    fn silu_and_mul(&mut self, gate_up: PartialSums) -> Result<Activations> {
        let width = self.step.shape.intermediate_size;
        if gate_up.output_sizes != [width; 2] || !width.is_multiple_of(TILE_COLUMNS) {
            bail!("outputs of {:?} do not fit the fused step's SwiGLU", gate_up.output_sizes);
        }
        let arguments = [
            self.activations(),
            self.activation_scales(),
            self.sums(),
            self.counts(),
            Pointer(&gate_up.shards, U32),
            Int(gate_up.width),
            Int(gate_up.splits),
        ];
        // SAFETY: a block takes each token, and the buffers hold the bucket at this width.
        unsafe { self.step.gpu.launch("silu_and_mul", [self.bucket.tokens, 1, 1], ROW_THREADS, &arguments) }?;
        Ok(Activations { width })
    }

    fn lm_head(&mut self, norm: &Norm, head: &Projection) -> Result<()> {
        let FusedStep { shape, buffers, gpu, .. } = self.step;
        let head = packed(head)?;
        if head.output_sizes != [shape.vocabulary] {
            bail!("outputs of {:?} are not the vocabulary", head.output_sizes);
        }
        let x = self.add_rms_norm(norm, Rows::Logits)?;
        self.matmul(&x, head, Rows::Logits, 1)?;
        let arguments = [
            Pointer(&buffers.sampled.on_device, U32),
            self.sums(),
            Pointer(&buffers.candidate_indices, F16),
            self.counts(),
            self.input(self.sections.sampler_rows),
            Int(shape.vocabulary),
            Int(head.rows),
        ];
        // SAFETY: a block takes each row of logits, and every mask has a bit for each token.
        unsafe { gpu.launch("sample", [self.bucket.logit_rows, 1, 1], ROW_THREADS, &arguments) }
    }
}
