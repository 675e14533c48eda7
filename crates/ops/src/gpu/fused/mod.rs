//! The LLM's step on vivad's own kernels: one upload, a forward pass over fixed buffers, sampling, and four bytes back
//! for each token sampled. It allocates nothing, and waits once, at its end. A step of up to 64 tokens is one CUDA
//! graph.

mod attention_plan;
mod inputs;
mod launches;
mod matrix;
mod shape;

pub use launches::FusedOps;
pub(crate) use matrix::{BLOCK_ROWS, PackedMatrix};
pub use shape::{MAX_LOGIT_ROWS, StepShape, padded_tokens};

use super::{Gpu, graph::Graph, pinned::PinnedBuffer};
use crate::{Device, LlmBatch, SamplerRow};
use candle_core::{
    Context,
    DType::{F16, F32},
    Result, Tensor, bail,
};
use inputs::{Sections, Writer};
use shape::{Bucket, TOKEN_BUCKETS};
use std::{collections::HashMap, sync::Arc};

/// What the sampler gives for logits that are not finite.
const NO_TOKEN: u32 = u32::MAX;

pub struct FusedStep {
    shape: StepShape,
    cache_rows: usize,
    buffers: Buffers,
    graphs: HashMap<Bucket, Graph>,
    gpu: Arc<Gpu>,
}

struct Buffers {
    inputs: PinnedBuffer,
    sampled: PinnedBuffer,
    /// The next matmul's input, as `kernels/fused/activations.cuh` describes it.
    activations: Tensor,
    activation_scales: Tensor,
    activation_squares: Tensor,
    /// The last matmul's output. At the end of a step, the logits.
    sums: Tensor,
    queries: Tensor,
    attention_states: Tensor,
    lora_shrunk: Tensor,
    candidate_indices: Tensor,
}

impl FusedStep {
    /// Every layer's KV cache must have `cache_rows` rows.
    pub fn new(shape: StepShape, cache_rows: usize, device: &Device) -> Result<Self> {
        let gpu = device.gpu.clone().context("the fused kernels need a GPU")?;
        if let Some(obstacle) = shape.obstacle() {
            bail!("{obstacle}");
        }
        let sizes = shape.buffer_sizes();
        let buffers = Buffers {
            inputs: PinnedBuffer::new(inputs::capacity(&shape), &gpu)?,
            sampled: PinnedBuffer::new(MAX_LOGIT_ROWS, &gpu)?,
            activations: gpu.zeros(sizes.activations, F16)?,
            activation_scales: gpu.zeros(sizes.activation_scales, F32)?,
            activation_squares: gpu.zeros(sizes.activation_scales, F32)?,
            sums: gpu.zeros(sizes.sums, F32)?,
            queries: gpu.zeros(sizes.queries, F16)?,
            attention_states: gpu.zeros(sizes.attention_states, F32)?,
            lora_shrunk: gpu.zeros(sizes.lora_shrunk, F32)?,
            // The sampler reads this buffer as u16 indices. F16 only gives it the right element size.
            candidate_indices: gpu.zeros(sizes.candidate_indices, F16)?,
        };
        Ok(Self { shape, cache_rows, buffers, graphs: HashMap::new(), gpu })
    }

    /// Records `forward` as a graph for each small bucket. Later steps that fit one of those buckets replay its graph.
    pub fn capture(&mut self, mut forward: impl FnMut(&mut FusedOps) -> Result<()>) -> Result<()> {
        let lora_choices: &[bool] = if self.shape.max_lora_rank > 0 { &[false, true] } else { &[false] };
        for tokens in TOKEN_BUCKETS {
            for &has_lora in lora_choices {
                for bucket in [1, tokens].map(|logit_rows| Bucket::new(tokens, logit_rows, has_lora)) {
                    if !self.graphs.contains_key(&bucket) {
                        let graph = self.gpu.capture(|| forward(&mut FusedOps::new(self, bucket)))?;
                        self.graphs.insert(bucket, graph);
                    }
                }
            }
        }
        Ok(())
    }

    /// A token for each of the batch's outputs, or `None` where the logits were not finite.
    pub fn sample(
        &mut self,
        batch: &LlmBatch,
        samplers: &[SamplerRow],
        forward: impl FnOnce(&mut FusedOps) -> Result<()>,
    ) -> Result<Vec<Option<u32>>> {
        let tokens = batch.sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        if tokens > self.shape.max_tokens || samplers.len() > MAX_LOGIT_ROWS {
            bail!("a step of {tokens} tokens and {} rows of logits is too large", samplers.len());
        }
        let has_lora = batch.sequences.iter().any(|sequence| sequence.adapter.is_some());
        let bucket = Bucket::new(tokens, samplers.len(), has_lora);
        let writer = Writer::new(self.buffers.inputs.host(), &self.shape, Sections::new(&self.shape, bucket));
        let words = writer.write(batch, samplers, self.cache_rows, &self.gpu)?;
        // SAFETY: the download below waits for the stream, however the launches went. The writer has checked every
        // index that the kernels read, and the batch keeps its adapters alive until then.
        let launched = unsafe {
            self.buffers.inputs.upload(words)?;
            match self.graphs.get(&bucket) {
                Some(graph) => self.gpu.replay(graph),
                None => forward(&mut FusedOps::new(self, bucket)),
            }
        };
        let sampled = self.buffers.sampled.download(samplers.len())?;
        launched?;
        Ok(sampled.iter().map(|&token| (token != NO_TOKEN).then_some(token)).collect())
    }

    /// Runs a step and returns its logits, for checks. Serving never copies logits to the host.
    pub fn logits(
        &mut self,
        batch: &LlmBatch,
        forward: impl FnOnce(&mut FusedOps) -> Result<()>,
    ) -> Result<Vec<Vec<f32>>> {
        let rows = batch.logit_rows.len();
        // Greedy sampling leaves the logits as they are.
        self.sample(batch, &vec![SamplerRow::greedy(&[]); rows], forward)?;
        let stride = self.shape.vocabulary.next_multiple_of(BLOCK_ROWS);
        // candle would copy the whole buffer to the host for a view of it, so each row becomes a tensor first.
        (0..rows)
            .map(|row| self.buffers.sums.narrow(0, row * stride, self.shape.vocabulary)?.affine(1.0, 0.0)?.to_vec1())
            .collect()
    }
}
