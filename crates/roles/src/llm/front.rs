//! The LLM role's front: it checks a request, and turns it into a prompt and a grammar.

use super::{
    adapters::{AdapterInfo, Adapters, Set, Variant},
    generation::Generation,
    language::Language,
    prompts::read_prompts,
    request::GenerateRequest,
    sequence::{Lease, ReplySettings, Sequence},
};
use crate::Front;
use anyhow::Context;
use futures::{FutureExt, future::BoxFuture};
use std::{sync::Arc, time::Duration};
use tokio::{runtime::Handle, task::spawn_blocking};
use tracing::Span;
use vivad_config::{Config, Role};
use vivad_runtime::{Error, Inbox, Job, Provenance, Reservation, Result, Timing, Urgency, prepare, prepare_at};
use vivad_scheduler::{BLOCK_TOKENS, Priority};
use vivad_text::{Guide, Reply, ReplyOptions, SamplingParams};

pub struct Llm {
    pub(super) provenance: Provenance,
    pub(super) adapters: Adapters,
    pub(super) language: Language,
    pub(super) context: usize,
    pub(super) inbox: Inbox,
    /// The config's prompts. A reload holds this lock, so reloads run one at a time.
    pub(super) kept_prompts: tokio::sync::Mutex<Vec<KeptPrompt>>,
}

/// One of the config's prompts. Its KV blocks are evicted last while it lives.
#[derive(Clone)]
pub struct KeptPrompt {
    request: GenerateRequest,
    variant: Variant,
    lease: Lease,
}

impl Front for Llm {
    fn role() -> Role {
        Role::Llm
    }

    fn start(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        async {
            let config = self.inbox.runtime.config.clone();
            let prompts = spawn_blocking(move || read_prompts(&config)).await??;
            *self.kept_prompts.lock().await = self.cache_prompts(prompts, &self.adapters.serving()).await?;
            Ok(())
        }
        .boxed()
    }
}

impl Llm {
    /// Accepts a generation. An invalid request fails here, before any token is generated.
    pub async fn generate(self: Arc<Self>, request: GenerateRequest) -> Result<Generation> {
        let reservation = self.reserve(&request)?;
        let urgency = Urgency::new(request.priority);
        let mut generation = self.accept(request, urgency, None).await?;
        generation.permits.1 = Some(reservation);
        Ok(generation)
    }

    fn reserve(&self, request: &GenerateRequest) -> Result<Reservation> {
        self.inbox.runtime.host_memory.reserve(request.reserved_bytes(&self.inbox.runtime.config.limits))
    }

    /// The same for a caller that has reserved the request's memory itself.
    pub async fn accept(
        self: Arc<Self>,
        request: GenerateRequest,
        urgency: Urgency,
        lease: Option<Lease>,
    ) -> Result<Generation> {
        let timing = Timing::start();
        let priority = urgency.priority();
        // Live replies take no permit: admission already bounds them, and other calls must not crowd them out.
        let is_live = priority.is_for_an_interview();
        let permit = if is_live { None } else { Some(self.inbox.permit()?) };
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
        let runtime = self.inbox.runtime.clone();
        let settings = ReplySettings {
            params: SamplingParams::new(request.sampling, self.language.recommended[usize::from(request.think)])?,
            logprobs: request.logprobs,
            is_live,
            // Background calls are meant to wait, so they stay out of the latency histograms.
            latency: (priority < Priority::Spare)
                .then(|| (runtime.metrics.latency(&provenance.adapter), timing.arrived())),
            inbox: self.inbox.clone(),
            tokio: Handle::current(),
        };
        let mut prompt = request.prompt(adapter, lease)?;
        let build = move || {
            let Config { limits, llm, .. } = &*runtime.config;
            let grammar = self.language.compiler.compile(&request.rules)?;
            prompt.tokens = template.prompt(request.chat(), self.context)?;
            let GenerateRequest { stop, think, max_reasoning_tokens, logprobs, timelines, .. } = request;
            let room = (self.context - prompt.tokens.len()).min(limits.reply_tokens.map_or(usize::MAX, usize::from));
            let max_tokens = request.max_tokens.unwrap_or(room).min(room);
            let options = ReplyOptions { max_tokens, stop, think, max_reasoning_tokens, logprobs };
            let reply = Reply::new(self.language.compiler.clone(), grammar, options)?;
            let max_draft_tokens = request.max_draft_tokens.or(llm.as_ref().map(|llm| llm.max_draft_tokens));
            let guide = Guide::new(reply, &settings.params, &prompt.tokens, max_draft_tokens.unwrap_or(0))?;
            Ok(Generation { guide, prompt, settings, urgency, provenance, timing, timelines, permits: (permit, None) })
        };
        prepare_at(priority, build).await
    }

    /// Counts the tokens of the request's prompt, which may be several times as long as the context.
    pub async fn count_tokens(self: Arc<Self>, request: GenerateRequest) -> Result<usize> {
        const MAX_CONTEXTS: usize = 8;
        let _permits = (self.inbox.permit()?, self.reserve(&request)?);
        prepare(move || {
            self.language.compiler.check_sizes(&request.rules)?;
            let template = self.adapters.choose(request.adapter.as_deref())?.template;
            Ok(template.prompt(request.chat(), MAX_CONTEXTS * self.context)?.len())
        })
        .await
    }

    pub fn adapters(&self) -> Vec<AdapterInfo> {
        self.adapters.list()
    }

    /// Prefills the prompt's full KV blocks, up to the end of its last message, which may still grow.
    pub async fn prefill(&self, request: GenerateRequest, lease: Lease, priority: Priority) -> Result<()> {
        let variant = self.adapters.choose(request.adapter.as_deref())?;
        self.cache(KeptPrompt { request, variant, lease }, priority).await
    }

    async fn cache(&self, KeptPrompt { request, variant, lease }: KeptPrompt, priority: Priority) -> Result<()> {
        let mut prompt = request.prompt(variant.adapter, Some(lease))?;
        let context = self.context;
        prompt.tokens =
            prepare_at(priority, move || Ok(variant.template.unfinished_prompt(request.chat(), context)?)).await?;
        // The last token may yet merge with what follows it, so it stands in a block of its own, which is never cached.
        let whole_blocks = (prompt.tokens.len() - 1) / BLOCK_TOKENS;
        if whole_blocks > 0 {
            prompt.tokens.truncate(whole_blocks * BLOCK_TOKENS + 1);
            let (sequence, pending) = Sequence::prefill(prompt);
            self.inbox.submit(vec![Job::new(sequence, &Urgency::new(priority))]).await?;
            pending.wait().await?;
        }
        Ok(())
    }

    /// Prefills the config's prompts for the adapters of `set`.
    async fn cache_prompts(&self, requests: Vec<GenerateRequest>, set: &Set) -> anyhow::Result<Vec<KeptPrompt>> {
        let mut kept = Vec::new();
        for (index, request) in requests.into_iter().enumerate() {
            let key = || format!("`llm.prompts[{index}]`");
            let variant = set.choose(request.adapter.as_deref()).with_context(key)?;
            let prompt = KeptPrompt { request, variant, lease: Lease::default() };
            self.cache(prompt.clone(), Priority::Normal).await.with_context(key)?;
            kept.push(prompt);
        }
        Ok(kept)
    }

    /// Applies a config's adapters, default adapter and prompts, all or nothing.
    pub async fn reload(self: &Arc<Self>, saved: Config) -> anyhow::Result<()> {
        let mut kept_prompts = self.kept_prompts.lock().await;
        let this = self.clone();
        let load = move || anyhow::Ok((this.adapters.load_set(&saved)?, read_prompts(&saved)?));
        let (set, prompts) = spawn_blocking(load).await??;
        // The old adapters serve until the prompts are prefilled, so that no call misses the prefix cache.
        *kept_prompts = self.cache_prompts(prompts, &set).await?;
        self.adapters.serve(set);
        Ok(())
    }

    /// Caches the config's prompts again after their blocks may have been lost, once the cache has room. Never returns.
    pub async fn keep_prompts(&self) {
        let runtime = &self.inbox.runtime;
        let mut lost_before = runtime.scheduler().lost_leased_blocks;
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let now = runtime.scheduler();
            let is_failing = runtime.health.roles.borrow().failing.contains(&Role::Llm);
            let has_room = 2 * now.kv_blocks_used <= now.kv_blocks;
            if now.lost_leased_blocks != lost_before && has_room && !is_failing && !runtime.stopping.is_cancelled() {
                let prompts = self.kept_prompts.lock().await.clone();
                for prompt in prompts {
                    self.cache(prompt, Priority::Background).await.ok();
                }
                // Read afterwards, so that prompts which do not all fit do not evict one another without end.
                lost_before = runtime.scheduler().lost_leased_blocks;
            }
        }
    }
}
