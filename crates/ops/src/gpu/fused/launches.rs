//! The LLM's operations as launches of `kernels/fused/`: ten for a layer, with adapters or without. A step that is
//! large enough for `prefill_attention` has eleven.

use super::{
    BLOCK_ROWS, FusedStep, PackedMatrix,
    inputs::{LOGIT_ROW_COUNT, Sections, TOKEN_COUNT},
    matrix::TILE_COLUMNS,
    shape::{Bucket, LORA_SPLITS, PREFILL_WARPS, TILE_TOKENS, block_tokens},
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

/// A block has four warps, except in the kernels that read a matmul's output.
const WARPS: usize = 4;
const THREADS: u32 = 32 * WARPS as u32;
const READER_THREADS: u32 = 32 * TILE_TOKENS as u32;
const MAX_SPLITS: usize = 8;

pub struct FusedOps<'a> {
    step: &'a FusedStep,
    bucket: Bucket,
    sections: Sections,
    /// The output that the next norm must add to the residual stream.
    pending: Option<PartialSums>,
}

/// A handle to the step's activations buffer, which currently holds rows of this width.
pub struct Activations {
    width: usize,
    /// The epsilon of the RMS norm that the matmul must finish, if they come from one.
    epsilon: Option<f32>,
}

/// A handle to the step's sums buffer, which currently holds a projection's split-K partial sums.
pub struct PartialSums {
    shards: Tensor,
    output_sizes: Vec<usize>,
    width: usize,
    splits: usize,
    inputs: usize,
    /// The projection's first entry in an adapter, if the LoRA shrink has run, so that the reader must expand it.
    first_lora: Option<usize>,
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
        Self { step, bucket, sections: Sections::new(&step.shape, bucket), pending: None }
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

    /// The arguments that make a `Shrunk` of `kernels/fused/lora.cuh`.
    fn shrunk(&self, first_lora: Option<usize>) -> [Argument<'a>; 3] {
        let values = first_lora.map(|_| &self.step.buffers.lora_shrunk);
        [Optional(values, F32), Int(first_lora.unwrap_or(0)), Int(self.step.shape.max_lora_rank)]
    }

    /// Launches a kernel that reads a matmul's output, with `PROJECTED_PARAMETERS` after its own `arguments`. A block
    /// takes 8 of the rows, and one of `parts` parts of their columns.
    ///
    /// # Safety
    /// The kernel must read no more columns of a projection than `sums` has, and `arguments` must cover the bucket.
    unsafe fn launch_reader(
        &self,
        kernel: &str,
        rows: Rows,
        parts: usize,
        arguments: &[Argument],
        sums: Option<&PartialSums>,
    ) -> Result<()> {
        let size = |field: fn(&PartialSums) -> usize| Int(sums.map_or(0, field));
        let projected = [
            self.sums(),
            Optional(sums.map(|sums| &sums.shards), U32),
            size(|sums| sums.width),
            size(|sums| sums.splits),
            size(|sums| sums.inputs),
            self.input(self.sections.tokens),
        ];
        let arguments = [arguments, &projected, &self.shrunk(sums.and_then(|sums| sums.first_lora))].concat();
        let grid = [self.capacity(rows) / TILE_TOKENS, parts, 1];
        // SAFETY: the caller's promise, and each step's adapters are checked against the shapes of the projections.
        unsafe { self.step.gpu.launch(kernel, grid, READER_THREADS, &arguments) }
    }

    fn add_rms_norm(&mut self, norm: &Norm, rows: Rows) -> Result<Activations> {
        let width = self.step.shape.hidden_size;
        if norm.scale.elem_count() != width || norm.shift.is_some() || !width.is_multiple_of(TILE_COLUMNS) {
            bail!("the fused step takes an RMS norm of {width} values");
        }
        let arguments = [
            self.activations(),
            self.activation_scales(),
            Pointer(&self.step.buffers.activation_squares, F32),
            self.input(self.sections.residual),
            self.count(rows),
            if rows == Rows::Logits { self.input(self.sections.logit_rows) } else { Optional(None, U32) },
            Pointer(&norm.scale, F32),
        ];
        let pending = self.pending.take();
        // SAFETY: no two rows are the same token, and the pending sums are as wide as the residual stream.
        unsafe { self.launch_reader("add_rms_norm", rows, width / TILE_COLUMNS, &arguments, pending.as_ref()) }?;
        Ok(Activations { width, epsilon: Some(norm.epsilon) })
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

    /// With `first_lora`, the same launch does the LoRA shrink.
    fn matmul(
        &self,
        x: &Activations,
        matrix: &PackedMatrix,
        rows: Rows,
        splits: usize,
        first_lora: Option<usize>,
    ) -> Result<()> {
        let tokens = self.capacity(rows);
        if x.width != matrix.columns || tokens * splits * matrix.rows > self.step.buffers.sums.elem_count() {
            bail!("a matrix of {} × {} does not fit the fused step", matrix.rows, matrix.columns);
        }
        let block = block_tokens(tokens);
        let projections = matrix.output_sizes.len();
        let mut lora_blocks = 0;
        if let Some(first) = first_lora {
            let own = matrix.output_sizes.iter().map(|&rows| [rows, matrix.columns]);
            if !own.eq(self.step.shape.lora_shapes.iter().copied().skip(first).take(projections)) {
                bail!("adapters have no projection {first} of this shape");
            }
            // This many tiles cover a batch with three adapters side by side. The warps loop over any further ones.
            let tiles = tokens / TILE_TOKENS + 2;
            lora_blocks = (tiles * projections * LORA_SPLITS / WARPS).div_ceil(tokens / block * splits);
        }
        let arguments = [
            self.sums(),
            self.activations(),
            self.activation_scales(),
            Optional(x.epsilon.map(|_| &self.step.buffers.activation_squares), F32),
            Int(matrix.columns),
            Float(x.epsilon.unwrap_or(0.0)),
            self.count(rows),
            Pointer(&matrix.tiles, U8),
            Optional(matrix.bias.as_ref(), F32),
            Int(matrix.q4_blocks),
            Float(24f32.exp2() / matrix.gain),
            self.counts(),
            self.input(self.sections.lora_tiles),
            Int(projections),
            Int(lora_blocks),
        ];
        let arguments = [&arguments[..], &self.shrunk(first_lora)].concat();
        let grid = [tokens / block, lora_blocks + matrix.rows / BLOCK_ROWS, splits];
        // SAFETY: the activations hold whole blocks of tokens, and the sums have room, as just checked. Each step's
        // adapters are checked against `lora_shapes`, which this matrix has too.
        unsafe { self.step.gpu.launch(&format!("quantized_matmul_{block}"), grid, THREADS, &arguments) }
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
        let first_lora = if self.bucket.has_lora { projection.first_lora } else { None };
        self.matmul(&x, matrix, Rows::Tokens, splits, first_lora)?;
        Ok(PartialSums {
            shards: matrix.shards.clone(),
            output_sizes: matrix.output_sizes.clone(),
            width: matrix.rows,
            splits,
            inputs: matrix.columns,
            first_lora,
        })
    }

    fn project_onto_residual(&mut self, x: Activations, projection: &Projection) -> Result<()> {
        let sums = self.project(x, projection)?;
        if sums.output_sizes != [self.step.shape.hidden_size] || sums.width != self.step.shape.hidden_size {
            bail!("outputs of {:?} do not fit the residual stream", sums.output_sizes);
        }
        self.pending = Some(sums);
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
            self.counts(),
            self.input(self.sections.angles),
            Optional(norm.map(|norm| &norm.query.scale), F32),
            Optional(norm.map(|norm| &norm.key.scale), F32),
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
        // The grids are sized for the usual number of attention tiles. The kernels loop over any further ones.
        let usual_warps = shape.split_tiles() + self.bucket.tokens.div_ceil(shape.tile_tokens());
        let attention_grid = |warps: usize| [usual_warps.div_ceil(warps), shape.kv_heads, 1];
        let kind = format!("{width}_{}", if is_int8 { "int8" } else { "f16" });
        let merge_grid = [self.bucket.tokens, shape.heads.div_ceil(WARPS), 1];
        // SAFETY: the shapes were just checked, and each step's cache rows, tiles and states are checked as it is
        // written.
        unsafe {
            let heads = shape.heads + 2 * shape.kv_heads;
            self.launch_reader(&format!("rope_and_cache_{width}"), Rows::Tokens, heads, &rope, Some(&qkv))?;
            if shape.is_prefill_tile(self.bucket.tokens) {
                gpu.launch(&format!("prefill_attention_{kind}"), attention_grid(PREFILL_WARPS), THREADS, &attend)?;
            }
            gpu.launch(&format!("paged_attention_{kind}"), attention_grid(WARPS), THREADS, &attend)?;
            gpu.launch(&format!("merge_attention_states_{width}"), merge_grid, THREADS, &merge)?;
        }
        Ok(Activations { width: shape.heads * width, epsilon: None })
    }

    fn silu_and_mul(&mut self, gate_up: PartialSums) -> Result<Activations> {
        let width = self.step.shape.intermediate_size;
        if gate_up.output_sizes != [width; 2] || !width.is_multiple_of(TILE_COLUMNS) {
            bail!("outputs of {:?} do not fit the fused step's SwiGLU", gate_up.output_sizes);
        }
        let arguments = [self.activations(), self.activation_scales(), self.counts()];
        // SAFETY: both projections have this width, and the buffers hold the bucket at it.
        unsafe { self.launch_reader("silu_and_mul", Rows::Tokens, width / TILE_COLUMNS, &arguments, Some(&gate_up)) }?;
        Ok(Activations { width, epsilon: None })
    }

    fn lm_head(&mut self, norm: &Norm, head: &Projection) -> Result<()> {
        let shape = &self.step.shape;
        let head = packed(head)?;
        if head.output_sizes != [shape.vocabulary] {
            bail!("outputs of {:?} are not the vocabulary", head.output_sizes);
        }
        let x = self.add_rms_norm(norm, Rows::Logits)?;
        self.matmul(&x, head, Rows::Logits, 1, None).map(drop)
    }
}
