//! A generation as the device thread holds it.
//!
//! Before each step that samples, the caller sends guidance: the new tokens, any draft tokens, and a token mask for
//! each position to sample. The caller computes it from the previous step's tokens. A generation whose guidance is late
//! skips a step.

use crate::{Error, Result, llm::Adapter};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};
use tokio::sync::mpsc;
use vivad_ops::{Penalty, SamplerRow};
use vivad_scheduler::{JobId, LeaseId, Owner, Salt, Scheduler};
use vivad_text::{Choice, Guidance, Mask, SamplingParams};

const _: () = assert!(vivad_ops::MAX_PENALTIES == vivad_text::MAX_PENALTIES);

/// While any clone of a lease lives, the cached KV blocks of the latest generation that used it are evicted last.
#[derive(Clone)]
pub struct Lease(pub(super) Arc<LeaseId>);

impl Lease {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(NEXT.fetch_add(1, Relaxed)))
    }
}

/// What one step gave a generation.
pub struct Sampled {
    /// The first token of each accepted draft, and one more.
    pub tokens: Vec<u32>,
    /// The number of draft tokens that the step computed. `accepted_tokens` is how many of them were accepted.
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
    pub draft_row_cost: f64,
    pub cached_tokens: usize,
    pub started: Instant,
}

pub struct GenerationJob {
    pub prompt: Vec<u32>,
    pub salt: Salt,
    pub owner: Owner,
    pub lease: Option<Lease>,
    pub adapter: Option<Arc<Adapter>>,
    params: SamplingParams,
    guidance: mpsc::Receiver<Guidance>,
    sampled: mpsc::Sender<Result<Sampled>>,
    choices: Vec<SamplerInput>,
    /// The tokens that the last step sampled, until it is committed.
    pub(super) sampled_tokens: Vec<Option<u32>>,
    /// When its caller was sent tokens, if no guidance has come since.
    pub(super) awaiting_since: Option<Instant>,
}

/// A [`Choice`] (the token mask, penalties and noise key of one position), in the sampler's types.
struct SamplerInput {
    allowed: Mask,
    penalties: Vec<Penalty>,
    noise_key: u64,
}

impl From<Choice> for SamplerInput {
    fn from(Choice { allowed, penalties, noise_key }: Choice) -> Self {
        let penalty = |vivad_text::Penalty { token, factor, offset }| Penalty { token, factor, offset };
        Self { allowed, penalties: penalties.into_iter().map(penalty).collect(), noise_key }
    }
}

impl GenerationJob {
    pub fn new(
        prompt: Vec<u32>,
        (salt, owner): (Salt, Owner),
        adapter: Option<Arc<Adapter>>,
        params: SamplingParams,
        guidance: mpsc::Receiver<Guidance>,
        sampled: mpsc::Sender<Result<Sampled>>,
    ) -> Self {
        Self {
            prompt,
            salt,
            owner,
            lease: None,
            adapter,
            params,
            guidance,
            sampled,
            choices: Vec::new(),
            sampled_tokens: Vec::new(),
            awaiting_since: None,
        }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.sampled.is_closed()
    }

    pub(super) fn receive_guidance(&mut self, id: JobId, scheduler: &mut Scheduler) {
        if let Ok(Guidance { tokens, drafts, choices }) = self.guidance.try_recv() {
            scheduler.extend(id, &tokens, drafts);
            self.choices = choices.into_iter().map(Into::into).collect();
            self.awaiting_since = None;
        }
    }

    /// The sampler's rows for the positions that the next step may sample, in order.
    pub(super) fn samplers(&self) -> impl Iterator<Item = SamplerRow<'_>> {
        self.choices.iter().map(|choice| SamplerRow {
            allowed: choice.allowed.words(),
            penalties: &choice.penalties,
            temperature: self.params.temperature,
            top_k: self.params.top_k,
            top_p: self.params.top_p,
            noise_key: choice.noise_key,
        })
    }

    /// Accepts the drafts that the sampler agreed with, and sends the tokens to the caller. It runs after the step is
    /// committed. Returns whether the logits were finite, or `None` if the step did not sample.
    pub(super) fn verify_drafts(
        &mut self,
        id: JobId,
        started: Instant,
        draft_row_cost: f64,
        scheduler: &mut Scheduler,
    ) -> Option<bool> {
        let sampled_tokens = std::mem::take(&mut self.sampled_tokens);
        let generation = scheduler.generation(id).filter(|_| !sampled_tokens.is_empty())?;
        let drafts = &generation.drafts[..sampled_tokens.len() - 1];
        let accepted =
            drafts.iter().zip(&sampled_tokens).take_while(|(draft, token)| draft.first() == token.as_ref()).count();
        let sampled = sampled_tokens[..=accepted].iter().copied().collect::<Option<_>>().map(|tokens| Sampled {
            tokens,
            draft_tokens: drafts.iter().map(Vec::len).sum(),
            accepted_tokens: drafts[..accepted].iter().map(Vec::len).sum(),
            draft_row_cost,
            cached_tokens: generation.cached,
            started,
        });
        scheduler.accept_drafts(id, accepted);
        self.awaiting_since = Some(Instant::now());
        let is_finite = sampled.is_some();
        // The channel has space, because the caller took the previous step's tokens before it guided this step.
        self.sampled.try_send(sampled.ok_or_else(Error::not_finite)).ok();
        Some(is_finite)
    }
}
