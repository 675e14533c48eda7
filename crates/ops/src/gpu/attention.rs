//! Launches the kernels of `kernels/attention.cuh`. `KvLayout::check` has passed for every call.

use super::{
    Argument::{Int, Optional, Pointer},
    Gpu,
};
use crate::{Spans, attention::KvLayout, spans::Span};
use candle_core::{
    Context,
    DType::{F16, F32, U8, U32},
    Result, Tensor,
};

/// Query rows in a block, and its threads. `kernels/attention.cuh` must use the same values.
const BLOCK_ROWS: usize = 64;
const THREADS: u32 = 128;
/// Split-KV aims at four blocks for each multiprocessor of a T4, with at most one split for each `SPLIT_KEYS` keys.
const ENOUGH_BLOCKS: usize = 160;
const SPLIT_KEYS: usize = 256;

impl Gpu {
    pub fn attention(
        &self,
        queries: &Tensor,
        kv: &Tensor,
        scales: Option<&Tensor>,
        layout: KvLayout,
        spans: &Spans,
    ) -> Result<Tensor> {
        let dtype = queries.dtype();
        let group = queries.dim(1)? / layout.head_dim / layout.heads;
        let passes = spans.cascade.as_ref().map_or(vec![spans], |passes| vec![&passes.prefixes, &passes.suffixes]);
        let row_blocks = |span: &Span| (span.queries * group).div_ceil(BLOCK_ROWS);
        let splits = |pass: &Spans| {
            let busy: usize = pass.spans.iter().filter(|span| span.keys > 0).map(row_blocks).sum();
            let keys = pass.spans.iter().map(|span| span.keys).max().unwrap_or(1);
            ENOUGH_BLOCKS.div_ceil(busy * layout.heads).min(keys.div_ceil(SPLIT_KEYS))
        };
        let mut first_split = 0;
        let total_splits = passes.iter().copied().map(splits).sum::<usize>();
        let width = layout.head_dim;
        let heads = spans.tokens() * layout.heads * group;
        let kind = if scales.is_some() { "int8" } else { "f16" };
        let kernel = format!("attention_{width}_{}_{kind}", dtype.as_str());
        // SAFETY: each pass covers its parts of every head of every token, and reads only the rows that `spans` names.
        unsafe {
            let output = self.output(queries.shape(), dtype)?;
            let split_states =
                (total_splits > 1).then(|| self.output((heads, total_splits, width + 2), F32)).transpose()?;
            for pass in passes {
                let splits = splits(pass);
                let longest = pass.spans.iter().map(row_blocks).max().unwrap_or(0);
                let arguments = [
                    Pointer(&output, dtype),
                    Pointer(queries, dtype),
                    Pointer(kv, if scales.is_some() { U8 } else { F16 }),
                    Optional(scales, F16),
                    Pointer(pass.uploaded.as_ref().context("the batch is not on the GPU")?, U32),
                    Int(pass.tokens()),
                    Int(queries.stride()[0]),
                    Int(group),
                    Int(layout.first_key),
                    Int(layout.first_value),
                    Int(layout.head_stride),
                    Int(layout.row_stride),
                    Int(pass.causal.into()),
                    Optional(split_states.as_ref(), F32),
                    Int(splits),
                    Int(first_split),
                    Int(total_splits),
                ];
                let grid = [longest * splits, layout.heads, pass.spans.len()];
                self.launch(&kernel, grid, THREADS, &arguments)?;
                first_split += splits;
            }
            if let Some(split_states) = &split_states {
                let arguments = [Pointer(&output, dtype), Pointer(split_states, F32), Int(total_splits), Int(width)];
                self.launch(&format!("merge_splits_{}", dtype.as_str()), [heads, 1, 1], width as u32, &arguments)?;
            }
            Ok(output)
        }
    }

    pub fn append(
        &self,
        cache: &Tensor,
        scales: Option<&Tensor>,
        layout: KvLayout,
        keys: &Tensor,
        values: &Tensor,
        spans: &Spans,
    ) -> Result<()> {
        let arguments = [
            Pointer(cache, if scales.is_some() { U8 } else { F16 }),
            Optional(scales, F16),
            Pointer(keys, keys.dtype()),
            Pointer(values, keys.dtype()),
            Pointer(spans.uploaded.as_ref().context("the batch is not on the GPU")?, U32),
            Int(spans.spans.len()),
            Int(keys.stride()[0]),
            Int(layout.head_dim),
            Int(layout.first_value),
            Int(layout.head_stride),
        ];
        // SAFETY: a warp for each head of each token writes that head's row, which lies inside the cache.
        unsafe {
            self.launch(&format!("append_{}", keys.dtype().as_str()), [spans.tokens(), layout.heads, 1], 32, &arguments)
        }
    }
}
