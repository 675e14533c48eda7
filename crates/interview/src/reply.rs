//! One reply inside an interview.
//!
//! While the person speaks, the prompt so far is put into the prefix cache. When the answer ends, the reply is an
//! ordinary generation on the finished prompt, which finds all but its tail there. So it is what `Generate` would give,
//! however the text was cut into segments. A memo carries the sources and the tokens from one pass to the next.

use crate::{Admission, Event, ReplyEvent, ReplyRequest, Skipped, outbox::Outbox, spoken::Spoken};
use std::sync::{Arc, OnceLock};
use tokio::sync::{mpsc, oneshot, watch};
use vivad_config::{Limits, Role};
use vivad_roles::{Fronts, GenerateRequest, Generation, Lease, Llm};
use vivad_runtime::{Error, Result, Urgency};
use vivad_scheduler::{
    Priority,
    policy::{Need, Stage},
};
use vivad_text::Memo;

/// The name under which the transcript is a source.
const ANSWER_SOURCE: &str = "answer";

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
            Ok(reason) = skipped => ReplyEvent::Skipped(reason),
            last = self.write(request, spoken) => last.unwrap_or_else(ReplyEvent::Failed),
        };
        let status = match &last {
            ReplyEvent::Failed(_) => "failed",
            ReplyEvent::Skipped(_) => "skipped",
            _ => "done",
        };
        tracing::info!(status, "reply");
        self.end(last).await.ok();
    }

    pub async fn end(&self, event: ReplyEvent) -> Result<()> {
        let ReplyAddress { answer_index, id, number } = self.address;
        self.context.outbox.end_reply(answer_index, number, Event::Reply { id, event }).await
    }

    /// Gives the reply's last event.
    async fn write(&self, mut request: ReplyRequest, mut spoken: watch::Receiver<Spoken>) -> Result<ReplyEvent> {
        request.check()?;
        let llm = self.llm().await?;
        let admission = &self.context.admission;
        // All of it is taken now, so that no reply fails for want of memory once its answer has been spoken.
        let _reservation =
            admission.runtime.host_memory.live().reserve(request.reserved_bytes(&admission.runtime.config.limits))?;
        request.request.rules.memo = Memo::new();
        admission.observe_prompt(self.accept(&llm, request.finished(None), self.stage).await?.prompt_tokens());

        self.prefill_until_the_end(&llm, &request, &mut spoken).await;
        let last = self.generate(&llm, &request, spoken.clone()).await;
        delivery(spoken).await;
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

    async fn accept(&self, llm: &Arc<Llm>, request: GenerateRequest, stage: Stage) -> Result<Generation> {
        let is_background = request.priority == Priority::Background;
        let priority = if is_background { Priority::Background } else { Need::Reply.priority(stage) };
        llm.clone().accept(request, Urgency::new(priority), Some(self.context.lease.clone())).await
    }

    /// Prefills the prompt and each settled segment, until the answer or the stream has ended.
    async fn prefill_until_the_end(&self, llm: &Llm, request: &ReplyRequest, spoken: &mut watch::Receiver<Spoken>) {
        while spoken.borrow_and_update().end.is_none() {
            let so_far = request.with_text(&spoken.borrow().text());
            let prefill = async {
                if self.stage != Stage::Flooding {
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
                return;
            }
        }
    }

    async fn generate(
        &self,
        llm: &Arc<Llm>,
        request: &ReplyRequest,
        updates: watch::Receiver<Spoken>,
    ) -> Result<ReplyEvent> {
        let spoken = updates.borrow().clone();
        let transcript = spoken.text();
        let end = match (spoken.end, self.context.failure.get()) {
            (Some(end), _) if !transcript.is_empty() => end,
            (Some(end), _) if end.has_unheard_sound => return Ok(ReplyEvent::Skipped(Skipped::UnheardAnswer)),
            (None, Some(failure)) => return Err(failure.clone()),
            _ => return Ok(ReplyEvent::Skipped(Skipped::EmptyAnswer)),
        };
        let generation = self.accept(llm, request.finished(Some(&transcript)), end.stage).await?;
        let (sender, mut pieces) = mpsc::channel(1);
        let forwarding = async {
            delivery(updates).await;
            while let Some(piece) = pieces.recv().await {
                let event = Event::Reply { id: self.address.id, event: ReplyEvent::Piece(piece) };
                self.context.outbox.send(self.address.answer_index, event).await?;
            }
            Ok(())
        };
        let (done, ()) = tokio::try_join!(generation.run(Some(sender)), forwarding)?;
        if let Some(first_token) = done.value.first_token {
            self.context.admission.runtime.metrics.reply_wait_seconds.observe((first_token - end.at).as_secs_f64());
        }
        let citations = done.value.outcome.citations.iter();
        let cited = citations.map(|one| spoken.find(&one.range).filter(|_| one.source == ANSWER_SOURCE)).collect();
        Ok(ReplyEvent::Done { done: Box::new(done), cited })
    }
}

/// Waits until the caller has been sent the answer, which no part of its reply may overtake, or never will be.
async fn delivery(mut spoken: watch::Receiver<Spoken>) {
    spoken.wait_for(|spoken| spoken.is_delivered).await.ok();
}
