//! A role's model as its files describe it, before any weight is read.

use crate::{Config, Files, Progress, Provenance, Role, config::Precision, device::Model, embedding};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use vivad_models::{Checkpoint, Gguf, Loader, llm, sentence, vit, whisper};
use vivad_ops::{Arithmetic, Device, Target, WeightType};
use vivad_scheduler as scheduler;

pub enum Architecture {
    Speech(whisper::Config),
    Vision(vit::Config),
    Embedding(sentence::Config, sentence::Pooling),
    Llm(llm::Config),
}

pub struct Blueprint {
    pub role: Role,
    pub files: Files,
    pub architecture: Architecture,
    weights: Weights,
    precision: Precision,
}

enum Weights {
    Plain(Checkpoint),
    Gguf(Gguf, String),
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

impl Blueprint {
    /// With `progress`, missing files are downloaded. This blocks.
    pub fn read(role: Role, config: &Config, progress: Option<Progress>) -> Result<Self> {
        let read = || {
            let files = match config.synthetic {
                Some(shapes) => Files::synthetic(shapes, role),
                None => Files::open(config.location(role).context("it is not configured")?, config.folder(), progress)?,
            };
            let file = config.llm.as_ref().and_then(|llm| llm.file.as_deref()).filter(|_| !files.is_synthetic());
            let gguf = match (role, files.single_file(), file) {
                (Role::Llm, Some(path), _) => path.to_owned(),
                (Role::Llm, _, Some(file)) => files.path(file)?,
                (_, Some(path), _) => bail!("{} is a file; name the model's folder", path.display()),
                _ => return Self::from_transformers(role, files, config.precision(role)),
            };
            let (name, gguf) =
                (gguf.file_name().unwrap_or_default().to_string_lossy().into_owned(), Gguf::open(&gguf)?);
            let architecture = Architecture::Llm(llm::Config::from_gguf(&gguf)?);
            Ok(Self { role, files, architecture, weights: Weights::Gguf(gguf, name), precision: Precision::Auto })
        };
        read().with_context(|| format!("[{role}]"))
    }

    fn from_transformers(role: Role, files: Files, precision: Precision) -> Result<Self> {
        let advice = if role == Role::Llm { "; for a GGUF model, name its file in `llm.file`" } else { "" };
        let json: Value =
            files.optional("config.json")?.with_context(|| format!("{} has no config.json{advice}", files.name))?;
        let ((kinds, others), kind) = (needs(role), json["model_type"].as_str().unwrap_or("nameless"));
        ensure!(kinds.contains(&kind), "{} is a `{kind}` model, and this role takes {}", files.name, kinds.join(", "));
        others.iter().try_for_each(|file| files.find(file).map(drop))?;
        let unreadable = || format!("config.json of {} cannot be used", files.name);
        let architecture = match role {
            Role::Speech => Architecture::Speech(Deserialize::deserialize(&json).with_context(unreadable)?),
            Role::Vision => Architecture::Vision(Deserialize::deserialize(&json).with_context(unreadable)?),
            Role::Embedding => Architecture::Embedding(
                Deserialize::deserialize(&json).with_context(unreadable)?,
                embedding::Modules::read(&files)?.pooling,
            ),
            Role::Llm => Architecture::Llm(llm::Config::from_json(&json).with_context(unreadable)?),
        };
        Ok(Self { role, architecture, weights: Weights::Plain(files.checkpoint()?), files, precision })
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        match &self.weights {
            Weights::Plain(checkpoint) | Weights::Gguf(Gguf { checkpoint, .. }, _) => checkpoint,
        }
    }

    /// A language model has a few activations a thousand times the others, beside which fixed point would lose them.
    fn arithmetic(&self) -> Arithmetic {
        match (self.role, self.precision) {
            (Role::Llm, _) => Arithmetic::Float,
            (_, Precision::Auto) => Arithmetic::Rounded,
            (_, Precision::Int8) => Arithmetic::Int8,
        }
    }

    pub fn loader(&self, device: &Device) -> Loader<'_> {
        Loader::new(self.checkpoint(), self.arithmetic(), device)
    }

    pub fn gguf(&self) -> Option<&Gguf> {
        if let Weights::Gguf(gguf, _) = &self.weights { Some(gguf) } else { None }
    }

    pub fn provenance(&self, target: Target) -> Provenance {
        let seeded_q4 = self.checkpoint().dtype("", [2, 2]).is_ok_and(|dtype| dtype == WeightType::Q4K);
        let precision = match &self.weights {
            Weights::Gguf(gguf, name) => gguf.precision().unwrap_or(name),
            Weights::Plain(_) if seeded_q4 => "Q4_K_M",
            Weights::Plain(_) => self.arithmetic().name(target),
        };
        let (model, revision) = (self.files.name.clone(), self.files.revision().into());
        Provenance { model, revision, precision: precision.into(), engine: "candle", ..Provenance::default() }
    }

    pub(crate) fn load(&self, loader: &Loader) -> Result<Model> {
        let model = match &self.architecture {
            Architecture::Speech(config) => whisper::Whisper::load(config, loader).map(Model::Speech),
            Architecture::Vision(config) => vit::Vit::load(config, loader).map(Model::Vision),
            Architecture::Embedding(config, pooling) => {
                sentence::SentenceEncoder::load(config, *pooling, loader).map(Model::Embedding)
            }
            Architecture::Llm(config) => llm::Llm::load(config, loader).map(Model::Llm),
        };
        model.with_context(|| format!("[{}]: cannot load {}", self.role, self.files.name))
    }

    pub(crate) fn weight_bytes(&self, target: Target) -> Result<usize> {
        let loader = Loader::measuring(self.checkpoint(), self.arithmetic(), target);
        self.load(&loader)?;
        Ok(loader.bytes())
    }

    /// The activations of the role's largest step.
    pub(crate) fn workspace_bytes(&self, target: Target) -> usize {
        match &self.architecture {
            Architecture::Speech(config) => config.workspace_bytes(scheduler::MAX_WINDOWS, target),
            Architecture::Vision(config) => config.workspace_bytes(scheduler::MAX_CROPS, target),
            Architecture::Embedding(config, _) => config.workspace_bytes(scheduler::MAX_TEXT_TOKENS, target),
            Architecture::Llm(config) => config.workspace_bytes(scheduler::MAX_LLM_TOKENS, scheduler::MAX_SEQUENCES),
        }
    }
}
