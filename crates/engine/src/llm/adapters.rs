//! The LoRA adapters that are being served. A set never changes: a reload builds another and swaps it in.

use super::language::read_template;
use crate::{Config, Error, Files, Progress, Result, config::AdapterSource};
use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
    time::{Duration, Instant},
};
use vivad_models::{Checkpoint, llm};
use vivad_ops::{Device, Lora};

pub const FILES: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];
/// How long a reload waits for calls that still run on replaced adapters to give their slots up.
const SLOT_TIMEOUT: Duration = Duration::from_secs(120);
const AWQ_WARNING: &str = "the LLM's GGUF file was rescaled for AWQ, so adapters that were trained on the original weights \
                           answer worse on it; set `llm.model` to a plain conversion, such as unsloth/Qwen3-8B-GGUF";

pub struct Adapter {
    /// SHA-256 of its config and its weights.
    pub digest: [u8; 32],
    pub weights: Lora,
}

impl Adapter {
    pub fn digest_text(&self) -> String {
        crate::hex(&self.digest)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdapterInfo {
    pub name: String,
    pub digest: String,
    pub is_default: bool,
}

#[derive(Clone, Default)]
pub struct Set {
    named: BTreeMap<String, Arc<Adapter>>,
    default: String,
    warnings: Vec<String>,
}

impl Set {
    /// Looks up an adapter, or the default one if `name` is `None`. A result of `None` means the base model.
    pub fn choose(&self, name: Option<&str>) -> Result<Option<(String, Arc<Adapter>)>> {
        let name = name.unwrap_or(&self.default);
        match self.named.get(name) {
            None if !name.is_empty() => {
                let name: String = name.chars().take(100).collect();
                let known: Vec<_> = self.named.keys().collect();
                Err(Error::NotFound(format!(
                    "there is no adapter `{name}`; the known ones are {known:?}, and \"\" is the base model"
                )))
            }
            adapter => Ok(adapter.map(|adapter| (name.into(), adapter.clone()))),
        }
    }
}

/// The model that adapters are applied to.
pub struct Base {
    pub model: llm::Config,
    pub template: String,
    pub is_awq: bool,
}

pub struct Adapters {
    base: Base,
    slots: usize,
    max_rank: usize,
    device: Device,
    serving: Mutex<Set>,
    /// Every adapter that may still take a slot.
    loaded: Mutex<Vec<Weak<Adapter>>>,
}

/// An adapter's files, read once, so that its digest is that of the very bytes that are loaded.
pub struct Saved {
    digest: [u8; 32],
    config: llm::AdapterConfig,
    weights: Checkpoint,
    /// The chat template that was saved beside it.
    template: Option<String>,
}

impl Saved {
    pub fn read(source: &AdapterSource, base: &Path, progress: Option<Progress>) -> anyhow::Result<Self> {
        let files = Files::open(source.location(), base, progress)?;
        let text = crate::read_text(&files.path(FILES[0])?)?;
        let config =
            serde_json::from_str(&text).with_context(|| format!("{} is incomplete, or not PEFT's", FILES[0]))?;
        let path: PathBuf =
            files.find(FILES[1])?.map_or_else(|| files.find(FILES[2])?.map_or_else(|| files.path(FILES[1]), Ok), Ok)?;
        let bytes = std::fs::read(&path)?;
        let digest = Sha256::new().chain_update(Sha256::digest(&text)).chain_update(&bytes).finalize().into();
        let weights = match path.ends_with(FILES[1]) {
            true => Checkpoint::from_safetensors(bytes.into())
                .with_context(|| format!("{} is damaged or half-written", FILES[1]))?,
            false => Checkpoint::open(&[&path]).and_then(|weights| {
                ensure!(std::fs::read(&path)? == bytes, "{} changed while it was read", FILES[2]);
                Ok(weights)
            })?,
        };
        // The template is read only for a warning, so an unreadable one is no reason to refuse the adapter.
        Ok(Self { digest, config, weights, template: read_template(&files).unwrap_or_default() })
    }
}

impl Adapters {
    pub fn new(base: Base, config: &Config, device: Device) -> Self {
        let (slots, max_rank) = config.llm.as_ref().map_or((0, 0), |llm| (llm.adapter_slots, llm.max_adapter_rank));
        Self { base, slots, max_rank, device, serving: Mutex::default(), loaded: Mutex::default() }
    }

    fn serving(&self) -> std::sync::MutexGuard<'_, Set> {
        self.serving.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn list(&self) -> Vec<AdapterInfo> {
        let set = self.serving();
        let info = |(name, adapter): (&String, &Arc<Adapter>)| AdapterInfo {
            name: name.clone(),
            digest: adapter.digest_text(),
            is_default: *name == set.default,
        };
        set.named.iter().map(info).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.serving().warnings.clone()
    }

    /// The memory that is planned for adapters and that none holds yet.
    pub fn unused_bytes(&self) -> u64 {
        let digests: BTreeMap<_, _> =
            self.serving().named.values().map(|one| (one.digest, one.weights.bytes())).collect();
        let planned =
            self.slots.saturating_mul(self.base.model.adapter_bytes(self.max_rank.min(1 << 20), self.device.target()));
        planned.saturating_sub(digests.values().sum()) as u64
    }

    pub fn choose(&self, name: Option<&str>) -> Result<Option<(String, Arc<Adapter>)>> {
        self.serving().choose(name)
    }

    pub fn serve(&self, set: Set) {
        *self.serving() = set;
    }

    /// Loads the config's adapters beside those being served. This blocks.
    pub fn load_set(&self, config: &Config, progress: &Progress) -> anyhow::Result<Set> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let table = config.llm.as_ref().context("the config has no [llm] table")?;
        let in_use: BTreeSet<_> = self.serving().named.values().map(|adapter| adapter.digest).collect();
        let mut needed = in_use.clone();
        let mut set = Set { default: table.default_adapter.clone().unwrap_or_default(), ..Set::default() };
        for (name, source) in &table.adapters {
            let mut load = || {
                let saved = Saved::read(source, config.folder(), Some(progress.clone()))?;
                needed.insert(saved.digest);
                if saved.template.as_ref().is_some_and(|own| own.trim() != self.base.template.trim()) {
                    set.warnings.push(format!(
                        "adapter `{name}` was saved with another chat template than the base model's, which is the one in \
                         use; if it was trained with its own `chat_template.jinja`, it sees other prompts here"
                    ));
                }
                ensure!(
                    needed.len() <= self.slots,
                    "with the {} being served it needs {} slots, and `llm.adapter_slots` is {}; switch fewer at a time, or restart with more",
                    in_use.len(),
                    needed.len(),
                    self.slots
                );
                self.load(saved, &mut loaded)
            };
            let adapter = load().with_context(|| format!("adapter `{name}`"))?;
            set.named.insert(name.clone(), adapter);
        }
        set.warnings.extend((self.base.is_awq && !set.named.is_empty()).then(|| AWQ_WARNING.into()));
        Ok(set)
    }

    fn load(&self, saved: Saved, loaded: &mut Vec<Weak<Adapter>>) -> anyhow::Result<Arc<Adapter>> {
        if let Some(same) = loaded.iter().filter_map(Weak::upgrade).find(|adapter| adapter.digest == saved.digest) {
            return Ok(same);
        }
        let start = Instant::now();
        loop {
            loaded.retain(|adapter| adapter.strong_count() > 0);
            if loaded.len() < self.slots {
                break;
            }
            ensure!(
                start.elapsed() < SLOT_TIMEOUT,
                "running calls still hold all {} `llm.adapter_slots`; reload again later",
                self.slots
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        let weights = llm::load_adapter(&saved.config, &saved.weights, &self.base.model, self.max_rank, &self.device)?;
        let adapter = Arc::new(Adapter { digest: saved.digest, weights });
        loaded.push(Arc::downgrade(&adapter));
        Ok(adapter)
    }
}
