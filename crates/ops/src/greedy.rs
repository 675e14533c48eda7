//! Whisper's greedy sampler. `kernels/greedy.cuh` is the GPU's implementation.

use crate::{Device, KernelPath};
use candle_core::{DType, Result, Tensor, bail};

/// A logit this far below the best adds nothing to the softmax's sum.
const SOFTMAX_CUTOFF: f32 = 16.0;
const NO_TOKEN: u32 = u32::MAX;

/// The sampling parameters for one row of logits.
#[derive(Clone, Copy)]
pub struct GreedyRow<'a> {
    /// A bit set over the vocabulary, in which tokens past the end are not allowed. `None` allows every token.
    pub allowed: Option<&'a [u32]>,
    /// The token whose log-probability is returned. `None` means the argmax token.
    pub probe: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Greedy {
    /// The allowed token with the highest logit. A tie goes to the lowest id.
    pub token: u32,
    /// The log-probability of the probed token, or else of `token`, under a softmax over the allowed tokens.
    pub logprob: f32,
}

impl GreedyRow<'_> {
    pub const ANY: Self = Self { allowed: None, probe: None };

    /// Each logit of a token that is not allowed becomes minus infinity.
    pub fn suppress(&self, logits: &mut [f32]) {
        let Some(allowed) = self.allowed else { return };
        for (index, logits) in logits.chunks_mut(32).enumerate() {
            let word = allowed.get(index).copied().unwrap_or(0);
            if word != u32::MAX {
                let suppressed = logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0);
                suppressed.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            }
        }
    }

    /// Returns `None` if a logit is not finite, or no token is allowed.
    pub fn sample(&self, mut logits: Vec<f32>) -> Option<Greedy> {
        let is_finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
        let probed = self.probe.and_then(|token| logits.get(token as usize).copied());
        self.suppress(&mut logits);
        let max_logit = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let counted = logits.iter().filter(|&&logit| logit > max_logit - SOFTMAX_CUTOFF);
        let total: f32 = counted.map(|logit| (logit - max_logit).exp()).sum();
        let token =
            logits.iter().position(|&logit| logit == max_logit).filter(|_| is_finite && max_logit.is_finite())?;
        Some(Greedy { token: token as u32, logprob: probed.unwrap_or(max_logit) - max_logit - total.ln() })
    }
}

/// Samples each row of `logits`. Only on the plain path are the logits copied to the host.
pub fn greedy(logits: &Tensor, rows: &[GreedyRow], device: &Device) -> Result<Vec<Option<Greedy>>> {
    let (count, vocabulary) = logits.dims2()?;
    if count != rows.len() {
        bail!("{} rows are asked of {count} rows of logits", rows.len());
    }
    match device.gpu.as_ref().filter(|_| device.kernels() != KernelPath::Plain) {
        Some(gpu) => {
            let requests = Tensor::new(requests(rows, vocabulary), device.candle())?;
            Ok(results(&gpu.greedy(&logits.contiguous()?, &requests)?.to_vec1()?))
        }
        None => {
            let logits = logits.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F32)?.to_vec2()?;
            Ok(rows.iter().zip(logits).map(|(row, logits)| row.sample(logits)).collect())
        }
    }
}

/// Encodes the rows as the requests that the `greedy` kernel reads.
pub(crate) fn requests(rows: &[GreedyRow], vocabulary: usize) -> Vec<u32> {
    let mut words = Vec::new();
    for row in rows {
        words.push(row.probe.unwrap_or(NO_TOKEN));
        let end = words.len() + vocabulary.div_ceil(32);
        words.extend(row.allowed.unwrap_or_default());
        words.resize(end, if row.allowed.is_some() { 0 } else { u32::MAX });
    }
    words
}

/// Decodes the results that the `greedy` kernel wrote.
pub(crate) fn results(words: &[u32]) -> Vec<Option<Greedy>> {
    let result =
        |&[token, bits]: &[u32; 2]| (token != NO_TOKEN).then(|| Greedy { token, logprob: f32::from_bits(bits) });
    words.as_chunks().0.iter().map(result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_allowed_token_is_chosen_and_any_nan_spoils_the_row() {
        let logits = vec![9.0, 3f32.ln(), 0.0, 3f32.ln()];
        let row = GreedyRow { allowed: Some(&[0b1110]), probe: None };
        let best = row.sample(logits.clone()).unwrap();
        assert!(best.token == 1 && (best.logprob.exp() - 3.0 / 7.0).abs() < 1e-6);
        let probed = GreedyRow { probe: Some(2), ..row }.sample(logits).unwrap();
        assert!(probed.token == 1 && (probed.logprob.exp() - 1.0 / 7.0).abs() < 1e-6);
        assert!(row.sample(vec![f32::NAN, 1.0]).is_none());
    }
}
