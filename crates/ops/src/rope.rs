//! RoPE, the rotary position embedding.

use crate::{Device, Norm, Spans, cpu};
use candle_core::{Result, Tensor, bail};

/// The angles of one step's tokens, which every layer shares.
pub struct Rope {
    /// [tokens, head width]: cosines, then sines.
    angles: Tensor,
    device: Device,
}

/// For each token, its cosines and then its sines.
pub(crate) fn angles(frequencies: &[f32], spans: &Spans) -> Vec<f32> {
    let mut angles = Vec::with_capacity(spans.tokens() * frequencies.len() * 2);
    for position in spans.positions() {
        let turns = frequencies.iter().map(|frequency| position as f32 * frequency);
        angles.extend(turns.clone().map(f32::cos).chain(turns.map(f32::sin)));
    }
    angles
}

impl Rope {
    pub fn new(frequencies: &[f32], spans: &Spans) -> Result<Self> {
        let angles = Tensor::from_vec(
            angles(frequencies, spans),
            (spans.tokens(), frequencies.len() * 2),
            spans.device.candle(),
        )?;
        Ok(Self { angles, device: spans.device.clone() })
    }

    /// Applies RoPE in the NeoX style to each head of `x` (f32): value `i` is rotated with value `i + width / 2`.
    /// `norm`, if given, is applied to each head first.
    pub fn apply(&self, x: &Tensor, norm: Option<&Norm>) -> Result<Tensor> {
        let (tokens, width) = self.angles.dims2()?;
        if x.dims2()?.0 != tokens
            || !x.dim(1)?.is_multiple_of(width)
            || norm.is_some_and(|norm| norm.scale.elem_count() != width)
        {
            bail!("angles of {:?} do not fit {:?}", self.angles.shape(), x.shape());
        }
        match &self.device.gpu {
            Some(gpu) => gpu.rope(&x.contiguous()?, &self.angles, norm),
            None => cpu::rope(&x.contiguous()?, &self.angles, norm),
        }
    }
}
