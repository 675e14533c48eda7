//! The LoRA adapters that are being served. A set never changes: a reload builds another and swaps it in.

use super::language::read_template;
use anyhow::{Context, ensure};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};
use vivad_config::{AdapterSource, Config};
use vivad_models::{Checkpoint, llm};
use vivad_ops::{Device, Lora};
use vivad_runtime::{Error, Result};
use vivad_store::{Files, Progress, hex};
use vivad_text::{ChatTemplate, read_text};

const CONFIG: &str = "adapter_config.json";
const SAFETENSORS: &str = "adapter_model.safetensors";
const PICKLE: &str = "adapter_model.bin";
/// Every file of an adapter that may be read.
pub const ADAPTER_FILES: [&str; 5] = [CONFIG, SAFETENSORS, PICKLE, "chat_template.jinja", "tokenizer_config.json"];
/// How long a reload waits for calls that still run on replaced adapters to give their slots up.
const SLOT_TIMEOUT: Duration = Duration::from_secs(120);
const AWQ_REFUSAL: &str = "the LLM's GGUF file was rescaled for AWQ, so adapters that were trained on the original weights \
                           would answer worse on it; set `llm.model` to a plain conversion, such as unsloth/Qwen3-8B-GGUF";

pub struct Adapter {
    /// SHA-256 of its config and its weights.
    pub digest: [u8; 32],
    pub weights: Lora,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdapterInfo {
    pub name: String,
    pub digest: String,
    pub is_default: bool,
    /// The model that it was trained on, as its own config names it.
    pub base_model: String,
}

/// An adapter under one of its names, or the base model.
#[derive(Clone)]
pub struct Variant {
    /// Empty for the base model.
    pub name: String,
    pub adapter: Option<Arc<Adapter>>,
    /// The chat template that was saved beside the adapter, or else the base model's.
    pub template: Arc<ChatTemplate>,
    base_model: String,
}

impl Variant {
    /// Empty for the base model.
    pub fn digest(&self) -> String {
        self.adapter.as_ref().map(|adapter| hex(&adapter.digest)).unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct Set {
    base: Variant,
    named: BTreeMap<String, Variant>,
    default: String,
}

impl Set {
    fn without_adapters(base: &Base) -> Self {
        let template = base.template.clone();
        let base = Variant { name: String::new(), adapter: None, template, base_model: String::new() };
        Self { base, named: BTreeMap::new(), default: String::new() }
    }

    /// `None` asks for the default, and an empty name for the base model.
    pub fn choose(&self, name: Option<&str>) -> Result<Variant> {
        let name = name.unwrap_or(&self.default);
        if name.is_empty() {
            return Ok(self.base.clone());
        }
        self.named.get(name).cloned().ok_or_else(|| {
            let name: String = name.chars().take(100).collect();
            let known: Vec<_> = self.named.keys().collect();
            Error::NotFound(format!(
                "there is no adapter `{name}`; the known ones are {known:?}, and \"\" is the base model"
            ))
        })
    }

    fn adapters(&self) -> impl Iterator<Item = &Arc<Adapter>> {
        self.named.values().flat_map(|variant| &variant.adapter)
    }
}

/// The model that adapters are applied to.
pub struct Base {
    pub model: llm::Config,
    pub template: Arc<ChatTemplate>,
    pub is_awq: bool,
}

pub struct Adapters {
    base: Base,
    slots: usize,
    max_rank: usize,
    device: Device,
    progress: Progress,
    serving: Mutex<Set>,
    /// Every adapter that may still take a slot.
    loaded: Mutex<Vec<Weak<Adapter>>>,
}

/// An adapter's files, read once, so that its digest is that of the very bytes that are loaded.
pub struct SavedAdapter {
    digest: [u8; 32],
    config: llm::AdapterConfig,
    weights: Checkpoint,
    /// The chat template that was saved beside it.
    template: Option<String>,
    base_model: String,
}

impl SavedAdapter {
    pub fn read(source: &AdapterSource, base: &Path, progress: Option<Progress>) -> anyhow::Result<Self> {
        let files = Files::open(source.location(), base, progress)?;
        let text = read_text(&files.path(CONFIG)?)?;
        let config = serde_json::from_str(&text).with_context(|| format!("{CONFIG} is incomplete, or not PEFT's"))?;
        let path = match files.find(SAFETENSORS)? {
            Some(path) => path,
            None => files.find(PICKLE)?.with_context(|| format!("{} has no {SAFETENSORS}", files.name))?,
        };
        let bytes = std::fs::read(&path)?;
        let digest = Sha256::new().chain_update(Sha256::digest(&text)).chain_update(&bytes).finalize().into();
        let weights = match path.ends_with(SAFETENSORS) {
            true => Checkpoint::from_safetensors(bytes.into())
                .with_context(|| format!("{SAFETENSORS} is damaged or half-written"))?,
            false => Checkpoint::open(&[&path]).and_then(|weights| {
                ensure!(std::fs::read(&path)? == bytes, "{PICKLE} changed while it was read");
                Ok(weights)
            })?,
        };
        let stated: serde_json::Value = serde_json::from_str(&text)?;
        let base_model = stated["base_model_name_or_path"].as_str().unwrap_or_default().into();
        Ok(Self { digest, config, weights, template: read_template(&files)?, base_model })
    }
}

impl Adapters {
    pub fn new(base: Base, config: &Config, device: Device, progress: Progress) -> Self {
        let (slots, max_rank) = config.llm.as_ref().map_or((0, 0), |llm| (llm.adapter_slots, llm.max_adapter_rank));
        Self {
            serving: Set::without_adapters(&base).into(),
            base,
            slots,
            max_rank,
            device,
            progress,
            loaded: Mutex::default(),
        }
    }

    pub fn serving(&self) -> Set {
        self.serving.lock().clone()
    }

    pub fn list(&self) -> Vec<AdapterInfo> {
        let set = self.serving();
        let info = |variant: &Variant| AdapterInfo {
            name: variant.name.clone(),
            digest: variant.digest(),
            is_default: variant.name == set.default,
            base_model: variant.base_model.clone(),
        };
        set.named.values().map(info).collect()
    }

    /// The memory that is planned for adapters and that none holds yet.
    pub fn unused_bytes(&self) -> u64 {
        let digests: BTreeMap<_, _> = self.serving().adapters().map(|one| (one.digest, one.weights.bytes())).collect();
        let planned =
            self.slots.saturating_mul(self.base.model.adapter_bytes(self.max_rank.min(1 << 20), self.device.target()));
        planned.saturating_sub(digests.values().sum()) as u64
    }

    pub fn choose(&self, name: Option<&str>) -> Result<Variant> {
        self.serving.lock().choose(name)
    }

    pub fn serve(&self, set: Set) {
        *self.serving.lock() = set;
    }

    /// Loads the config's adapters beside those being served. This blocks.
    pub fn load_set(&self, config: &Config) -> anyhow::Result<Set> {
        let mut loaded = self.loaded.lock();
        let table = config.llm.as_ref().context("the config has no [llm] table")?;
        let in_use: BTreeSet<_> = self.serving().adapters().map(|adapter| adapter.digest).collect();
        let mut needed = in_use.clone();
        let mut set =
            Set { default: table.default_adapter.clone().unwrap_or_default(), ..Set::without_adapters(&self.base) };
        ensure!(!self.base.is_awq || table.adapters.is_empty(), AWQ_REFUSAL);
        for (name, source) in &table.adapters {
            let mut load = || {
                let saved = SavedAdapter::read(source, config.folder(), Some(self.progress.clone()))?;
                needed.insert(saved.digest);
                let template = match &saved.template {
                    Some(source) => Arc::new(self.base.template.with_source(source.clone())?),
                    None => self.base.template.clone(),
                };
                ensure!(
                    needed.len() <= self.slots,
                    "with the {} being served it needs {} slots, and `llm.adapter_slots` is {}; switch fewer at a time, or restart with more",
                    in_use.len(),
                    needed.len(),
                    self.slots
                );
                let base_model = saved.base_model.clone();
                anyhow::Ok(Variant {
                    name: name.clone(),
                    adapter: Some(self.load(saved, &mut loaded)?),
                    template,
                    base_model,
                })
            };
            let variant = load().with_context(|| format!("adapter `{name}`"))?;
            set.named.insert(name.clone(), variant);
        }
        Ok(set)
    }

    fn load(&self, saved: SavedAdapter, loaded: &mut Vec<Weak<Adapter>>) -> anyhow::Result<Arc<Adapter>> {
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
