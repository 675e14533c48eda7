//! Reads the prompts that the config lists, which are cached before any call needs them.

use super::request::GenerateRequest;
use anyhow::Context;
use std::path::Path;
use vivad_config::{CachedPrompt, Config};
use vivad_text::{Message, Rules, Tool, parse_json, read_text};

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

fn read_tools(path: &Path) -> anyhow::Result<Vec<Tool>> {
    let json = parse_json(read_text(path)?.as_bytes()).with_context(|| format!("{} is not JSON", path.display()))?;
    let tools = serde_json::from_value(json).ok().and_then(|tools| Tool::list(tools).ok());
    tools.with_context(|| format!("{} is not a list of tools, each with a `name`", path.display()))
}
