//! A generation as the device thread holds it.
//!
//! The thread samples a token and goes straight on to compute it. Meanwhile the caller works out what may follow.
//! Whichever is ready first, the logits or that guidance, waits here for the other, and no step waits for either.

use crate::{Error, Result, llm::Adapter};
use std::{sync::Arc, time::Instant};
use tokio::sync::mpsc;
use vivad_scheduler::{JobId, Scheduler};
use vivad_text::{Guidance, Mask, Sampler};

pub struct Sampled {
    pub token: u32,
    pub cached_tokens: usize,
    pub started: Instant,
}

pub struct GenerationJob {
    pub prompt: Vec<u32>,
    /// The prompt and all that may follow.
    pub limit: usize,
    pub adapter: Option<Arc<Adapter>>,
    pub sampler: Sampler,
    pub guidance: mpsc::Receiver<Guidance>,
    pub sampled: mpsc::Sender<Result<Sampled>>,
    pub mask: Option<Mask>,
    pub logits: Option<Vec<f32>>,
}

impl GenerationJob {
    pub(super) fn advance(&mut self, id: JobId, started: Instant, scheduler: &mut Scheduler) {
        while let Ok(guidance) = self.guidance.try_recv() {
            match guidance {
                Guidance::Sample(mask) => self.mask = Some(mask),
                Guidance::Force(tokens) => {
                    self.logits = None;
                    scheduler.extend(id, &tokens);
                }
            }
        }
        let Some((logits, mask)) =
            self.logits.take_if(|_| self.mask.is_some()).and_then(|logits| Some((logits, self.mask.take()?)))
        else {
            return;
        };
        let Some(generation) = scheduler.generation(id) else { return };
        let (cached_tokens, is_last) = (generation.cached, generation.tokens.len() + 1 >= self.limit);
        let token = self.sampler.sample(logits, &mask);
        if let Some(token) = token.filter(|_| !is_last) {
            scheduler.extend(id, &[token]);
        }
        // There is room, because each token follows a mask that followed the token before.
        self.sampled
            .try_send(token.map(|token| Sampled { token, cached_tokens, started }).ok_or_else(Error::not_finite))
            .ok();
    }
}
