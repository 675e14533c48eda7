//! The sampler on the host: mask, penalties, temperature, top-k, top-p and the draw, for the LLM and for Whisper.
//! `kernels/sampler.cuh` is the GPU's implementation.
//!
//! The draw is the Gumbel-max trick: the token whose scaled logit plus Gumbel noise is highest. The noise is a hash of
//! the token and a key. So a token depends on its logits and its key alone, not on the batch or on what was drafted.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use std::borrow::Cow;

/// The most penalties in one row.
pub const MAX_PENALTIES: usize = 2048;
/// A logit this far below the best adds nothing to the softmax's sum.
const SOFTMAX_CUTOFF: f32 = 20.0;

/// Lowers the logit of a token that has come before.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Penalty {
    pub token: u32,
    /// The repetition penalty. It divides a positive logit, and multiplies a negative one.
    pub factor: f32,
    /// The presence and frequency penalties, which are then subtracted.
    pub offset: f32,
}

/// How to turn one row of logits into a token.
#[derive(Clone, Copy)]
pub struct SamplerRow<'a> {
    /// A bit for each token, from the lowest bit of the first word on. Tokens past the end are not allowed. `None`
    /// allows every token.
    pub allowed: Option<&'a [u32]>,
    /// At most one entry for each token.
    pub penalties: &'a [Penalty],
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 turns top-k off. Tokens that tie with the last one kept are kept too, as they are in top-p.
    pub top_k: u32,
    pub top_p: f32,
    /// The random key of the Gumbel noise. Each token of a reply must get a different one.
    pub noise_key: u64,
    pub logprob: LogprobOf,
}

/// Whose log-probability a row gives. Its softmax is over the allowed tokens, after penalties and before the
/// temperature.
#[derive(Clone, Copy, PartialEq)]
pub enum LogprobOf {
    Nothing,
    Sampled,
    Token(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub token: u32,
    /// 0 if none was asked for.
    pub logprob: f32,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

impl<'a> SamplerRow<'a> {
    /// The likeliest of all tokens. A tie goes to the lowest.
    pub const GREEDY: Self = Self {
        allowed: None,
        penalties: &[],
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        noise_key: 0,
        logprob: LogprobOf::Nothing,
    };

    pub fn greedy(allowed: &'a [u32]) -> Self {
        Self { allowed: Some(allowed), ..Self::GREEDY }
    }

    /// `None` if the logits are not all finite, or no token is allowed.
    pub fn sample(&self, logits: &[f32]) -> Option<Sample> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return None;
        }
        let mut logits = self.penalize(logits);
        let token = self.draw(&logits)?;
        let probed = match self.logprob {
            LogprobOf::Nothing => return Some(Sample { token, logprob: 0.0 }),
            LogprobOf::Sampled => logits[token as usize],
            LogprobOf::Token(other) => *logits.get(other as usize)?,
        };
        self.suppress(logits.to_mut());
        Some(Sample { token, logprob: probed - log_sum_exp(&logits) })
    }

    /// Each logit of a token that is not allowed becomes minus infinity.
    pub fn suppress(&self, logits: &mut [f32]) {
        for (word, logits) in logits.chunks_mut(32).enumerate() {
            let mut forbidden = !self.allowed_bits(word);
            while let Some(logit) = logits.get_mut(forbidden.trailing_zeros() as usize) {
                *logit = f32::NEG_INFINITY;
                forbidden &= forbidden - 1;
            }
        }
    }

    fn allowed_bits(&self, word: usize) -> u32 {
        self.allowed.map_or(u32::MAX, |words| words.get(word).copied().unwrap_or(0))
    }

    fn draw(&self, logits: &[f32]) -> Option<u32> {
        if self.temperature == 0.0 {
            return best(self.top_k(logits, 1), |candidate| candidate.logit);
        }
        let mut candidates = self.top_k(logits, if self.top_k == 0 { usize::MAX } else { self.top_k as usize });
        let max_logit = candidates.iter().map(|candidate| candidate.logit).reduce(f32::max)?;
        if self.top_p < 1.0 {
            let threshold = self.top_p_threshold(&candidates, max_logit);
            candidates.retain(|candidate| candidate.logit >= threshold);
        }
        best(candidates, |candidate| {
            (candidate.logit - max_logit) / self.temperature + self.gumbel_noise(candidate.token)
        })
    }

    fn penalize<'b>(&self, logits: &'b [f32]) -> Cow<'b, [f32]> {
        let mut logits = Cow::Borrowed(logits);
        for penalty in self.penalties {
            if let Some(logit) = logits.to_mut().get_mut(penalty.token as usize) {
                let scaled = if *logit > 0.0 { *logit / penalty.factor } else { *logit * penalty.factor };
                *logit = scaled - penalty.offset;
            }
        }
        logits
    }

    /// The allowed tokens with the `k` highest logits.
    fn top_k(&self, logits: &[f32], k: usize) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        let mut floor = f32::NEG_INFINITY;
        let mut prune_at = k.saturating_mul(2);
        for (word, logits) in logits.chunks(32).enumerate() {
            let allowed = self.allowed_bits(word);
            for (bit, &logit) in logits.iter().enumerate() {
                if logit >= floor && allowed >> bit & 1 == 1 {
                    candidates.push(Candidate { token: (32 * word + bit) as u32, logit });
                }
            }
            if candidates.len() >= prune_at {
                floor = prune(&mut candidates, k);
                prune_at = 2 * candidates.len();
            }
        }
        if candidates.len() > k {
            prune(&mut candidates, k);
        }
        candidates
    }

    /// The lowest logit of the likeliest tokens that together reach `top_p`.
    fn top_p_threshold(&self, candidates: &[Candidate], max_logit: f32) -> f32 {
        let weight = |logit: f32| f64::from(((logit - max_logit) / self.temperature).exp());
        let total: f64 = candidates.iter().map(|candidate| weight(candidate.logit)).sum();
        // All tokens below this weight together fall outside the nucleus, so they need no sorting.
        let negligible = (total * f64::from(1.0 - self.top_p) / candidates.len() as f64).min(1.0);
        let logits = candidates.iter().map(|candidate| candidate.logit);
        let mut logits: Vec<_> = logits.filter(|&logit| weight(logit) >= negligible).collect();
        logits.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut missing = total * f64::from(self.top_p);
        let reaching = logits.iter().find(|&&logit| {
            missing -= weight(logit);
            missing <= 0.0
        });
        reaching.or(logits.last()).copied().unwrap_or(max_logit)
    }

    fn gumbel_noise(&self, token: u32) -> f32 {
        let bits = mix_bits(mix_bits(token ^ self.noise_key as u32).wrapping_add((self.noise_key >> 32) as u32));
        // `ln_1p` makes the largest noise come from the smallest uniform values, where an f32 is most precise.
        let uniform = ((bits as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down());
        -(-(-uniform).ln_1p()).ln()
    }
}

/// Samples the rows side by side.
pub fn sample_rows(rows: &[SamplerRow], logits: &[Vec<f32>]) -> Vec<Option<Sample>> {
    crate::cpu::pool().install(|| rows.par_iter().zip_eq(logits).map(|(row, logits)| row.sample(logits)).collect())
}

pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let counted = logits.iter().filter(|&&logit| logit > peak - SOFTMAX_CUTOFF);
    peak + counted.map(|logit| (logit - peak).exp()).sum::<f32>().ln()
}

/// MurmurHash3's finaliser.
fn mix_bits(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

/// Drops the candidates below the k-th highest logit, and gives that logit.
fn prune(candidates: &mut Vec<Candidate>, k: usize) -> f32 {
    let floor = candidates.select_nth_unstable_by(k - 1, |a, b| b.logit.total_cmp(&a.logit)).1.logit;
    candidates.retain(|candidate| candidate.logit >= floor);
    floor
}

/// Of equal scores, the lowest token wins.
fn best(candidates: Vec<Candidate>, score: impl Fn(Candidate) -> f32) -> Option<u32> {
    let scored = candidates.into_iter().map(|candidate| (score(candidate), candidate.token));
    scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1))).map(|(_, token)| token)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    #[test]
    fn tokens_come_as_often_as_their_settings_say() {
        let all = SamplerRow { temperature: 1.0, ..SamplerRow::greedy(&[0b1111]) };
        let quartered = Penalty { token: 1, factor: 1.0, offset: 4f32.ln() };
        let squared = Penalty { token: 1, factor: 2.0, offset: 0.0 };
        for (row, expected) in [
            (all, [0.1, 0.4, 0.2, 0.3]),
            (SamplerRow { allowed: Some(&[0b0101]), ..all }, [0.333, 0.0, 0.667, 0.0]),
            (SamplerRow::greedy(&[0b1101]), [0.0, 0.0, 0.0, 1.0]),
            (SamplerRow { temperature: 0.5, ..all }, [0.033, 0.533, 0.133, 0.3]),
            (SamplerRow { top_k: 2, ..all }, [0.0, 0.571, 0.0, 0.429]),
            (SamplerRow { top_p: 0.75, ..all }, [0.0, 0.444, 0.222, 0.333]),
            (SamplerRow { top_p: 0.0, ..all }, [0.0, 1.0, 0.0, 0.0]),
            (SamplerRow { top_k: 3, top_p: 0.75, ..all }, [0.0, 0.571, 0.0, 0.429]),
            (SamplerRow { penalties: &[quartered], ..all }, [0.143, 0.143, 0.286, 0.429]),
            (SamplerRow { penalties: &[squared], ..all }, [0.132, 0.211, 0.263, 0.395]),
        ] {
            let mut random = SmallRng::seed_from_u64(1);
            let mut shares = [0f32; 4];
            for _ in 0..20_000 {
                let row = SamplerRow { noise_key: random.random(), ..row };
                shares[row.sample(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln)).unwrap().token as usize] += 5e-5;
            }
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.015), "{shares:?} {expected:?}");
        }
    }

    #[test]
    fn the_tail_of_a_real_vocabulary_gets_its_share() {
        // One token has 0.7, and 151,935 others share the rest.
        let mut logits = vec![(0.3f32 / 151_935.0).ln(); 151_936];
        logits[77] = 0.7f32.ln();
        let allowed = vec![u32::MAX; 4748];
        let mut random = SmallRng::seed_from_u64(1);
        let row = |_| SamplerRow { temperature: 1.0, noise_key: random.random(), ..SamplerRow::greedy(&allowed) };
        let tail = (0..600).map(row).filter(|row| row.sample(&logits).unwrap().token != 77).count();
        assert!((145..215).contains(&tail), "{tail}");
    }

    #[test]
    fn nan_or_an_empty_mask_is_no_token_and_a_tie_goes_to_the_lowest() {
        assert!(SamplerRow::greedy(&[0b01]).sample(&[1.0, f32::NAN]).is_none());
        assert!(SamplerRow::greedy(&[0]).sample(&[1.0, 2.0]).is_none());
        assert_eq!(SamplerRow::GREEDY.sample(&[1.0, 2.0, 2.0]).unwrap().token, 1);
    }

    #[test]
    fn a_log_probability_is_among_the_allowed_tokens_whatever_the_temperature() {
        let logits = [9.0, 3f32.ln(), 0.0, 3f32.ln()];
        let row = SamplerRow { logprob: LogprobOf::Sampled, ..SamplerRow::greedy(&[0b1110]) };
        let probed = SamplerRow { logprob: LogprobOf::Token(2), ..row };
        let cold = SamplerRow { temperature: 0.01, ..row };
        for (row, tokens, sevenths) in [(row, 1..2, 3.0), (probed, 1..2, 1.0), (cold, 1..4, 3.0)] {
            let Sample { token, logprob } = row.sample(&logits).unwrap();
            assert!(tokens.contains(&token) && (logprob.exp() - sevenths / 7.0).abs() < 1e-6);
        }
    }
}
