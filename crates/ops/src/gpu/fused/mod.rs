//! The LLM's step on vivad's own kernels: one upload, a forward pass over fixed buffers, sampling, and four bytes back
//! for each token sampled. It allocates nothing, and waits once, at its end. The pass of up to 64 tokens is one CUDA
//! graph. The sampler's requests are uploaded while it runs, so their masks can be computed meanwhile.

mod attention_plan;
mod inputs;
mod launches;
mod matrix;
mod shape;

pub use launches::FusedOps;
pub use matrix::ProjectionPart;
pub(crate) use matrix::{BLOCK_ROWS, PackedMatrix};
pub use shape::{MAX_LOGIT_ROWS, StepShape, padded_tokens};

use super::{Gpu, graph::Graph, pinned::PinnedBuffer, sampler};
use crate::{Device, LlmBatch, LogprobOf, Sample, SamplerRow};
use candle_core::{
    Context,
    DType::{F16, F32},
    Result, Tensor, bail,
};
use inputs::{Sections, Writer};
use shape::{Bucket, TOKEN_BUCKETS};
use std::{collections::HashMap, sync::Arc};

pub struct FusedStep {
    shape: StepShape,
    cache_rows: usize,
    buffers: Buffers,
    graphs: HashMap<Bucket, Graph>,
    gpu: Arc<Gpu>,
}

struct Buffers {
    inputs: PinnedBuffer,
    sampler_requests: PinnedBuffer,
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

impl StepShape {
    /// The device memory of a [`FusedStep`], not counting its graphs.
    pub fn device_bytes(&self) -> usize {
        let sizes = self.buffer_sizes();
        2 * (sizes.activations + sizes.queries + sizes.candidate_indices)
            + 8 * sizes.activation_scales
            + 4 * (sizes.sums
                + sizes.attention_states
                + sizes.lora_shrunk
                + inputs::capacity(self)
                + self.sampler_words())
    }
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
            sampler_requests: PinnedBuffer::new(shape.sampler_words(), &gpu)?,
            sampled: PinnedBuffer::new(2 * MAX_LOGIT_ROWS, &gpu)?,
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

    /// Starts the forward pass, and returns while it runs.
    pub fn forward<'a>(
        &'a mut self,
        batch: &LlmBatch<'a>,
        forward: impl FnOnce(&mut FusedOps) -> Result<()>,
    ) -> Result<FusedLogits<'a>> {
        let tokens = batch.sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        let rows = batch.logit_rows.len();
        if tokens > self.shape.max_tokens || rows > MAX_LOGIT_ROWS {
            bail!("a step of {tokens} tokens and {rows} rows of logits is too large");
        }
        let has_lora = batch.sequences.iter().any(|sequence| sequence.adapter.is_some());
        let bucket = Bucket::new(tokens, rows, has_lora);
        let writer = Writer::new(self.buffers.inputs.host(), &self.shape, Sections::new(&self.shape, bucket));
        let words = writer.write(batch, self.cache_rows, &self.gpu)?;
        let logits = FusedLogits { step: self, rows, has_waited: false };
        // SAFETY: `logits` waits for the stream, however the launches went, and borrows the inputs and the batch's
        // adapters until then. The writer has checked every index that the kernels read.
        unsafe {
            logits.step.buffers.inputs.upload(words)?;
            match logits.step.graphs.get(&bucket) {
                Some(graph) => logits.step.gpu.replay(graph)?,
                None => forward(&mut FusedOps::new(logits.step, bucket))?,
            }
        }
        Ok(logits)
    }
}

/// The logits of a forward pass that may still be running.
pub struct FusedLogits<'a> {
    step: &'a mut FusedStep,
    rows: usize,
    has_waited: bool,
}

impl FusedLogits<'_> {
    fn stride(&self) -> usize {
        self.step.shape.vocabulary.next_multiple_of(BLOCK_ROWS)
    }

    pub fn sample(mut self, rows: &[SamplerRow]) -> Result<Vec<Option<Sample>>> {
        let sizes = [self.rows, self.step.shape.vocabulary, self.stride()];
        let requests = sampler::requests(rows, self.step.shape.vocabulary)?;
        let Buffers { sampler_requests, sampled, sums, candidate_indices, .. } = &mut self.step.buffers;
        if rows.len() != self.rows || requests.len() > sampler_requests.host().len() {
            bail!("the samplers do not fit {} rows of logits", self.rows);
        }
        if !rows.is_empty() {
            sampler_requests.host()[..requests.len()].copy_from_slice(&requests);
            // SAFETY: the buffers hold the largest step's rows, and the download or the drop waits for the stream.
            unsafe {
                sampler_requests.upload(requests.len())?;
                let requests = &sampler_requests.on_device;
                self.step.gpu.launch_sampler(&sampled.on_device, sums, Some(candidate_indices), requests, sizes)?;
            }
        }
        let has_logprobs = rows.iter().any(|row| row.logprob != LogprobOf::Nothing);
        let words = sampled.download(if has_logprobs { 2 * rows.len() } else { rows.len() })?;
        self.has_waited = true;
        Ok(sampler::results(words, rows.len()))
    }

    /// For checks. Serving never copies logits to the host.
    pub fn into_host(self) -> Result<Vec<Vec<f32>>> {
        let FusedStep { buffers, shape, .. } = &*self.step;
        // candle would copy the whole buffer to the host for a view of it, so each row becomes a tensor first.
        let row = |row| buffers.sums.narrow(0, row * self.stride(), shape.vocabulary)?.affine(1.0, 0.0)?.to_vec1();
        (0..self.rows).map(row).collect()
    }
}

impl Drop for FusedLogits<'_> {
    fn drop(&mut self) {
        if !self.has_waited {
            self.step.gpu.synchronize().ok();
        }
    }
}
