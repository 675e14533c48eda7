//! A role's model as its files describe it, before any weight is read.

use crate::{
    Config, Files, Part, Progress, Provenance, Role,
    config::{Kernels, KvCache, ModelEngine, Precision},
    device::Model,
    embedding,
    external_engine::{self, ExternalModel},
    files::Kind,
};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;
use vivad_models::{Checkpoint, Gguf, Loader, engines::Ggml, llm, sentence, vit, whisper};
use vivad_ops::{Arithmetic, Device, KernelPath, KvType, Target, WeightType, map_file};
use vivad_scheduler as scheduler;

pub enum Architecture {
    Speech(whisper::Config),
    /// Whisper, for whisper.cpp.
    Ggml(Ggml),
    Vision(vit::Config),
    Embedding(sentence::Config, sentence::Pooling),
    Llm(llm::Config),
}

pub struct ModelSpec {
    pub role: Role,
    pub files: Files,
    pub architecture: Architecture,
    pub llm_options: llm::Options,
    pub precision: Precision,
    /// The paths of the encoder and of the decoder. A model that is only one of the two has its path twice.
    kernels: [KernelPath; 2],
    weights: Weights,
}

enum Weights {
    Plain(Checkpoint),
    Gguf(Gguf, String),
    External(ExternalModel),
}

/// The values of `model_type` that a role takes, and the files that it may read beside its config and weights.
fn needs(role: Role) -> (&'static [&'static str], &'static [&'static str]) {
    match role {
        Role::Speech => (&["whisper"], &["generation_config.json", "tokenizer.json"]),
        Role::Vision => (&["vit"], &["preprocessor_config.json"]),
        Role::Embedding => (
            &["bert", "roberta", "xlm-roberta"],
            &["sentence_bert_config.json", "tokenizer_config.json", "tokenizer.json"],
        ),
        Role::Llm => (
            &llm::ARCHITECTURES,
            &["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "tokenizer.json"],
        ),
    }
}

fn llm_options(config: &Config) -> llm::Options {
    let table = config.llm.as_ref();
    llm::Options {
        kernels: KernelPath::Plain,
        kv_type: if table.is_some_and(|llm| llm.kv_cache == KvCache::Int8) { KvType::Int8 } else { KvType::Float },
        max_tokens: scheduler::MAX_LLM_TOKENS,
        max_sequences: scheduler::MAX_SEQUENCES,
        max_lora_rank: table.filter(|llm| llm.adapter_slots > 0).map_or(0, |llm| llm.max_adapter_rank.min(1 << 20)),
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Architecture {
    fn from_transformers(role: Role, files: &Files) -> Result<Self> {
        if let Some(path) = files.single_file() {
            let kind = Kind::of(path)?;
            let advice = match (kind, role) {
                (Kind::Ggml, Role::Speech) => "set that engine",
                (Kind::Onnx, Role::Vision | Role::Embedding) => "name its folder in `model`, and the graph in `file`",
                _ => "name the model's folder",
            };
            bail!("{} is {kind}; {advice}", path.display());
        }
        let advice = match role {
            Role::Llm => "; for a GGUF model, name its file in `llm.file`",
            Role::Speech => "; for a ggml model, set `engine` and `file`",
            _ => "",
        };
        let json: Value =
            files.optional("config.json")?.with_context(|| format!("{} has no config.json{advice}", files.name))?;
        let (kinds, others) = needs(role);
        let kind = json["model_type"].as_str().unwrap_or("nameless");
        ensure!(kinds.contains(&kind), "{} is a `{kind}` model, and this role takes {}", files.name, kinds.join(", "));
        others.iter().try_for_each(|file| files.find(file).map(drop))?;
        let unreadable = || format!("config.json of {} cannot be used", files.name);
        Ok(match role {
            Role::Speech => Self::Speech(Deserialize::deserialize(&json).with_context(unreadable)?),
            Role::Vision => Self::Vision(Deserialize::deserialize(&json).with_context(unreadable)?),
            Role::Embedding => Self::Embedding(
                Deserialize::deserialize(&json).with_context(unreadable)?,
                embedding::Modules::read(files)?.pooling,
            ),
            Role::Llm => Self::Llm(llm::Config::from_json(&json).with_context(unreadable)?),
        })
    }
}

impl ModelSpec {
    /// With `progress`, missing files are downloaded. This blocks.
    pub fn read(role: Role, config: &Config, progress: Option<Progress>) -> Result<Self> {
        let read = || {
            let runner = config.runner(role);
            external_engine::ensure_built(runner.engine)?;
            let files = match config.synthetic {
                Some(shapes) => Files::synthetic(shapes, role),
                None => Files::open(config.location(role).context("it is not configured")?, config.folder(), progress)?,
            };
            let gguf = match (role, files.single_file(), runner.file.filter(|_| !files.is_synthetic())) {
                (Role::Llm, Some(path), _) => Some(path.to_owned()),
                (Role::Llm, _, Some(file)) => Some(files.path(file)?),
                _ => None,
            };
            let (architecture, weights) = match (runner.engine, gguf) {
                (_, Some(path)) => {
                    let gguf = Gguf::open(&path)?;
                    (Architecture::Llm(llm::Config::from_gguf(&gguf)?), Weights::Gguf(gguf, file_name(&path)))
                }
                (ModelEngine::Candle, _) => {
                    (Architecture::from_transformers(role, &files)?, Weights::Plain(files.checkpoint()?))
                }
                (ModelEngine::Onnx, _) => (
                    Architecture::from_transformers(role, &files)?,
                    Weights::External(ExternalModel::find(role, &files, runner)?),
                ),
                (ModelEngine::WhisperCpp, _) => {
                    let file = ExternalModel::find(role, &files, runner)?;
                    let header = Ggml::read(map_file(&file.path)?).with_context(|| file.path.display().to_string())?;
                    (Architecture::Ggml(header), Weights::External(file))
                }
            };
            anyhow::Ok(Self {
                role,
                files,
                architecture,
                llm_options: llm_options(config),
                kernels: [KernelPath::Plain; 2],
                weights,
                precision: runner.precision,
            })
        };
        read().with_context(|| format!("[{role}]"))
    }

    fn external(&self) -> Option<&ExternalModel> {
        if let Weights::External(external) = &self.weights { Some(external) } else { None }
    }

    pub fn engine(&self) -> ModelEngine {
        self.external().map_or(ModelEngine::Candle, |external| external.engine)
    }

    pub fn checkpoint(&self) -> Result<&Checkpoint> {
        match &self.weights {
            Weights::Plain(checkpoint) | Weights::Gguf(Gguf { checkpoint, .. }, _) => Ok(checkpoint),
            Weights::External(external) => bail!("its weights are {}'s to read", external.engine.name()),
        }
    }

    /// The arithmetic of the model's matmuls. The LLM stays in floating point: a few of its activations are a thousand
    /// times the others, and fixed point would lose the small ones.
    fn arithmetic(&self, target: Target, kernels: KernelPath) -> Arithmetic {
        match (self.precision, target) {
            _ if self.role == Role::Llm => Arithmetic::Float,
            (Precision::W8a8, Target::Cpu) => Arithmetic::W8a8,
            (Precision::Int8, Target::Cpu) => Arithmetic::Int8,
            (Precision::Int8 | Precision::W8a8, Target::Cuda) if kernels != KernelPath::Plain => Arithmetic::W8a8,
            (Precision::F32, _) => Arithmetic::Float,
            _ => Arithmetic::Int16,
        }
    }

    /// Sets the path of each [`crate::Part`]. Until then all are plain.
    pub fn set_kernels(&mut self, paths: &[KernelPath]) {
        let (Some(&first), Some(&last)) = (paths.first(), paths.last()) else { return };
        // The LLM's fused step is a path of its own, which leaves the device's matmuls alone.
        match self.role {
            Role::Llm => self.llm_options.kernels = first,
            _ => self.kernels = [first, last],
        }
    }

    /// Sets the paths that the model takes on a GPU if none fails its trial.
    pub(crate) fn expect_kernels(&mut self, allowed: Kernels) -> Result<()> {
        let paths: Vec<_> = Part::of(self, allowed)?.iter().map(|part| part.paths[0]).collect();
        self.set_kernels(&paths);
        Ok(())
    }

    /// The loaders of the encoder and of the decoder.
    fn loaders(&self, device: &Device) -> Result<[Loader<'_>; 2]> {
        let checkpoint = self.checkpoint()?;
        let loader = |path| Loader::new(checkpoint, self.arithmetic(device.target(), path), &device.with_kernels(path));
        Ok(self.kernels.map(loader))
    }

    /// The loader of a model that has one part.
    pub fn loader(&self, device: &Device) -> Result<Loader<'_>> {
        let [loader, _] = self.loaders(device)?;
        Ok(loader)
    }

    pub fn whisper(&self, config: &whisper::Config, device: &Device) -> Result<whisper::Whisper> {
        let [encoder, decoder] = self.loaders(device)?;
        whisper::Whisper::load_apart(config, &encoder, &decoder)
    }

    pub fn gguf(&self) -> Option<&Gguf> {
        if let Weights::Gguf(gguf, _) = &self.weights { Some(gguf) } else { None }
    }

    pub fn provenance(&self, target: Target) -> Provenance {
        let is_seeded_q4 =
            |checkpoint: &Checkpoint| checkpoint.dtype("", [2, 2]).is_ok_and(|dtype| dtype == WeightType::Q4K);
        let precision = match (&self.weights, &self.architecture) {
            (_, Architecture::Ggml(header)) => header.precision.into(),
            (Weights::External(external), _) => file_name(&external.path),
            (Weights::Gguf(gguf, name), _) => gguf.precision().unwrap_or(name).into(),
            (Weights::Plain(checkpoint), _) if is_seeded_q4(checkpoint) => "Q4_K_M".into(),
            (Weights::Plain(_), _) => match self.kernels.map(|path| self.arithmetic(target, path).name(target)) {
                [encoder, decoder] if encoder == decoder => encoder.into(),
                [encoder, decoder] => format!("{encoder}+{decoder}"),
            },
        };
        let model = self.files.name.clone();
        let revision = self.files.revision().into();
        let kv_cache = match self.llm_options.kv_type {
            _ if self.role != Role::Llm => "",
            KvType::Int8 => "int8",
            KvType::Float => target.dtype().as_str(),
        };
        Provenance { model, revision, precision, kv_cache, engine: self.engine().name(), ..Provenance::default() }
    }

    pub fn load(&self, device: &Device) -> Result<Model> {
        match self.external() {
            Some(external) => external.load(&self.architecture, device).with_context(|| self.cannot_load()),
            None => self.load_with(&self.loaders(device)?, self.llm_options),
        }
    }

    fn cannot_load(&self) -> String {
        format!("[{}]: cannot load {}", self.role, self.files.name)
    }

    fn load_with(&self, [loader, decoder]: &[Loader; 2], llm_options: llm::Options) -> Result<Model> {
        let model = match &self.architecture {
            Architecture::Speech(config) => whisper::Whisper::load_apart(config, loader, decoder).map(Model::Speech),
            Architecture::Vision(config) => vit::Vit::load(config, loader).map(|model| Model::Vision(Box::new(model))),
            Architecture::Embedding(config, pooling) => {
                sentence::SentenceEncoder::load(config, *pooling, loader).map(|model| Model::Embedding(Box::new(model)))
            }
            Architecture::Llm(config) => llm::Llm::load(config, llm_options, loader).map(Model::Llm),
            Architecture::Ggml(_) => bail!("candle does not read ggml files"),
        };
        model.with_context(|| self.cannot_load())
    }

    pub(crate) fn weight_bytes(&self, target: Target) -> Result<usize> {
        if let Some(external) = self.external() {
            return Ok(external.weight_bytes(target));
        }
        let checkpoint = self.checkpoint()?;
        let loaders = self.kernels.map(|path| Loader::measuring(checkpoint, self.arithmetic(target, path), target));
        // An LLM's weights take the same bytes on either path, and only the plain one loads without a GPU.
        self.load_with(&loaders, llm::Options { kernels: KernelPath::Plain, ..self.llm_options })?;
        Ok(loaders.iter().map(Loader::bytes).sum())
    }

    /// The activations of the role's largest step.
    pub(crate) fn workspace_bytes(&self, target: Target) -> usize {
        match &self.architecture {
            architecture if self.external().is_some() => external_engine::workspace_bytes(architecture),
            Architecture::Ggml(header) => header.workspace_bytes(),
            Architecture::Speech(config) => config.workspace_bytes(scheduler::MAX_WINDOWS, target),
            Architecture::Vision(config) => config.workspace_bytes(scheduler::MAX_CROPS, target),
            Architecture::Embedding(config, _) => config.workspace_bytes(scheduler::MAX_TEXT_TOKENS, target),
            Architecture::Llm(config) => config.workspace_bytes(scheduler::MAX_LLM_TOKENS, scheduler::MAX_LOGIT_ROWS),
        }
    }
}
