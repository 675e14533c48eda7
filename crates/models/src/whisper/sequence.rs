//! One sequence's part in a step of the decoder.

use vivad_ops::SamplerRow;

#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub slot: usize,
    /// The length of the slot's encoded audio.
    pub positions: usize,
    /// How many earlier tokens the slot holds.
    pub past: usize,
    pub tokens: &'a [u32],
    /// The sampling parameters for each of the last `outputs.len()` tokens.
    pub outputs: &'a [SamplerRow<'a>],
    /// Whether to return the outputs' logits. If not, the fused path leaves them on the device.
    pub wants_logits: bool,
}

impl<'a> Sequence<'a> {
    /// A sequence that samples one token, the unconstrained argmax after its last token.
    pub fn new(slot: usize, positions: usize, past: usize, tokens: &'a [u32]) -> Self {
        Self { slot, positions, past, tokens, outputs: &[SamplerRow::GREEDY], wants_logits: false }
    }

    pub(super) fn first_output(&self) -> usize {
        self.tokens.len() - self.outputs.len()
    }
}
