//! Chat completion.

mod adapters;
mod generation;
mod language;
mod prefill;
mod reload;

pub use adapters::{Adapter, AdapterInfo, Adapters, Saved, Set, Variant};
pub use generation::{GenerateRequest, Generated, Generation, Treatment};
pub use prefill::{KeptPrompt, read_prompts};

use crate::{Config, ModelSpec, Provenance, device::Inbox};
use adapters::Base;
use language::Language;
use vivad_models::llm;
use vivad_ops::Device;

pub struct Llm {
    pub provenance: Provenance,
    pub adapters: Adapters,
    /// The config's prompts. A reload holds this lock, so reloads run one at a time.
    pub kept_prompts: tokio::sync::Mutex<Vec<KeptPrompt>>,
    language: Language,
    context: usize,
    max_reply_tokens: usize,
    max_draft_tokens: usize,
    inbox: Inbox,
}

impl Llm {
    pub fn new(
        spec: &ModelSpec,
        model: &llm::Config,
        config: &Config,
        context: usize,
        device: &Device,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let language = Language::read(spec, model, &config.limits)?;
        let base = Base { model: model.clone(), template: language.template.clone(), is_awq: is_awq(spec) };
        Ok(Self {
            provenance: spec.provenance(device.target()),
            adapters: Adapters::new(base, config, device.clone()),
            kept_prompts: Default::default(),
            language,
            context,
            max_reply_tokens: config.limits.reply_tokens.map_or(usize::MAX, usize::from),
            max_draft_tokens: config.llm.as_ref().map_or(0, |llm| llm.max_draft_tokens),
            inbox,
        })
    }
}

/// Whether its GGUF file says that the weights were rescaled for activation-aware quantisation.
fn is_awq(spec: &ModelSpec) -> bool {
    let text = |key: &str| spec.gguf()?.optional::<String>(key).ok()?;
    let mut names = ["general.name", "general.basename", "general.finetune"].into_iter().filter_map(text);
    names.any(|name| name.to_lowercase().contains("awq"))
}
