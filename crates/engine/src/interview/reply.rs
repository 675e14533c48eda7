//! One reply inside an interview.
//!
//! While the person speaks, the prompt so far is put into the prefix cache. When the answer ends, the reply is an
//! ordinary generation on the finished prompt, which finds all but its tail there. So it is what `Generate` would give,
//! however the text was cut into segments. A memo carries the sources and the tokens from one pass to the next.

use super::{
    Event, Events,
    reporter::send,
    spoken::{Said, Spoken},
};
use crate::{
    Done, Engine, Error, GenerateRequest, Generated, Piece, Priority, Result, Role,
    config::Limits,
    device::Lease,
    llm::{Llm, Treatment},
};
use std::sync::{Arc, OnceLock};
use tokio::sync::{mpsc, oneshot, watch};
use vivad_text::Memo;

/// The name under which the transcript is a source.
const ANSWER_SOURCE: &str = "answer";

pub struct ReplyRequest {
    pub request: GenerateRequest,
    /// Text that follows the transcript in the last message.
    pub after: String,
}

#[derive(Debug)]
pub enum ReplyEvent {
    Piece(Piece),
    /// The finished reply, with the place in the audio of each citation that points into the answer.
    Done {
        done: Box<Done<Generated>>,
        cited: Vec<Option<Said>>,
    },
    Failed(Error),
    Skipped(Skipped),
}

#[derive(Clone, Copy, Debug)]
pub enum Skipped {
    EmptyAnswer,
    /// The answer has no text, but somebody may have spoken.
    UnheardAnswer,
    Cancelled,
    Replaced,
}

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
        request.messages.last_mut().into_iter().for_each(|last| last.content += text);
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

pub struct Reply {
    pub engine: Arc<Engine>,
    pub events: Events,
    pub answer_index: u32,
    pub id: u64,
    pub lease: Lease,
    pub failure: Arc<OnceLock<Error>>,
    /// Whether the stream was within its rate limit when the reply was requested.
    pub is_live: bool,
}

impl Reply {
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
        self.send(last).await.ok();
    }

    async fn send(&self, event: ReplyEvent) -> Result<()> {
        send(&self.events, self.answer_index, Event::Reply { id: self.id, event }).await
    }

    fn treatment(&self, request: &GenerateRequest, is_live: bool) -> Treatment {
        let priority = if is_live && !request.background { Priority::Awaited } else { request.priority() };
        Treatment { priority, lease: Some(self.lease.clone()) }
    }

    /// Gives the reply's last event.
    async fn write(&self, mut request: ReplyRequest, spoken: watch::Receiver<Spoken>) -> Result<ReplyEvent> {
        request.check()?;
        let llm = self.engine.front(Role::Llm, &self.engine.llm)?;
        // All of it is taken now, so that no reply fails for want of memory once its answer has been spoken.
        let _reservation =
            self.engine.host_memory.live().reserve(request.reserved_bytes(&self.engine.config.limits))?;
        request.request.rules.memo = Memo::new();
        let treatment = self.treatment(&request.request, self.is_live);
        self.engine.observe_prompt(self.engine.accept_reply(request.finished(None), treatment).await?.prompt_tokens());

        let whole = self.prefill_ahead(llm, &request, spoken.clone()).await;
        let last = self.generate(&request, whole, spoken.clone()).await;
        delivery(spoken).await;
        last
    }

    async fn generate(
        &self,
        request: &ReplyRequest,
        spoken: Spoken,
        updates: watch::Receiver<Spoken>,
    ) -> Result<ReplyEvent> {
        let transcript = spoken.text();
        let end = match (spoken.end, self.failure.get()) {
            (Some(end), _) if !transcript.is_empty() => end,
            (Some(end), _) if end.has_unheard_sound => return Ok(ReplyEvent::Skipped(Skipped::UnheardAnswer)),
            (None, Some(failure)) => return Err(failure.clone()),
            _ => return Ok(ReplyEvent::Skipped(Skipped::EmptyAnswer)),
        };
        let treatment = self.treatment(&request.request, end.is_live);
        let generation = self.engine.accept_reply(request.finished(Some(&transcript)), treatment).await?;
        let (sender, mut pieces) = mpsc::channel(1);
        let forwarding = async {
            delivery(updates).await;
            while let Some(piece) = pieces.recv().await {
                self.send(ReplyEvent::Piece(piece)).await?;
            }
            Ok(())
        };
        let (done, ()) = tokio::try_join!(generation.run(Some(sender)), forwarding)?;
        if let Some(first_token) = done.timing.started().map(|started| started + done.value.prefill) {
            self.engine.shared.metrics.reply_wait_seconds.observe((first_token - end.at).as_secs_f64());
        }
        let citations = done.value.outcome.citations.iter();
        let cited = citations.map(|one| spoken.find(&one.range).filter(|_| one.source == ANSWER_SOURCE)).collect();
        Ok(ReplyEvent::Done { done: Box::new(done), cited })
    }

    /// Prefills the prompt and each settled segment, until the answer or the stream has ended.
    async fn prefill_ahead(
        &self,
        llm: &Arc<Llm>,
        request: &ReplyRequest,
        mut spoken: watch::Receiver<Spoken>,
    ) -> Spoken {
        loop {
            let so_far = spoken.borrow_and_update().clone();
            if so_far.end.is_some() {
                return so_far;
            }
            let prefilling = async {
                // Errors are ignored here, because the generation itself meets them later and reports them.
                if let Ok(adapter) = llm.adapters.choose(request.request.adapter.as_deref()) {
                    let treatment = Treatment { priority: Priority::Spare, lease: Some(self.lease.clone()) };
                    llm.prefill(request.with_text(&so_far.text()), adapter, treatment, self.is_live).await.ok();
                }
                std::future::pending().await
            };
            if tokio::select! { changed = spoken.changed() => changed.is_err(), never = prefilling => never } {
                return so_far;
            }
        }
    }
}

/// Waits until the caller has been sent the answer, which no part of its reply may overtake, or never will be.
async fn delivery(mut spoken: watch::Receiver<Spoken>) {
    spoken.wait_for(|spoken| spoken.is_delivered).await.ok();
}
