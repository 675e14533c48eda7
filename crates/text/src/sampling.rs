//! Picks a token from logits.

use crate::{Result, refuse};
use llguidance::toktrie::SimpleVob;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{collections::HashSet, sync::Arc};

/// The tokens that may come next.
#[derive(Clone)]
pub struct Mask(pub(crate) Arc<SimpleVob>);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        (token as usize) < self.0.len() && self.0.is_allowed(token)
    }
}

/// What is unset takes the model's recommended value, or else changes nothing.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub seed: Option<u64>,
}

pub struct Sampler {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    presence_penalty: f32,
    written: HashSet<u32>,
    random: StdRng,
}

impl Sampler {
    pub fn new(asked: Sampling, recommended: Sampling) -> Result<Self> {
        let checked = |name: &str, value: f32, range: std::ops::RangeInclusive<f32>| match range.contains(&value) {
            true => Ok(value),
            false => refuse!("`{name}` is {value}, outside {range:?}"),
        };
        Ok(Self {
            temperature: checked(
                "temperature",
                asked.temperature.or(recommended.temperature).unwrap_or(1.0),
                0.0..=100.0,
            )?,
            top_p: checked("top_p", asked.top_p.or(recommended.top_p).unwrap_or(1.0), 0.0..=1.0)?,
            top_k: asked.top_k.or(recommended.top_k).filter(|&k| k > 0).map_or(usize::MAX, |k| k as usize),
            presence_penalty: checked("presence_penalty", asked.presence_penalty.unwrap_or(0.0), -100.0..=100.0)?,
            written: HashSet::new(),
            random: StdRng::seed_from_u64(asked.seed.unwrap_or_else(rand::random)),
        })
    }

    /// `None` if the logits are not all finite, or the mask allows nothing.
    pub fn sample(&mut self, mut logits: Vec<f32>, mask: &Mask) -> Option<u32> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return None;
        }
        self.written.iter().for_each(|&token| logits[token as usize] -= self.presence_penalty);
        let candidates = self.best(&logits, mask, if self.temperature == 0.0 { 1 } else { self.top_k });
        let token = if candidates.len() > 1 { self.draw(candidates)? } else { candidates.first()?.1 };
        self.written.insert(token);
        Some(token)
    }

    /// The `count` best allowed tokens with their logits, in no order.
    fn best(&self, logits: &[f32], mask: &Mask, count: usize) -> Vec<(f32, u32)> {
        let (mut best, mut floor) = (Vec::new(), f32::NEG_INFINITY);
        let prune = |best: &mut Vec<(f32, u32)>| {
            let worst = best.select_nth_unstable_by(count - 1, descending).1.0;
            best.truncate(count);
            worst
        };
        for (token, &logit) in (0..).zip(logits) {
            if logit > floor && mask.allows(token) {
                best.push((logit, token));
                if best.len() >= count.saturating_mul(2) {
                    floor = prune(&mut best);
                }
            }
        }
        if best.len() > count {
            prune(&mut best);
        }
        best
    }

    fn draw(&mut self, mut candidates: Vec<(f32, u32)>) -> Option<u32> {
        let peak = candidates.iter().map(|candidate| candidate.0).fold(f32::NEG_INFINITY, f32::max);
        candidates.iter_mut().for_each(|candidate| candidate.0 = ((candidate.0 - peak) / self.temperature).exp());
        let mass = |candidates: &[(f32, u32)]| candidates.iter().map(|candidate| f64::from(candidate.0)).sum::<f64>();
        if self.top_p < 1.0 {
            let total = mass(&candidates);
            // All tokens below this weight together fall outside the nucleus, so they need no sorting.
            let negligible = total * f64::from(1.0 - self.top_p) / candidates.len() as f64;
            candidates.retain(|candidate| f64::from(candidate.0) >= negligible.min(1.0));
            candidates.sort_unstable_by(descending);
            candidates.truncate(reaching(&candidates, total * f64::from(self.top_p)) + 1);
        }
        let drawn = self.random.random::<f64>() * mass(&candidates);
        Some(candidates.get(reaching(&candidates, drawn))?.1)
    }
}

fn descending(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// The index at which the weights add up to `mass`.
fn reaching(candidates: &[(f32, u32)], mut mass: f64) -> usize {
    let reached = candidates.iter().position(|candidate| {
        mass -= f64::from(candidate.0);
        mass <= 0.0
    });
    reached.unwrap_or(candidates.len().saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(sampling: Sampling, allowed: [bool; 4]) -> [f32; 4] {
        let mut sampler = Sampler::new(Sampling { seed: Some(1), ..sampling }, Sampling::default()).unwrap();
        let (mask, mut shares) = (Mask(Arc::new(SimpleVob::from_slice(&allowed))), [0.0; 4]);
        for _ in 0..20_000 {
            shares[sampler.sample([0.1f32, 0.4, 0.2, 0.3].map(f32::ln).to_vec(), &mask).unwrap() as usize] += 5e-5;
        }
        shares
    }

    #[test]
    fn tokens_come_as_often_as_their_settings_say() {
        let none = Sampling::default();
        for (sampling, allowed, expected) in [
            (none, [true; 4], [0.1, 0.4, 0.2, 0.3]),
            (none, [true, false, true, false], [0.333, 0.0, 0.667, 0.0]),
            (Sampling { temperature: Some(0.0), ..none }, [true, false, true, true], [0.0, 0.0, 0.0, 1.0]),
            (Sampling { temperature: Some(0.5), ..none }, [true; 4], [0.033, 0.533, 0.133, 0.3]),
            (Sampling { top_k: Some(2), ..none }, [true; 4], [0.0, 0.571, 0.0, 0.429]),
            (Sampling { top_p: Some(0.75), ..none }, [true; 4], [0.0, 0.444, 0.222, 0.333]),
            (Sampling { top_p: Some(0.0), ..none }, [true; 4], [0.0, 1.0, 0.0, 0.0]),
        ] {
            let shares = shares(sampling, allowed);
            assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.015), "{shares:?} {expected:?}");
        }
    }

    #[test]
    fn a_presence_penalty_moves_on_and_nan_is_no_token() {
        let sampling = Sampling { temperature: Some(0.0), presence_penalty: Some(2.0), ..Sampling::default() };
        let mut sampler = Sampler::new(sampling, Sampling::default()).unwrap();
        let mask = Mask(Arc::new(SimpleVob::alloc_ones(2)));
        assert_eq!([(); 2].map(|()| sampler.sample(vec![1.0, 0.0], &mask)), [Some(0), Some(1)]);
        assert_eq!(sampler.sample(vec![1.0, f32::NAN], &mask), None);
    }
}
