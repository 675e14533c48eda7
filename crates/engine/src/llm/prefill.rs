//! Puts a prompt into the prefix cache before any call needs it.

use super::{GenerateRequest, Llm, Treatment, Variant, adapters::Set, generation::Link};
use crate::{
    Config, Engine, Message, Priority, Result, Rules, Sampling, Tool, config::CachedPrompt, device::Lease, parse_json,
    preparation::prepare_unless_live, read_text,
};
use anyhow::Context;
use serde_json::Value;
use std::{path::Path, sync::atomic::Ordering::Relaxed, time::Duration};
use vivad_scheduler::BLOCK_TOKENS;
use vivad_text::SamplingParams;

/// One of the config's prompts. Its KV blocks are evicted last while it lives.
#[derive(Clone)]
pub struct KeptPrompt {
    request: GenerateRequest,
    variant: Variant,
    lease: Lease,
}

impl Engine {
    /// Caches the config's prompts again after their blocks may have been lost, once the cache has room. Never returns.
    pub(crate) async fn keep_prompts(&self) {
        let mut lost_before = self.shared.lost_leased_blocks.load(Relaxed);
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let lost = self.shared.lost_leased_blocks.load(Relaxed);
            let has_room = 2 * self.shared.kv_blocks_used.load(Relaxed) <= self.shared.kv_blocks.load(Relaxed);
            let Some(llm) = self.llm.get().filter(|_| lost != lost_before && has_room) else { continue };
            if !self.is_serving(Some(crate::Role::Llm)) {
                continue;
            }
            let prompts = llm.kept_prompts.lock().await.clone();
            for prompt in &prompts {
                llm.cache(prompt, Priority::Background).await.ok();
            }
            // Read afterwards, so that prompts which do not all fit do not evict one another without end.
            lost_before = self.shared.lost_leased_blocks.load(Relaxed);
        }
    }
}

impl Llm {
    /// Prefills the prompt's full KV blocks, up to the end of its last message, which may still grow.
    pub async fn prefill(
        &self,
        request: GenerateRequest,
        Variant { adapter, template, .. }: Variant,
        treatment: Treatment,
        is_live: bool,
    ) -> Result<()> {
        let salt = request.salt(adapter.as_deref())?;
        let context = self.context;
        let tokenize = move || Ok(template.unfinished_prompt(request.chat(), context)?);
        let mut prompt = prepare_unless_live(is_live, tokenize).await?;
        // The last token may yet merge with what follows it, so it stands in a block of its own, which is never cached.
        let whole_blocks = (prompt.len() - 1) / BLOCK_TOKENS;
        if whole_blocks > 0 {
            prompt.truncate(whole_blocks * BLOCK_TOKENS + 1);
            let params =
                SamplingParams::new(Sampling { temperature: Some(0.0), ..Sampling::default() }, Sampling::default())?;
            let mut link = Link::new(self.inbox.clone(), prompt, salt, adapter, params, treatment);
            link.step(self.language.compiler.any_token()).await?;
        }
        Ok(())
    }

    async fn cache(&self, prompt: &KeptPrompt, priority: Priority) -> Result<()> {
        let KeptPrompt { request, variant, lease } = prompt.clone();
        self.prefill(request, variant, Treatment { priority, lease: Some(lease) }, false).await
    }

    /// Prefills the config's prompts for the adapters of `set`.
    pub async fn cache_prompts(&self, requests: Vec<GenerateRequest>, set: &Set) -> anyhow::Result<Vec<KeptPrompt>> {
        let mut kept = Vec::new();
        for (index, request) in requests.into_iter().enumerate() {
            let key = || format!("`llm.prompts[{index}]`");
            let variant = set.choose(request.adapter.as_deref()).with_context(key)?;
            let prompt = KeptPrompt { request, variant, lease: Lease::new() };
            self.cache(&prompt, Priority::Normal).await.with_context(key)?;
            kept.push(prompt);
        }
        Ok(kept)
    }
}

/// Reads the config's prompts, each as a conversation whose first user message is still empty. This blocks.
pub fn read_prompts(config: &Config) -> anyhow::Result<Vec<GenerateRequest>> {
    let read = |CachedPrompt { system, tools, adapter, cache_salt }: &CachedPrompt| {
        let content = read_text(&config.folder().join(system))?.replace("\r\n", "\n");
        let message = |role: &str, content| Message { role: role.into(), content, ..Message::default() };
        let tools = tools.as_ref().map(|path| read_tools(&config.folder().join(path))).transpose()?;
        anyhow::Ok(GenerateRequest {
            messages: vec![message("system", content), message("user", String::new())],
            adapter: adapter.clone(),
            rules: Rules { tools: tools.unwrap_or_default(), ..Rules::default() },
            cache_salt: cache_salt.clone(),
            ..GenerateRequest::default()
        })
    };
    let prompts = config.llm.iter().flat_map(|llm| &llm.prompts).enumerate();
    prompts.map(|(index, prompt)| read(prompt).with_context(|| format!("`llm.prompts[{index}]`"))).collect()
}

/// A list of tools, each plain or in OpenAI's form.
fn read_tools(path: &Path) -> anyhow::Result<Vec<Tool>> {
    let tool = |entry: &Value| {
        let function = entry.get("function").unwrap_or(entry);
        Some(Tool {
            name: function["name"].as_str()?.into(),
            description: function["description"].as_str().unwrap_or_default().into(),
            parameters: function.get("parameters").map(Value::to_string).unwrap_or_default(),
        })
    };
    let json = parse_json(read_text(path)?.as_bytes()).with_context(|| format!("{} is not JSON", path.display()))?;
    let tools = json.as_array().and_then(|entries| entries.iter().map(tool).collect());
    tools.with_context(|| format!("{} is not a list of tools, each with a `name`", path.display()))
}
