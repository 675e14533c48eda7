//! A request's sampling settings, and what the sampler needs to know for each token. The sampler itself is in
//! `vivad-ops`.

use crate::{Result, refuse};
use llguidance::toktrie::SimpleVob;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::{collections::HashSet, sync::Arc};

/// A token mask: the set of tokens that may be sampled.
#[derive(Clone)]
pub struct Mask(pub(crate) Arc<SimpleVob>);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        (token as usize) < self.0.len() && self.0.is_allowed(token)
    }

    /// A bit for each token, from the lowest bit of the first word on.
    pub fn words(&self) -> &[u32] {
        self.0.as_slice()
    }
}

/// A request's sampling settings. An unset one takes the model's recommended value, or else has no effect.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// How many of the latest tokens the repetition penalty applies to. `None` is all, the prompt's included.
    pub repetition_window: Option<usize>,
    pub seed: Option<u64>,
}

/// [`Sampling`], checked and complete.
#[derive(Clone, Copy)]
pub struct SamplingParams {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 turns top-k off.
    pub top_k: u32,
    presence_penalty: f32,
    frequency_penalty: f32,
    repetition_penalty: f32,
    repetition_window: usize,
    seed: u64,
}

/// What the sampler needs for one position: the token mask, the penalties, and the key of its random noise.
pub struct Choice {
    pub allowed: Mask,
    pub penalties: Vec<Penalty>,
    pub noise_key: u64,
}

/// Penalties apply only to this many of the most recent distinct tokens.
pub const MAX_PENALTIES: usize = 2048;

/// A token's logit is divided by `factor`, or multiplied if the logit is negative, and then `offset` is subtracted.
pub struct Penalty {
    pub token: u32,
    pub factor: f32,
    pub offset: f32,
}

impl SamplingParams {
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
            top_k: asked.top_k.or(recommended.top_k).unwrap_or(0),
            presence_penalty: checked("presence_penalty", asked.presence_penalty.unwrap_or(0.0), -100.0..=100.0)?,
            frequency_penalty: checked("frequency_penalty", asked.frequency_penalty.unwrap_or(0.0), -100.0..=100.0)?,
            repetition_penalty: checked("repetition_penalty", asked.repetition_penalty.unwrap_or(1.0), 0.01..=100.0)?,
            repetition_window: asked.repetition_window.unwrap_or(usize::MAX),
            seed: asked.seed.unwrap_or_else(rand::random),
        })
    }
}

/// The sampling state of a reply: the tokens that are penalised, and the source of each position's noise.
#[derive(Clone)]
pub(crate) struct History {
    params: SamplingParams,
    /// Starts from the seed and advances with each sampled token, so that each position gets its own noise.
    counter: u64,
    /// The number of prompt tokens and sampled tokens so far.
    length: usize,
    /// The distinct tokens so far, most recent last. `None` if the request has no penalty.
    seen: Option<Vec<Seen>>,
}

#[derive(Clone, Copy)]
struct Seen {
    token: u32,
    last_position: usize,
    times_chosen: u32,
}

impl History {
    pub fn new(params: &SamplingParams, prompt: &[u32]) -> Self {
        let penalizes_prompt = params.repetition_penalty != 1.0;
        let has_penalty = penalizes_prompt || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
        let mut distinct = HashSet::new();
        let latest = prompt.iter().enumerate().rev().filter(|(_, token)| distinct.insert(**token));
        let mut seen: Vec<_> = latest
            .take(if penalizes_prompt { MAX_PENALTIES } else { 0 })
            .map(|(last_position, &token)| Seen { token, last_position, times_chosen: 0 })
            .collect();
        seen.reverse();
        let counter = StdRng::seed_from_u64(params.seed).random();
        Self { params: *params, counter, length: prompt.len(), seen: has_penalty.then_some(seen) }
    }

    pub fn choice(&self, allowed: Mask) -> Choice {
        let penalties = self.seen.iter().flatten().map(|seen| self.penalty(seen)).collect();
        Choice { allowed, penalties, noise_key: StdRng::seed_from_u64(self.counter).random() }
    }

    fn penalty(&self, seen: &Seen) -> Penalty {
        let params = &self.params;
        let is_recent = self.length - seen.last_position <= params.repetition_window;
        let presence = if seen.times_chosen > 0 { params.presence_penalty } else { 0.0 };
        Penalty {
            token: seen.token,
            factor: if is_recent { params.repetition_penalty } else { 1.0 },
            offset: presence + seen.times_chosen as f32 * params.frequency_penalty,
        }
    }

    pub fn push(&mut self, token: u32) {
        if let Some(seen) = &mut self.seen {
            let earlier = seen.iter().position(|seen| seen.token == token).map(|index| seen.remove(index));
            let times_chosen = earlier.map_or(1, |earlier| earlier.times_chosen + 1);
            seen.push(Seen { token, last_position: self.length, times_chosen });
            seen.drain(..seen.len().saturating_sub(MAX_PENALTIES));
        }
        self.counter = self.counter.wrapping_add(1);
        self.length += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presence_and_frequency_count_choices_and_repetition_covers_a_window_of_the_prompt_too() {
        let asked = Sampling {
            presence_penalty: Some(0.5),
            frequency_penalty: Some(0.25),
            repetition_penalty: Some(2.0),
            repetition_window: Some(4),
            ..Sampling::default()
        };
        let mut history = History::new(&SamplingParams::new(asked, Sampling::default()).unwrap(), &[1, 2, 3]);
        [2, 9, 9].into_iter().for_each(|token| history.push(token));
        let penalties = history.choice(Mask(Arc::default())).penalties;
        assert_eq!(
            penalties.iter().map(|one| (one.token, one.factor, one.offset)).collect::<Vec<_>>(),
            [(1, 1.0, 0.0), (3, 2.0, 0.0), (2, 2.0, 0.75), (9, 2.0, 1.0)]
        );
    }
}
