//! Puts a prompt into the prefix cache before any call needs it.

use super::{Adapter, GenerateRequest, Llm, Treatment, adapters::Set, generation::Link};
use crate::{
    Config, Message, Priority, Result, Rules, Sampling, Tool, config::CachedPrompt, device::Lease, parse_json,
    preparation::prepare_unless_live, read_text,
};
use anyhow::Context;
use serde_json::Value;
use std::{path::Path, sync::Arc};
use vivad_scheduler::BLOCK_TOKENS;
use vivad_text::SamplingParams;

impl Llm {
    /// Prefills the prompt's full KV blocks, up to the end of its last message, which may still grow.
    pub async fn prefill(
        self: &Arc<Self>,
        request: GenerateRequest,
        adapter: Option<Arc<Adapter>>,
        treatment: Treatment,
        is_live: bool,
    ) -> Result<()> {
        let salt = request.salt(adapter.as_deref())?;
        let this = self.clone();
        let tokenize = move || Ok(this.language.template.unfinished_prompt(request.chat(), this.context)?);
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

    /// Prefills the config's prompts for the adapters of `set`. Their KV blocks are evicted last while the leases live.
    pub async fn cache_prompts(
        self: &Arc<Self>,
        prompts: Vec<GenerateRequest>,
        set: &Set,
    ) -> anyhow::Result<Vec<Lease>> {
        let mut leases = Vec::new();
        for (index, prompt) in prompts.into_iter().enumerate() {
            let lease = Lease::new();
            let caching = async {
                let adapter = set.choose(prompt.adapter.as_deref())?.map(|(_, adapter)| adapter);
                let treatment = Treatment { priority: Priority::Normal, lease: Some(lease.clone()) };
                self.prefill(prompt, adapter, treatment, false).await
            };
            caching.await.with_context(|| format!("`llm.prompts[{index}]`"))?;
            leases.push(lease);
        }
        Ok(leases)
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
