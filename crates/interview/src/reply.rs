//! One reply inside an interview.
//!
//! While the person speaks, the prompt so far is put into the prefix cache. When the answer ends, the reply is an
//! ordinary generation on the finished prompt, which finds all but its tail there. So it is what `Generate` would give,
//! however the text was cut into segments. A memo carries the sources and the tokens from one pass to the next.
//!
//! Where a pause may end the answer, that generation begins during the pause, in spare time. It is held until the answer
//! has ended, and dropped if the text has changed by then.

use crate::{Admission, Event, ReplyEvent, ReplyRequest, Skipped, ledger::Ledger, outbox::Outbox, spoken::Spoken};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use vivad_config::{Limits, Role};
use vivad_roles::{Fronts, GenerateRequest, Generated, Lease, Llm, Timeline};
use vivad_runtime::{Done, Error, Result, Urgency};
use vivad_scheduler::{
    Priority,
    policy::{Need, Stage},
};
use vivad_text::{Memo, Piece};

/// The name under which the transcript is a source.
const ANSWER_SOURCE: &str = "answer";
/// A reply that is held stops after this many pieces, until they are taken.
const HELD_PIECES: usize = 256;

impl ReplyRequest {
    fn check(&self) -> Result<()> {
        if self.request.messages.last().is_none_or(|last| last.role != "user") {
            return Err(Error::Invalid(
                "a reply's last message must be a user's, for the transcript to go into".into(),
            ));
        }
        if self.request.rules.sources.contains_key(ANSWER_SOURCE) {
            return Err(Error::Invalid(format!(
                "the source `{ANSWER_SOURCE}` is the transcript; give yours another name"
            )));
        }
        Ok(())
    }

    fn priority(&self, need: Need, stage: Stage) -> Priority {
        if self.request.priority == Priority::Background { Priority::Background } else { need.priority(stage) }
    }

    /// The host memory that the reply takes from now to its end: two copies of the request, its memo, and its generation.
    fn reserved_bytes(&self, limits: &Limits) -> usize {
        let text = self.request.text_bytes() + self.after.len();
        2 * text + Memo::most_bytes(text, 0) + self.request.reserved_bytes(limits)
    }

    fn with_text(&self, text: &str) -> GenerateRequest {
        let mut request = self.request.clone();
        if let Some(last) = request.messages.last_mut() {
            last.content += text;
        }
        request
    }

    /// The full request, with the transcript in its last message and as a source. With `None`, the result serves only
    /// to validate the request.
    fn finished(&self, transcript: Option<&str>) -> GenerateRequest {
        let mut request = self.with_text(&[transcript.unwrap_or_default(), &self.after].concat());
        request.rules.sources.insert(ANSWER_SOURCE.into(), transcript.unwrap_or_default().into());
        request.rules.pending_source = transcript.is_none().then_some(ANSWER_SOURCE);
        request
    }
}

/// What all replies of one interview share.
#[derive(Clone)]
pub struct ReplyContext {
    pub fronts: Arc<Fronts>,
    pub admission: Arc<Admission>,
    pub outbox: Outbox,
    /// Keeps the interview's prompt in the KV cache from one reply to the next.
    pub lease: Lease,
    /// Set if the speech model fails. The replies to answers that were not delivered whole then fail with it.
    pub failure: Arc<OnceLock<Error>>,
}

#[derive(Clone, Copy)]
pub struct ReplyAddress {
    pub answer_index: u32,
    /// The caller's own.
    pub id: u64,
    /// The number of its request in the ledger.
    pub number: u64,
}

pub struct ReplyTask {
    pub context: ReplyContext,
    pub address: ReplyAddress,
    /// Its answer's stage when it was requested.
    pub stage: Stage,
    /// If it has been sent whole: how often its answer had reopened by then.
    pub written: Mutex<Option<u32>>,
}

/// A generation that is under way.
struct Writing {
    transcript: String,
    urgency: Urgency,
    pieces: mpsc::Receiver<Piece>,
    task: AbortOnDropHandle<Result<Done<Generated>>>,
}

impl ReplyTask {
    pub async fn run(
        self,
        request: ReplyRequest,
        spoken: watch::Receiver<Spoken>,
        skipped: oneshot::Receiver<Skipped>,
    ) {
        let last = tokio::select! {
            biased;
            Ok(reason) = skipped => Some(ReplyEvent::Skipped(reason)),
            last = self.write(request, spoken.clone()) => last.unwrap_or_else(|error| Some(ReplyEvent::Failed(error))),
        };
        let is_written = *self.written.lock() == Some(spoken.borrow().reopenings);
        let status = match &last {
            Some(ReplyEvent::Failed(_)) if !is_written => "failed",
            Some(ReplyEvent::Skipped(_)) if !is_written => "skipped",
            _ => "done",
        };
        tracing::info!(status, "reply");
        match last {
            Some(last) if !is_written => drop(self.end(last).await),
            // The stream is over, and the answer may yet reopen in another.
            None if spoken.borrow().can_reopen => {}
            _ => self.context.outbox.ledger.lock().forget_reply(self.address.number, self.address.answer_index),
        }
    }

    pub async fn end(&self, event: ReplyEvent) -> Result<()> {
        let ReplyAddress { answer_index, id, number } = self.address;
        self.context.outbox.end_reply(answer_index, number, Event::Reply { id, event }).await
    }

    /// Writes the reply, and again each time that its answer reopens. Gives its last event, unless that has been sent.
    async fn write(&self, mut request: ReplyRequest, spoken: watch::Receiver<Spoken>) -> Result<Option<ReplyEvent>> {
        request.check()?;
        let llm = self.llm().await?;
        let admission = &self.context.admission;
        // All of it is taken now, so that no reply fails for want of memory once its answer has been spoken.
        let _reservation =
            admission.runtime.host_memory.live().reserve(request.reserved_bytes(&admission.runtime.config.limits))?;
        request.request.rules.memo = Memo::new();
        let urgency = Urgency::new(request.priority(Need::Reply, self.stage));
        let trial = llm.clone().accept(request.finished(None), urgency, Some(self.context.lease.clone()));
        admission.observe_prompt(trial.await?.prompt_tokens());

        loop {
            let round = spoken.borrow().reopenings;
            let is_reopened = move |spoken: &Spoken| spoken.reopenings != round;
            if *self.written.lock() != Some(round) {
                let last = tokio::select! {
                    biased;
                    true = until(spoken.clone(), is_reopened) => continue,
                    last = self.write_once(&llm, &request, spoken.clone(), round) => last?,
                };
                if !spoken.borrow().can_reopen && !is_reopened(&spoken.borrow()) {
                    return Ok(Some(last));
                }
                self.send(&spoken, round, last).await?;
            }
            until(spoken.clone(), |spoken| is_reopened(spoken) || !spoken.can_reopen).await;
            if !is_reopened(&spoken.borrow()) {
                return Ok(None);
            }
        }
    }

    /// Sends an event, unless the answer has reopened since `round`.
    async fn send(&self, spoken: &watch::Receiver<Spoken>, round: u32, event: ReplyEvent) -> Result<()> {
        let ReplyAddress { answer_index, id, number } = self.address;
        let enter = |ledger: &mut Ledger| {
            if spoken.borrow().reopenings != round {
                return None;
            }
            if !matches!(event, ReplyEvent::Piece(_)) {
                *self.written.lock() = Some(round);
                ledger.note_written(number, answer_index);
            }
            Some(Event::Reply { id, event })
        };
        self.context.outbox.send_with(answer_index, enter).await
    }

    async fn write_once(
        &self,
        llm: &Arc<Llm>,
        request: &ReplyRequest,
        mut spoken: watch::Receiver<Spoken>,
        round: u32,
    ) -> Result<ReplyEvent> {
        let early = self.prepare_until_the_end(llm, request, &mut spoken).await;
        let last = self.generate(llm, request, &spoken, round, early).await;
        until(spoken, |spoken| spoken.is_delivered).await;
        last
    }

    /// A stream that can resume may have come to a replica that is still starting, so it waits for the LLM.
    async fn llm(&self) -> Result<Arc<Llm>> {
        let runtime = &self.context.admission.runtime;
        if self.context.outbox.is_resumable && runtime.config.llm.is_some() {
            let mut roles = runtime.health.roles.subscribe();
            let loaded = async { roles.wait_for(|roles| roles.loaded.contains(&Role::Llm)).await.is_ok() };
            runtime.stopping.run_until_cancelled(loaded).await;
        }
        self.context.fronts.for_open_call()
    }

    fn begin(&self, llm: &Arc<Llm>, request: &ReplyRequest, transcript: String, priority: Priority) -> Writing {
        let urgency = Urgency::new(priority);
        let (sender, pieces) = mpsc::channel(HELD_PIECES);
        let accepted =
            llm.clone().accept(request.finished(Some(&transcript)), urgency.clone(), Some(self.context.lease.clone()));
        let task = tokio::spawn(async move { accepted.await?.run(Some(sender)).await }.in_current_span());
        Writing { transcript, urgency, pieces, task: AbortOnDropHandle::new(task) }
    }

    /// Prefills the prompt and each settled segment, until the answer or the stream has ended. Gives the generation that
    /// began in the last pause.
    async fn prepare_until_the_end(
        &self,
        llm: &Arc<Llm>,
        request: &ReplyRequest,
        spoken: &mut watch::Receiver<Spoken>,
    ) -> Option<Writing> {
        let has_time = self.stage != Stage::Flooding;
        let mut early = None;
        while spoken.borrow_and_update().end.is_none() {
            let guess = spoken.borrow().guess().filter(|_| has_time);
            early = guess.map(|guess| {
                let begun = early.take().filter(|early: &Writing| early.transcript == guess);
                begun.unwrap_or_else(|| self.begin(llm, request, guess, request.priority(Need::Prefill, self.stage)))
            });
            let so_far = (has_time && early.is_none()).then(|| request.with_text(&spoken.borrow().text()));
            let prefill = async {
                if let Some(so_far) = so_far {
                    // The generation itself meets any error later, and reports it.
                    llm.prefill(so_far, self.context.lease.clone(), Need::Prefill.priority(self.stage)).await.ok();
                }
                std::future::pending().await
            };
            let changed = tokio::select! {
                changed = spoken.changed() => changed,
                never = prefill => never,
            };
            if changed.is_err() {
                break;
            }
        }
        early
    }

    async fn generate(
        &self,
        llm: &Arc<Llm>,
        request: &ReplyRequest,
        updates: &watch::Receiver<Spoken>,
        round: u32,
        early: Option<Writing>,
    ) -> Result<ReplyEvent> {
        let spoken = updates.borrow().clone();
        let transcript = spoken.text();
        let end = match (spoken.end, self.context.failure.get()) {
            (Some(end), _) if !transcript.is_empty() => end,
            (Some(end), _) if end.has_unheard_sound => return Ok(ReplyEvent::Skipped(Skipped::UnheardAnswer)),
            (None, Some(failure)) => return Err(failure.clone()),
            _ => return Ok(ReplyEvent::Skipped(Skipped::EmptyAnswer)),
        };
        let priority = request.priority(Need::Reply, end.stage);
        let early = early.filter(|early| early.transcript == transcript);
        let mut writing = early.unwrap_or_else(|| self.begin(llm, request, transcript, priority));
        writing.urgency.set(priority);
        // No part of a reply may overtake its answer.
        until(updates.clone(), |spoken| spoken.is_delivered).await;
        while let Some(piece) = writing.pieces.recv().await {
            self.send(updates, round, ReplyEvent::Piece(piece)).await?;
        }
        let mut done = writing.task.await??;
        if let Some(first_token) = done.value.first_token {
            self.context.admission.runtime.metrics.reply_wait_seconds.observe((first_token - end.at).as_secs_f64());
        }
        let timeline = Timeline::of(&spoken.segments);
        for citation in done.value.outcome.citations.iter_mut().filter(|citation| citation.source == ANSWER_SOURCE) {
            citation.said = timeline.find(&citation.span.points);
        }
        Ok(ReplyEvent::Done(Box::new(done)))
    }
}

/// Waits until the condition holds, and returns false if it never will.
async fn until(mut spoken: watch::Receiver<Spoken>, condition: impl FnMut(&Spoken) -> bool) -> bool {
    spoken.wait_for(condition).await.is_ok()
}
