//! One LLM call. It prepares the prompt and the grammar, and then sends the device thread token masks and draft tokens
//! for each step.

use super::{Adapter, Llm, Variant};
use crate::{
    Constraint, Done, Error, Message, Piece, Priority, Provenance, Reservation, Result, Rules, Sampling, Timing,
    config::Limits,
    device::{GenerationJob, Inbox, Job, Lease, Sampled, Shared, Task, step_failed},
    preparation::prepare_unless_live,
    prepare,
};
use sha2::{Digest, Sha256};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::spawn_blocking,
};
use tracing::Span;
use vivad_scheduler::{Owner, Salt};
use vivad_text::{Chat, Guidance, Guide, Memo, Outcome, Reply, ReplyOptions, SamplingParams};

const MAX_SALT_BYTES: usize = 1024;
/// If a grammar's last token masks took longer than this, the next are computed on the low-priority preparation
/// threads, where they yield to live work. A live reply's never are.
const SLOW_GUIDANCE: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct GenerateRequest {
    pub messages: Vec<Message>,
    /// `None` means the default, and an empty name the base model.
    pub adapter: Option<String>,
    pub expected_adapter_digest: Option<String>,
    pub rules: Rules,
    pub sampling: Sampling,
    /// `None` means the rest of the context. With 0 the prompt is only cached.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub think: bool,
    pub max_reasoning_tokens: Option<usize>,
    pub background: bool,
    pub cache_salt: String,
    /// Stands for the caller's API key. Callers share no cached prompt but the config's, whose owner is 0.
    pub cache_owner: u64,
    pub continue_final_message: bool,
    /// Overrides `llm.max_draft_tokens`. Benchmarks set it; no API does.
    pub max_draft_tokens: Option<usize>,
}

impl GenerateRequest {
    /// The host memory to reserve for the request's tokens, and for the automata of its schemas and sources. Those
    /// count only up to their size limits, because a larger request is refused.
    pub(crate) fn reserved_bytes(&self, limits: &Limits) -> usize {
        let constraint = self.rules.constraint.iter().map(|constraint| match constraint {
            Constraint::JsonSchema(text) | Constraint::Regex(text) | Constraint::Lark(text) => text,
        });
        let schemas: usize =
            constraint.chain(self.rules.tools.iter().map(|tool| &tool.parameters)).map(String::len).sum();
        let sources: usize = self.rules.sources.values().map(String::len).sum();
        let automata = 256 * schemas.min(2 * limits.schema_size.0 as usize)
            + 2 * Memo::most_bytes(0, sources.min(limits.sources_size.0 as usize));
        // The prompt lookup index for draft tokens. The context bounds its size.
        let lookup = (16 * self.messages.iter().map(|message| message.content.len()).sum::<usize>()).min(4 << 20);
        (1 << 20) + lookup + 1024 * self.messages.len() + automata
    }

    pub(crate) fn priority(&self) -> Priority {
        if self.background { Priority::Background } else { Priority::Normal }
    }

    /// The approximate memory that the request's own strings take.
    pub(crate) fn text_bytes(&self) -> usize {
        let calls = self.messages.iter().flat_map(|message| &message.tool_calls).map(|call| &call.arguments);
        let tools = self.rules.tools.iter().flat_map(|tool| [&tool.description, &tool.parameters]);
        let texts = self.messages.iter().map(|message| &message.content).chain(calls).chain(tools);
        texts.chain(self.rules.sources.values()).map(|text| 128 + text.len()).sum()
    }

    pub(super) fn chat(&self) -> Chat<'_> {
        let Self { messages, rules, think, continue_final_message, .. } = self;
        let continue_final_message = *continue_final_message;
        Chat { messages, tools: &rules.tools, think: *think, continue_final_message, memo: Some(&rules.memo) }
    }

    /// The prefix cache's salt. Only calls with the same adapter, `cache_salt` and owner share KV blocks.
    pub(super) fn salt(&self, adapter: Option<&Adapter>) -> Result<(Salt, Owner)> {
        if self.cache_salt.len() > MAX_SALT_BYTES {
            let bytes = self.cache_salt.len();
            return Err(Error::Invalid(format!("`cache_salt` has {bytes} bytes, and takes at most {MAX_SALT_BYTES}")));
        }
        let digest = adapter.map_or([0; 32], |adapter| adapter.digest);
        Ok((Sha256::new().chain_update(digest).chain_update(&self.cache_salt).finalize().into(), self.cache_owner))
    }
}

/// How the scheduler treats a generation.
pub struct Treatment {
    pub priority: Priority,
    pub lease: Option<Lease>,
}

#[derive(Debug)]
pub struct Generated {
    pub outcome: Outcome,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The time from the generation's first step to its first token.
    pub prefill: Duration,
    /// The steps in which it sampled.
    pub steps: usize,
}

/// A call that has been accepted. Dropping it, or the future of [`Self::run`], frees its blocks by the next step.
pub struct Generation {
    guide: Box<Guide>,
    prompt: Vec<u32>,
    salt: (Salt, Owner),
    params: SamplingParams,
    adapter: Option<Arc<Adapter>>,
    treatment: Treatment,
    provenance: Provenance,
    timing: Timing,
    inbox: Inbox,
    shared: Arc<Shared>,
    _permit: (Option<OwnedSemaphorePermit>, Reservation),
}

impl Llm {
    pub async fn accept(
        self: Arc<Self>,
        request: GenerateRequest,
        treatment: Treatment,
        shared: Arc<Shared>,
        place: (Option<OwnedSemaphorePermit>, Reservation),
    ) -> Result<Generation> {
        let timing = Timing::start();
        let variant = self.adapters.choose(request.adapter.as_deref())?;
        let provenance =
            Provenance { adapter: variant.name.clone(), adapter_digest: variant.digest(), ..self.provenance.clone() };
        let Variant { adapter, template, .. } = variant;
        if adapter.is_some() {
            Span::current().record("adapter", &provenance.adapter).record("adapter_digest", &provenance.adapter_digest);
        }
        if request.expected_adapter_digest.as_ref().is_some_and(|expected| *expected != provenance.adapter_digest) {
            let now =
                if adapter.is_some() { &provenance.adapter_digest } else { "that of the base model, which is empty" };
            return Err(Error::Precondition(format!(
                "`expected_adapter_digest` does not match; the digest is now {now}"
            )));
        }
        let params = SamplingParams::new(request.sampling, self.language.recommended[usize::from(request.think)])?;
        let is_live = treatment.priority == Priority::Awaited;
        let salt = request.salt(adapter.as_deref())?;
        let build = move || {
            let grammar = self.language.compiler.compile(&request.rules)?;
            let prompt = template.prompt(request.chat(), self.context)?;
            let GenerateRequest { stop, think, max_reasoning_tokens, .. } = request;
            let max_tokens =
                request.max_tokens.unwrap_or(usize::MAX).min(self.max_reply_tokens).min(self.context - prompt.len());
            let options = ReplyOptions { max_tokens, stop, think, max_reasoning_tokens };
            let reply = Reply::new(self.language.compiler.clone(), grammar, options)?;
            let max_draft_tokens = request.max_draft_tokens.unwrap_or(self.max_draft_tokens);
            Ok(Generation {
                guide: Box::new(Guide::new(reply, &params, &prompt, max_draft_tokens)?),
                prompt,
                salt,
                params,
                adapter,
                treatment,
                provenance,
                timing,
                inbox: self.inbox.clone(),
                shared,
                _permit: place,
            })
        };
        prepare_unless_live(is_live, build).await
    }

    pub async fn count_tokens(self: Arc<Self>, request: GenerateRequest) -> Result<usize> {
        const MAX_CONTEXTS: usize = 8;
        prepare(move || {
            self.language.compiler.check_sizes(&request.rules)?;
            let template = self.adapters.choose(request.adapter.as_deref())?.template;
            Ok(template.prompt(request.chat(), MAX_CONTEXTS * self.context)?.len())
        })
        .await
    }
}

impl Generation {
    pub fn prompt_tokens(&self) -> usize {
        self.prompt.len()
    }

    /// Runs the generation, and sends text to `pieces` as it becomes final. While that channel is full, pieces are
    /// merged and decoding goes on.
    pub async fn run(self, pieces: Option<mpsc::Sender<Piece>>) -> Result<Done<Generated>> {
        let Self { mut guide, prompt, salt, params, adapter, treatment, provenance, mut timing, inbox, shared, .. } =
            self;
        let prompt_tokens = prompt.len();
        let priority = treatment.priority;
        let mut link = Link::new(inbox, prompt, salt, adapter, params, treatment);
        let mut tokens = Vec::new();
        // No draft tokens are proposed until the first step has reported what an extra row costs.
        let mut row_cost = f64::INFINITY;
        let mut cached_tokens = 0;
        let mut prefill = None;
        let mut steps = 0;
        let mut guidance_time = Duration::ZERO;
        // Background calls are meant to wait, so they stay out of the latency histograms.
        let latency = (priority != Priority::Background).then(|| shared.metrics.latency(&provenance.adapter));
        loop {
            let has_grammar = guide.reply.has_grammar();
            let next = move || {
                let start = Instant::now();
                (guide.next(&tokens, row_cost), guide, start.elapsed())
            };
            let guidance;
            (guidance, guide, guidance_time) = match has_grammar {
                true if guidance_time > SLOW_GUIDANCE && priority != Priority::Awaited => {
                    prepare(move || Ok(next())).await?
                }
                true => spawn_blocking(next).await?,
                false => next(),
            };
            while let Some((room, piece)) =
                pieces.as_ref().and_then(|pieces| Some((pieces.try_reserve().ok()?, guide.reply.take_piece()?)))
            {
                room.send(piece);
            }
            let Some(guidance) = guidance? else {
                if steps == 0 && guide.reply.has_no_room() {
                    cached_tokens = link.step(guide.reply.any_token()).await?.cached_tokens;
                }
                break;
            };
            let sampled = link.step(guidance).await?;
            if prefill.is_none() {
                prefill = Some(sampled.started.elapsed());
                latency.iter().for_each(|latency| latency.first_token.observe(timing.elapsed().as_secs_f64()));
            }
            timing.add(sampled.started..Instant::now());
            shared.metrics.draft_tokens.inc_by(sampled.draft_tokens as u64);
            shared.metrics.accepted_draft_tokens.inc_by(sampled.accepted_tokens as u64);
            tokens = sampled.tokens;
            row_cost = sampled.draft_row_cost;
            // Tokens that the grammar forces at the start can be cached too, and are not the prompt's.
            cached_tokens = sampled.cached_tokens.min(prompt_tokens);
            steps += 1;
        }
        drop(link);
        let (outcome, mut reply) = spawn_blocking(move || (guide.reply.finish(), guide.reply)).await?;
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
        latency.iter().for_each(|latency| latency.whole_call.observe(timing.elapsed().as_secs_f64()));
        let value = Generated { outcome, prompt_tokens, cached_tokens, prefill: prefill.unwrap_or_default(), steps };
        Ok(Done { value, provenance, timing })
    }
}

/// A generation's channels to and from the device thread. Dropping it ends the job.
pub(super) struct Link {
    /// Held here until the first step submits it.
    job: Option<Job>,
    guidance: mpsc::Sender<Guidance>,
    sampled: mpsc::Receiver<Result<Sampled>>,
    inbox: Inbox,
}

impl Link {
    pub fn new(
        inbox: Inbox,
        prompt: Vec<u32>,
        salt: (Salt, Owner),
        adapter: Option<Arc<Adapter>>,
        params: SamplingParams,
        Treatment { priority, lease }: Treatment,
    ) -> Self {
        let (guidance, guidance_receiver) = mpsc::channel(1);
        let (sampled_sender, sampled) = mpsc::channel(1);
        let mut generation = GenerationJob::new(prompt, salt, adapter, params, guidance_receiver, sampled_sender);
        generation.lease = lease;
        let job = Job { task: Task::Generation(Box::new(generation)), priority, awaited: None };
        Self { job: Some(job), guidance, sampled, inbox }
    }

    /// Waits for the next step in which the generation samples.
    pub async fn step(&mut self, guidance: Guidance) -> Result<Sampled> {
        self.guidance.send(guidance).await.map_err(|_| step_failed())?;
        match self.job.take() {
            Some(job) => self.inbox.submit(vec![job]).await?,
            None => self.inbox.wake(),
        }
        self.sampled.recv().await.ok_or_else(step_failed)?
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.sampled.close();
        self.inbox.wake();
    }
}
