//! A request's sampling settings, and what the sampler needs to know for each token. The sampler itself is in `vivad-ops`.

use crate::{Result, refuse};
use llguidance::toktrie::SimpleVob;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::sync::Arc;

/// A set of tokens.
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

/// What is unset takes the model's recommended value, or else changes nothing.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub seed: Option<u64>,
}

/// [`Sampling`], checked and complete.
#[derive(Clone, Copy)]
pub struct SamplingParams {
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps all.
    pub top_k: u32,
    pub presence_penalty: f32,
    seed: u64,
}

/// One token that the model chooses.
pub struct Choice {
    pub allowed: Mask,
    /// The tokens that the presence penalty applies to.
    pub penalized: Option<Mask>,
    pub noise_key: u64,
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
            seed: asked.seed.unwrap_or_else(rand::random),
        })
    }
}

/// What a reply's earlier choices mean for its next.
#[derive(Clone)]
pub(crate) struct History {
    /// Differs for each choice of each seed.
    counter: u64,
    /// Kept only where there is a penalty.
    chosen: Option<Mask>,
}

impl History {
    pub fn new(params: &SamplingParams, vocabulary: usize) -> Self {
        Self {
            counter: StdRng::seed_from_u64(params.seed).random(),
            chosen: (params.presence_penalty != 0.0).then(|| Mask(Arc::new(SimpleVob::alloc(vocabulary)))),
        }
    }

    pub fn choice(&self, allowed: Mask) -> Choice {
        Choice { allowed, penalized: self.chosen.clone(), noise_key: StdRng::seed_from_u64(self.counter).random() }
    }

    pub fn push(&mut self, token: u32) {
        self.counter = self.counter.wrapping_add(1);
        if let Some(chosen) = self.chosen.as_mut().filter(|chosen| !chosen.allows(token)) {
            Arc::make_mut(&mut chosen.0).allow_token(token);
        }
    }
}
