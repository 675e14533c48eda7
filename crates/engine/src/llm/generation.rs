//! One call: its prompt and grammar are prepared, and then it guides the device from token to token.

use super::{Adapter, Llm};
use crate::{
    Constraint, Done, Error, Held, Message, Piece, Priority, Provenance, Result, Rules, Sampling, Timing,
    config::Limits,
    device::{GenerationJob, Inbox, Job, Sampled, Shared, Task, step_failed},
    role::prepare,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::spawn_blocking,
};
use tracing::Span;
use vivad_text::{Guidance, Outcome, Reply, ReplyOptions, Sampler};

const DEFAULT_MAX_TOKENS: usize = 1024;

#[derive(Clone, Default)]
pub struct GenerateRequest {
    pub messages: Vec<Message>,
    /// `None` means the default, and an empty name the base model.
    pub adapter: Option<String>,
    pub expected_adapter_digest: Option<String>,
    pub rules: Rules,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub think: bool,
    pub max_reasoning_tokens: Option<usize>,
    pub background: bool,
}

impl GenerateRequest {
    /// An allowance for its tokens, and for the automata of its schemas and sources. Past a limit, it is refused.
    pub(crate) fn held_bytes(&self, limits: &Limits) -> usize {
        let constraint = self.rules.constraint.iter().map(|constraint| match constraint {
            Constraint::JsonSchema(text) | Constraint::Regex(text) | Constraint::Lark(text) => text,
        });
        let texts =
            constraint.chain(self.rules.tools.iter().map(|tool| &tool.parameters)).chain(self.rules.sources.values());
        let most = limits.schema_size.0.saturating_add(limits.sources_size.0) as usize;
        (1 << 20) + 256 * texts.map(String::len).sum::<usize>().min(most)
    }
}

#[derive(Debug)]
pub struct Generated {
    pub outcome: Outcome,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// From its first step to its first token.
    pub prefill: Duration,
}

/// A call that has been accepted. Dropping it, or the future of [`Self::run`], frees its blocks by the next step.
pub struct Generation {
    reply: Box<Reply>,
    prompt: Vec<u32>,
    max_tokens: usize,
    sampler: Sampler,
    adapter: Option<Arc<Adapter>>,
    priority: Priority,
    provenance: Provenance,
    timing: Timing,
    inbox: Inbox,
    shared: Arc<Shared>,
    _place: (OwnedSemaphorePermit, Held),
}

impl Llm {
    pub async fn accept(
        self: Arc<Self>,
        request: GenerateRequest,
        shared: Arc<Shared>,
        place: (OwnedSemaphorePermit, Held),
    ) -> Result<Generation> {
        let (timing, mut provenance) = (Timing::start(), self.provenance.clone());
        let adapter = self.adapters.choose(request.adapter.as_deref())?.map(|(name, adapter)| {
            (provenance.adapter, provenance.adapter_digest) = (name, adapter.digest_text());
            Span::current().record("adapter", &provenance.adapter).record("adapter_digest", &provenance.adapter_digest);
            adapter
        });
        if request.expected_adapter_digest.as_ref().is_some_and(|expected| *expected != provenance.adapter_digest) {
            let now =
                if adapter.is_some() { &provenance.adapter_digest } else { "that of the base model, which is empty" };
            return Err(Error::Precondition(format!(
                "`expected_adapter_digest` does not match; the digest is now {now}"
            )));
        }
        let sampler = Sampler::new(request.sampling, self.language.recommended[usize::from(request.think)])?;
        let priority = if request.background { Priority::Background } else { Priority::Normal };
        prepare(move || {
            let GenerateRequest { messages, rules, stop, think, max_reasoning_tokens, .. } = request;
            let grammar = self.language.compiler.compile(&rules)?;
            let prompt = self.language.template.prompt(&messages, &rules.tools, think, self.context)?;
            let max_tokens = request.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(self.context - prompt.len());
            let options = ReplyOptions { max_tokens, stop, think, max_reasoning_tokens };
            let (reply, inbox) =
                (Box::new(Reply::new(self.language.compiler.clone(), grammar, options)?), self.inbox.clone());
            Ok(Generation {
                reply,
                prompt,
                max_tokens,
                sampler,
                adapter,
                priority,
                provenance,
                timing,
                inbox,
                shared,
                _place: place,
            })
        })
        .await
    }
}

impl Generation {
    /// Text goes to `pieces` as it becomes final. While that channel is full, it is merged and nothing waits.
    pub async fn run(self, pieces: Option<mpsc::Sender<Piece>>) -> Result<Done<Generated>> {
        let Self { mut reply, prompt, sampler, adapter, priority, provenance, mut timing, inbox, shared, .. } = self;
        let (prompt_tokens, mut cached_tokens, mut prefill) = (prompt.len(), 0, None);
        let ((guide, guidance), (sampled, tokens)) = (mpsc::channel(4), mpsc::channel(1));
        let limit = prompt_tokens + self.max_tokens;
        let job = GenerationJob { prompt, limit, adapter, sampler, guidance, sampled, mask: None, logits: None };
        let mut job = Some(Job { task: Task::Generation(Box::new(job)), priority, awaited: None });
        let (mut link, mut token) = (Link { tokens, inbox }, None);
        loop {
            let guidance;
            (guidance, reply) = match reply.has_grammar() {
                true => spawn_blocking(move || (next_guidance(&mut reply, token), reply)).await?,
                false => (next_guidance(&mut reply, token), reply),
            };
            while let Some((room, piece)) =
                pieces.as_ref().and_then(|pieces| Some((pieces.try_reserve().ok()?, reply.take_piece()?)))
            {
                room.send(piece);
            }
            let Some(guidance) = guidance? else { break };
            for guidance in guidance {
                guide.send(guidance).await.map_err(|_| step_failed())?;
            }
            match job.take() {
                Some(job) => link.inbox.submit(vec![job]).await?,
                None => link.inbox.wake(),
            }
            let sampled = link.tokens.recv().await.ok_or_else(step_failed)??;
            prefill.get_or_insert_with(|| sampled.started.elapsed());
            timing.add(sampled.started..Instant::now());
            (token, cached_tokens) = (Some(sampled.token), sampled.cached_tokens);
        }
        drop((link, job));
        let (outcome, mut reply) = spawn_blocking(move || (reply.finish(), reply)).await?;
        while let Some((pieces, piece)) = pieces.as_ref().zip(reply.take_piece()) {
            pieces.send(piece).await.ok();
        }
        for (field, counter, count) in [
            ("prompt_tokens", &shared.metrics.prompt_tokens, prompt_tokens),
            ("cached_tokens", &shared.metrics.cached_tokens, cached_tokens),
            ("completion_tokens", &shared.metrics.completion_tokens, outcome.tokens),
        ] {
            counter.inc_by(count as u64);
            Span::current().record(field, count);
        }
        let value = Generated { outcome, prompt_tokens, cached_tokens, prefill: prefill.unwrap_or_default() };
        Ok(Done { value, provenance, timing })
    }
}

/// Any forced tokens and then the next mask, or `None` if the reply ends without another choice.
fn next_guidance(reply: &mut Reply, token: Option<u32>) -> Result<Option<Vec<Guidance>>> {
    token.map_or(Ok(()), |token| reply.accept(token))?;
    let mut forced = Vec::new();
    loop {
        match reply.guidance()? {
            None => return Ok(None),
            Some(Guidance::Force(tokens)) => forced.extend(tokens),
            Some(sample) => {
                return Ok(Some(
                    (!forced.is_empty()).then_some(Guidance::Force(forced)).into_iter().chain([sample]).collect(),
                ));
            }
        }
    }
}

struct Link {
    tokens: mpsc::Receiver<Result<Sampled>>,
    inbox: Inbox,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.tokens.close();
        self.inbox.wake();
    }
}
