//! What a caller asks of the LLM.

use super::{
    adapters::Adapter,
    sequence::{Lease, Prompt},
};
use crate::{Segment, Timeline, joined};
use sha2::{Digest, Sha256};
use std::{collections::HashMap, sync::Arc};
use vivad_config::Limits;
use vivad_runtime::{Error, Result};
use vivad_scheduler::Priority;
use vivad_text::{Chat, Constraint, Memo, Message, Rules, Sampling};

const MAX_SALT_BYTES: usize = 1024;

#[derive(Clone, Default)]
pub struct GenerateRequest {
    pub messages: Vec<Message>,
    /// `None` means the default, and an empty name the base model.
    pub adapter: Option<String>,
    pub expected_adapter_digest: Option<String>,
    pub rules: Rules,
    /// For each source that is a transcript.
    pub timelines: HashMap<String, Arc<Timeline>>,
    pub sampling: Sampling,
    /// `None` means the rest of the context. With 0 the prompt is only cached.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub think: bool,
    pub max_reasoning_tokens: Option<usize>,
    pub logprobs: bool,
    pub priority: Priority,
    pub cache_salt: String,
    /// Stands for the caller's API key. Callers share no cached prompt but the config's, whose owner is 0.
    pub cache_owner: u64,
    pub continue_final_message: bool,
    /// Overrides `llm.max_draft_tokens`. Benchmarks set it; no API does.
    pub max_draft_tokens: Option<usize>,
}

impl GenerateRequest {
    /// Adds a source whose citations have times. `text` may be empty, since the segments give it.
    pub fn add_transcript(&mut self, name: String, text: &str, segments: &[Segment]) -> Result<()> {
        let whole = joined(segments);
        let shown = &name[..name.floor_char_boundary(64)];
        if !text.is_empty() && text != whole {
            let complaint =
                "its `text` is not that of its `segments`, which hold the times; over HTTP, `verbose_json` has those";
            return Err(Error::Invalid(format!("the source `{shown}` is not a whole transcript: {complaint}")));
        }
        if self.rules.sources.insert(name.clone(), whole).is_some() {
            return Err(Error::Invalid(format!("two sources are named `{shown}`")));
        }
        self.timelines.insert(name, Timeline::of(segments).into());
        Ok(())
    }

    /// The host memory to reserve for the request's tokens, and for the automata of its schemas and sources. Those
    /// count only up to their size limits, because a larger request is refused.
    pub fn reserved_bytes(&self, limits: &Limits) -> usize {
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

    /// The approximate memory that the request's own strings take.
    pub fn text_bytes(&self) -> usize {
        let calls = self.messages.iter().flat_map(|message| &message.tool_calls).map(|call| &call.arguments);
        let tools = self.rules.tools.iter().flat_map(|tool| [&tool.description, &tool.parameters]);
        let texts = self.messages.iter().map(|message| &message.content).chain(calls).chain(tools);
        let timelines: usize = self.timelines.values().map(|timeline| timeline.bytes()).sum();
        timelines + texts.chain(self.rules.sources.values()).map(|text| 128 + text.len()).sum::<usize>()
    }

    pub(super) fn chat(&self) -> Chat<'_> {
        let Self { messages, rules, think, continue_final_message, .. } = self;
        let continue_final_message = *continue_final_message;
        Chat { messages, tools: &rules.tools, think: *think, continue_final_message, memo: Some(&rules.memo) }
    }

    /// Its prompt, still without tokens. Only calls with the same adapter, `cache_salt` and owner share KV blocks.
    pub(super) fn prompt(&self, adapter: Option<Arc<Adapter>>, lease: Option<Lease>) -> Result<Prompt> {
        if self.cache_salt.len() > MAX_SALT_BYTES {
            let bytes = self.cache_salt.len();
            return Err(Error::Invalid(format!("`cache_salt` has {bytes} bytes, and takes at most {MAX_SALT_BYTES}")));
        }
        let digest = adapter.as_ref().map_or([0; 32], |adapter| adapter.digest);
        let salt = Sha256::new().chain_update(digest).chain_update(&self.cache_salt).finalize().into();
        Ok(Prompt { tokens: Vec::new(), salt, owner: self.cache_owner, adapter, lease })
    }
}
