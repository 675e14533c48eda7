//! One LLM call, from the moment it is accepted to its result.

use super::sequence::{Progress, Prompt, ReplySettings, Sequence, Writer};
use crate::Timeline;
use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::spawn_blocking,
};
use tracing::Span;
use vivad_runtime::{Done, Error, Job, Provenance, Reservation, Result, Timing, Urgency};
use vivad_text::{Guide, Outcome, Piece};

#[derive(Debug)]
pub struct Generated {
    pub outcome: Outcome,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// When its first token was sampled. `None` if its grammar forced them all.
    pub first_token: Option<Instant>,
    /// The time from its first step to its first token.
    pub prefill: Duration,
    /// The steps in which it sampled.
    pub steps: usize,
}

/// A call that has been accepted. Dropping it, or the future of [`Self::run`], frees its blocks by the next step.
pub struct Generation {
    pub(super) guide: Guide,
    pub(super) prompt: Prompt,
    pub(super) settings: ReplySettings,
    pub(super) urgency: Urgency,
    pub(super) provenance: Provenance,
    pub(super) timing: Timing,
    pub(super) timelines: HashMap<String, Arc<Timeline>>,
    pub(super) permits: (Option<OwnedSemaphorePermit>, Option<Reservation>),
}

impl Generation {
    pub fn prompt_tokens(&self) -> usize {
        self.prompt.tokens.len()
    }

    /// Runs the generation, and sends text to `pieces` as it becomes final.
    pub async fn run(self, pieces: Option<mpsc::Sender<Piece>>) -> Result<Done<Generated>> {
        let prompt_tokens = self.prompt_tokens();
        let Self { guide, prompt, settings, urgency, provenance, mut timing, timelines, permits: _permits } = self;
        let inbox = settings.inbox.clone();
        let whole_call = settings.latency.as_ref().map(|(latency, _)| latency.whole_call.clone());
        let mut writer = Box::new(Writer { guide, pieces, is_slow: false });
        let begin = move || {
            // No draft tokens are proposed until the first step has reported what an extra row costs.
            let first = match writer.advance(&[], f64::INFINITY)? {
                Some(next) => Some((next, writer.guide.choices()?)),
                None => None,
            };
            Ok::<_, Error>((writer, first))
        };
        let (writer, first) = spawn_blocking(begin).await??;
        let mut finished = Progress::default();
        let sequence = match first {
            Some(first) => Some(Sequence::reply(prompt, settings, writer, first)),
            None => {
                let only_caches = finished.writer.insert(writer).guide.reply.has_no_room();
                only_caches.then(|| Sequence::prefill(prompt))
            }
        };
        let mut prefill = Duration::ZERO;
        if let Some((sequence, pending)) = sequence {
            inbox.submit(vec![Job::new(sequence, &urgency)]).await?;
            let (ran, span) = pending.wait().await?;
            finished = Progress { writer: ran.writer.or(finished.writer), ..ran };
            prefill = finished.first_token.map_or(prefill, |at| at - span.start);
            timing.add(span);
        }

        let Progress { writer, cached_tokens, first_token, steps } = finished;
        let Writer { mut guide, pieces, .. } = *writer.ok_or_else(Error::panicked)?;
        let (mut outcome, mut reply) = spawn_blocking(move || (guide.reply.finish(), guide.reply)).await?;
        for citation in &mut outcome.citations {
            citation.said = timelines.get(&citation.source).and_then(|timeline| timeline.find(&citation.span.points));
        }
        while let Some((pieces, piece)) = pieces.as_ref().zip(reply.take_piece()) {
            pieces.send(piece).await.ok();
        }
        // Tokens that the grammar forces at the start can be cached too, and are not the prompt's.
        let cached_tokens = cached_tokens.min(prompt_tokens);
        let metrics = &inbox.runtime.metrics;
        for (field, counter, count) in [
            ("prompt_tokens", &metrics.prompt_tokens, prompt_tokens),
            ("cached_tokens", &metrics.cached_tokens, cached_tokens),
            ("completion_tokens", &metrics.completion_tokens, outcome.tokens),
        ] {
            counter.inc_by(count as u64);
            Span::current().record(field, count);
        }
        if let Some(whole_call) = whole_call {
            whole_call.observe(timing.elapsed().as_secs_f64());
        }
        let value = Generated { outcome, prompt_tokens, cached_tokens, first_token, prefill, steps };
        Ok(Done { value, provenance, timing })
    }
}
