//! The operations that an LLM's forward pass is written in, and the batch that it runs on.
//!
//! [`EagerStep`] implements them with tensor operations on any device. [`crate::FusedStep`] implements them on a GPU
//! with fixed buffers, so that a step can be a CUDA graph.

mod eager;

pub use crate::gpu::fused::ProjectionPart;
pub use eager::EagerStep;

use crate::{
    Arithmetic, Device, KernelPath, Keys, KvCache, Linear, Lora, Norm, Spans, Weight, WeightType,
    gpu::fused::PackedMatrix,
};
use candle_core::{Result, bail};

/// The part of one sequence that a step computes.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub tokens: &'a [u32],
    /// The number of earlier tokens that are already in the KV blocks.
    pub past: usize,
    pub blocks: &'a [u32],
    pub adapter: Option<&'a Lora>,
    /// The indices into `tokens` after which logits are wanted, in ascending order.
    pub outputs: &'a [usize],
}

/// A step's sequences, packed end to end.
pub struct LlmBatch<'a> {
    /// The sequences, sorted so that those with the same adapter or prefix are adjacent.
    pub(crate) sequences: Vec<Sequence<'a>>,
    /// The packed row of each output, in the order in which the sequences were given.
    pub(crate) logit_rows: Vec<usize>,
    /// [tokens, width]
    pub(crate) embeddings: Vec<f32>,
    pub(crate) rope_frequencies: &'a [f32],
}

impl<'a> LlmBatch<'a> {
    pub fn new(sequences: &[Sequence<'a>], embeddings: &Weight, rope_frequencies: &'a [f32]) -> Result<Self> {
        let mut order: Vec<_> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| (sequences[index].adapter.map(std::ptr::from_ref), sequences[index].blocks));
        let mut first_rows = vec![0; sequences.len()];
        let mut tokens = Vec::new();
        for &index in &order {
            first_rows[index] = tokens.len();
            tokens.extend(sequences[index].tokens.iter().map(|&token| token as usize));
        }
        let mut logit_rows = Vec::new();
        for (sequence, first_row) in sequences.iter().zip(first_rows) {
            let outputs = sequence.outputs;
            if !outputs.is_sorted_by(|a, b| a < b) || outputs.last().is_some_and(|&last| last >= sequence.tokens.len())
            {
                bail!("a sequence of {} tokens cannot give logits at {outputs:?}", sequence.tokens.len());
            }
            logit_rows.extend(outputs.iter().map(|output| first_row + output));
        }
        Ok(Self {
            sequences: order.into_iter().map(|index| sequences[index]).collect(),
            logit_rows,
            embeddings: embeddings.gather(tokens)?,
            rope_frequencies,
        })
    }

    pub(crate) fn spans(&self, device: &Device) -> Result<Spans> {
        let keys = |sequence: &Sequence<'a>| Keys::Blocks {
            table: sequence.blocks,
            count: sequence.past + sequence.tokens.len(),
        };
        Spans::causal(self.sequences.iter().map(|sequence| (sequence.tokens.len(), keys(sequence))), device)
    }
}

/// Up to three matrices that take the same input, such as a layer's query, key and value projections.
pub struct Projection {
    pub(crate) matrices: Matrices,
    /// The index of the first matrix among a LoRA adapter's entries. `None` if the projection takes no LoRA.
    pub(crate) first_lora: Option<usize>,
}

pub(crate) enum Matrices {
    Plain(Vec<Linear>),
    Packed(PackedMatrix),
}

impl Projection {
    pub fn new(
        parts: Vec<ProjectionPart>,
        first_lora: Option<usize>,
        kernels: KernelPath,
        device: &Device,
    ) -> Result<Self> {
        let linear = |part: ProjectionPart| Linear::new(&part.weight, part.bias, Arithmetic::Float, device);
        let matrices = match (kernels, &device.gpu) {
            (KernelPath::Plain, _) => Matrices::Plain(parts.into_iter().map(linear).collect::<Result<_>>()?),
            (_, Some(gpu)) => Matrices::Packed(PackedMatrix::new(&parts, gpu)?),
            (_, None) => bail!("the fused kernels need a GPU"),
        };
        Ok(Self { matrices, first_lora })
    }

    pub fn can_be_fused(dtype: WeightType) -> bool {
        PackedMatrix::takes(dtype)
    }
}

/// The RMS norms that Qwen3 takes over each query and key head.
pub struct QkNorm {
    pub query: Norm,
    pub key: Norm,
}

/// One step of an LLM. It holds the residual stream, which starts as the batch's embeddings.
pub trait LlmOps {
    /// The input of a projection.
    type Activations;
    /// The outputs of a projection's matrices, with each token's LoRA update added.
    type Projected;

    /// The norm of the residual stream.
    fn rms_norm(&mut self, norm: &Norm) -> Result<Self::Activations>;

    fn project(&mut self, x: Self::Activations, projection: &Projection) -> Result<Self::Projected>;

    fn project_onto_residual(&mut self, x: Self::Activations, projection: &Projection) -> Result<()>;

    /// Applies RoPE, stores the new keys and values, and attends to all that `cache` holds of each sequence.
    fn attention(
        &mut self,
        qkv: Self::Projected,
        norm: Option<&QkNorm>,
        cache: &mut KvCache,
    ) -> Result<Self::Activations>;

    fn silu_and_mul(&mut self, gate_up: Self::Projected) -> Result<Self::Activations>;

    /// Ends the pass with the logits of the batch's outputs.
    fn lm_head(&mut self, norm: &Norm, head: &Projection) -> Result<()>;
}
