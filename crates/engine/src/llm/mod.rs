//! Chat completion.

mod adapters;
mod generation;
mod kernels;
mod language;
mod watch;

pub use adapters::{Adapter, AdapterInfo, Adapters, Saved};
pub use generation::{GenerateRequest, Generated, Generation};
pub use kernels::{KernelChoice, Trial, TrialRequest, choose_kernels};
pub use watch::watch;

use crate::{Blueprint, Config, Provenance, device::Inbox};
use language::Language;
use vivad_models::llm;
use vivad_ops::Device;

pub struct Llm {
    pub provenance: Provenance,
    pub adapters: Adapters,
    language: Language,
    context: usize,
    max_draft_tokens: usize,
    inbox: Inbox,
}

impl Llm {
    pub fn new(
        blueprint: &Blueprint,
        model: &llm::Config,
        config: &Config,
        context: usize,
        device: &Device,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            provenance: blueprint.provenance(device.target()),
            adapters: Adapters::new(model.clone(), config, device.clone()),
            language: Language::read(blueprint, model, &config.limits)?,
            context,
            max_draft_tokens: config.llm.as_ref().map_or(0, |llm| llm.max_draft_tokens),
            inbox,
        })
    }
}
