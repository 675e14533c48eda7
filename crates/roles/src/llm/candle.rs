//! The LLM's files, memory and weights. Only candle runs it.

use super::{
    adapters::{Adapters, Base},
    front::Llm,
    kv_budget::KvBudget,
    language::Language,
    runner::LlmRunner,
};
use crate::{
    Loaded, Part, Setup, Subject,
    model::{Model, provenance},
};
use anyhow::{Context, Result, bail};
use std::sync::Arc;
use vivad_config::{Config, KvCache, ModelEngine, ModelTable};
use vivad_models::{Checkpoint, Gguf, Loader, llm};
use vivad_ops::{Arithmetic, BLOCK_TOKENS, Device, KernelPath, KvType, Target, WeightType};
use vivad_runtime::{Footprint, Provenance};
use vivad_scheduler::{KvDemand, MAX_LLM_TOKENS, MAX_LOGIT_ROWS, MAX_SEQUENCES};
use vivad_store::Files;

/// GPU memory kept free for the driver's own growth, and for steps that fragment the memory pool differently than the
/// largest step did.
const MARGIN_BYTES: u64 = 128 << 20;

pub struct CandleLlm {
    pub config: llm::Config,
    pub options: llm::Options,
    weights: Weights,
}

enum Weights {
    Transformers(Checkpoint),
    /// With the file's name.
    Gguf(Gguf, String),
}

pub fn read(files: &Files, table: ModelTable, config: &Config) -> Result<Box<dyn Model>> {
    let gguf = match (files.single_file(), table.file) {
        (Some(path), _) => Some(path.to_owned()),
        (_, Some(file)) if !files.is_seeded() => Some(files.path(file)?),
        _ => None,
    };
    let (model, weights) = if let Some(path) = gguf {
        let gguf = Gguf::open(&path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        (llm::Config::from_gguf(&gguf)?, Weights::Gguf(gguf, name))
    } else {
        let others = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "tokenizer.json"];
        let json = files.config(&llm::ARCHITECTURES, &others, ModelEngine::Candle)?;
        let model =
            llm::Config::from_json(&json).with_context(|| format!("config.json of {} cannot be used", files.name))?;
        (model, Weights::Transformers(files.checkpoint()?))
    };
    let table = config.llm.as_ref();
    let options = llm::Options {
        kernels: KernelPath::Plain,
        kv_type: if table.is_some_and(|llm| llm.kv_cache == KvCache::Int8) { KvType::Int8 } else { KvType::Float },
        max_tokens: MAX_LLM_TOKENS,
        max_sequences: MAX_SEQUENCES,
        max_lora_rank: table.filter(|llm| llm.adapter_slots > 0).map_or(0, |llm| llm.max_adapter_rank.min(1 << 20)),
    };
    Ok(Box::new(CandleLlm { config: model, options, weights }))
}

impl CandleLlm {
    pub fn checkpoint(&self) -> &Checkpoint {
        let (Weights::Transformers(checkpoint) | Weights::Gguf(Gguf { checkpoint, .. }, _)) = &self.weights;
        checkpoint
    }

    fn gguf(&self) -> Option<&Gguf> {
        if let Weights::Gguf(gguf, _) = &self.weights { Some(gguf) } else { None }
    }

    pub fn build(&self, device: &Device) -> Result<llm::Llm> {
        self.build_with(self.options, device)
    }

    /// The LLM stays in floating point: a few of its activations are a thousand times the others, and fixed point would
    /// lose the small ones.
    pub fn build_with(&self, options: llm::Options, device: &Device) -> Result<llm::Llm> {
        let loader = Loader::new(self.checkpoint(), Arithmetic::Float, &device.with_kernels(KernelPath::Plain));
        llm::Llm::load(&self.config, options, &loader)
    }

    /// Whether its GGUF file says that the weights were rescaled for activation-aware quantisation.
    fn is_awq(&self) -> bool {
        let text = |key: &str| self.gguf()?.optional::<String>(key).ok()?;
        let mut names = ["general.name", "general.basename", "general.finetune"].into_iter().filter_map(text);
        names.any(|name| name.to_lowercase().contains("awq"))
    }
}

impl Model for CandleLlm {
    fn provenance(&self, target: Target) -> Provenance {
        let precision = match &self.weights {
            Weights::Gguf(gguf, name) => gguf.precision().unwrap_or(name),
            Weights::Transformers(seeded) if seeded.dtype("", [2, 2]).is_ok_and(|dtype| dtype == WeightType::Q4K) => {
                "Q4_K_M"
            }
            Weights::Transformers(_) => Arithmetic::Float.name(target),
        };
        let kv_cache = if self.options.kv_type == KvType::Int8 { "int8" } else { target.dtype().as_str() };
        Provenance { kv_cache, ..provenance(ModelEngine::Candle, precision) }
    }

    fn footprint(&self, config: &Config, target: Target) -> Result<Footprint> {
        let Self { config: model, options, .. } = self;
        let table = config.llm.as_ref().context("the config has no [llm] table")?;
        let configured_context = table.context.map(usize::from);
        if let Some(context) = configured_context.filter(|&context| context > model.context) {
            bail!("`llm.context` is {context}, but the model takes at most {} tokens", model.context);
        }
        // The weights take the same bytes on either path, and only the plain one loads without a GPU.
        let loader = Loader::measuring(self.checkpoint(), Arithmetic::Float, target);
        llm::Llm::load(model, llm::Options { kernels: KernelPath::Plain, ..*options }, &loader)?;
        let slot_bytes = model.adapter_bytes(table.max_adapter_rank.min(1 << 20), target);
        let mut parts = vec![
            ("weights", loader.bytes()),
            ("adapter slots", table.adapter_slots.saturating_mul(slot_bytes).min(1 << 60)),
        ];
        if options.kernels != KernelPath::Plain {
            parts.push(("step buffers", model.step_shape(options).device_bytes()));
        }
        let kv = KvDemand {
            token_bytes: model.kv_token_bytes(options.kv_type, target) as u64,
            model_context: model.context,
            configured_context,
            // The KV pool is smaller on a CPU, because a host has other uses for its memory and a GPU does not.
            most_contexts: if target == Target::Cpu { 8 } else { 64 },
        };
        let shared_workspace = model.workspace_bytes(MAX_LLM_TOKENS, MAX_LOGIT_ROWS);
        Ok(Footprint { parts, shared_workspace, kv: Some(kv), ..Footprint::default() })
    }

    fn parts(&self) -> Result<Vec<Part>> {
        let types =
            llm::matrix_types(&self.config, self.checkpoint())?.iter().map(|dtype| format!("{dtype:?}")).collect();
        let subject = Subject::Llm { model: self.config.clone(), int8_kv: self.options.kv_type == KvType::Int8, types };
        Ok(vec![Part::new("LLM", subject, true, llm::fused_obstacle(&self.config, &self.options, self.checkpoint()))])
    }

    fn set_kernels(&mut self, paths: &[KernelPath]) {
        self.options.kernels = paths[0];
    }

    fn load(&self, files: &Files, provenance: Provenance, setup: Setup) -> Result<Loaded> {
        let runtime = setup.inbox.runtime.clone();
        let plan = runtime.plan.get().context("the memory has not been planned")?;
        let language = Language::read(files, self.gguf(), &self.config, &runtime.config.limits)?;
        let base = Base { model: self.config.clone(), template: language.template.clone(), is_awq: self.is_awq() };
        let adapters = Adapters::new(base, &runtime.config, runtime.device.clone(), setup.progress);
        adapters.serve(adapters.load_set(&runtime.config)?);
        let budget = KvBudget {
            planned_blocks: plan.kv_blocks(),
            least_blocks: plan.context.div_ceil(BLOCK_TOKENS),
            keep_free_bytes: setup.outside_budget_bytes + adapters.unused_bytes() + MARGIN_BYTES,
        };
        let kept_prompts = Default::default();
        let front =
            Arc::new(Llm { provenance, adapters, language, context: plan.context, inbox: setup.inbox, kept_prompts });
        let device = runtime.device.clone();
        let model = self.build(&device)?;
        Ok(Loaded { front, runner: Box::new(move || Ok(Box::new(LlmRunner::new(model, device, budget)?))) })
    }
}
