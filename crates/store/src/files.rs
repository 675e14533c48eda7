//! A model's files, wherever they are.

use crate::{Progress, Seeded, hub::Repository, kind::Kind};
use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};
use vivad_config::{Location, ModelEngine};
use vivad_models::Checkpoint;
use vivad_text::read_text;

pub struct Files {
    pub name: String,
    origin: Origin,
}

enum Origin {
    Folder(PathBuf),
    Hub(Box<Repository>),
    Seeded(Seeded),
}

impl Files {
    /// Without `progress`, nothing is downloaded.
    pub fn open(location: Location, base: &Path, progress: Option<Progress>) -> Result<Self> {
        let origin = match Self::folder_of(location, base) {
            Some(folder) => {
                ensure!(
                    folder.exists(),
                    "{} does not exist; name a path that does, or a hub model as owner/name",
                    folder.display()
                );
                Origin::Folder(folder)
            }
            None => Origin::Hub(Box::new(Repository::open(location, progress)?)),
        };
        Ok(Self { name: location.model.into(), origin })
    }

    /// The model's local path, or `None` for a hub model. `owner/name` is on the hub unless `owner` is a local folder.
    pub fn folder_of(location: Location, base: &Path) -> Option<PathBuf> {
        let hub_like =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match (location.model.split_once('/'), std::env::home_dir()) {
            (Some(("~", rest)), Some(home)) => Some(home.join(rest)),
            (Some((owner, name)), _) if hub_like(owner) && hub_like(name) && !base.join(owner).is_dir() => None,
            _ => Some(base.join(location.model)),
        }
    }

    pub fn seeded(name: String, seeded: Seeded) -> Self {
        Self { name, origin: Origin::Seeded(seeded) }
    }

    pub fn is_seeded(&self) -> bool {
        matches!(self.origin, Origin::Seeded(_))
    }

    /// The commit, for a model on the hub.
    pub fn revision(&self) -> &str {
        if let Origin::Hub(repository) = &self.origin { &repository.commit } else { "" }
    }

    /// The model's path, if it names one file and not a folder.
    pub fn single_file(&self) -> Option<&Path> {
        if let Origin::Folder(path) = &self.origin { Some(path.as_path()).filter(|path| path.is_file()) } else { None }
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.origin {
            Origin::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Origin::Hub(repository) => repository.find(file),
            Origin::Seeded(_) => Ok(None),
        }
    }

    pub fn path(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| self.lacks(file))
    }

    fn lacks(&self, file: &str) -> String {
        format!("{} has no {file}", self.name)
    }

    pub fn optional<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let value = match &self.origin {
            Origin::Seeded(seeded) => seeded.file(file).map(serde_json::from_value),
            _ => self.find(file)?.map(|path| read_text(&path)).transpose()?.map(|text| serde_json::from_str(&text)),
        };
        value.transpose().with_context(|| format!("{file} of {} is incomplete, or not what this role needs", self.name))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        self.optional(file)?.with_context(|| self.lacks(file))
    }

    /// The `config.json` of a transformers model of one of these types. The `others` are downloaded too, where the model
    /// has them. `engine` is the other one that the caller has, for advice.
    pub fn config<T: DeserializeOwned>(&self, types: &[&str], others: &[&str], engine: ModelEngine) -> Result<T> {
        if let Some(path) = self.single_file() {
            let kind = Kind::of(path)?;
            let advice = match (kind, engine) {
                (Kind::Ggml, ModelEngine::WhisperCpp) => "set that engine",
                (Kind::Onnx, ModelEngine::Onnx) => "name its folder in `model`, and the graph in `file`",
                _ => "name the model's folder",
            };
            bail!("{} is {kind}; {advice}", path.display());
        }
        let advice = match engine {
            ModelEngine::Candle => "; for a GGUF model, name its file in `llm.file`",
            ModelEngine::WhisperCpp => "; for a ggml model, set `engine` and `file`",
            ModelEngine::Onnx => "",
        };
        let json: Value = self.optional("config.json")?.with_context(|| self.lacks("config.json") + advice)?;
        let own = json["model_type"].as_str().unwrap_or("nameless");
        ensure!(types.contains(&own), "{} is a `{own}` model, and this role takes {}", self.name, types.join(", "));
        for file in others {
            self.find(file)?;
        }
        serde_json::from_value(json).with_context(|| format!("config.json of {} cannot be used", self.name))
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        if let Origin::Seeded(seeded) = &self.origin {
            return Ok(seeded.checkpoint());
        }
        for weights in ["model.safetensors", "pytorch_model.bin"] {
            if let Some(path) = self.find(weights)? {
                return Checkpoint::open(&[path]);
            }
            if let Some(index) = self.optional::<Value>(&format!("{weights}.index.json"))? {
                let shards: BTreeMap<String, String> = serde_json::from_value(index["weight_map"].clone())?;
                let shards = shards.values().collect::<BTreeSet<_>>().into_iter().map(|shard| self.path(shard));
                return Checkpoint::open(&shards.collect::<Result<Vec<_>>>()?);
            }
        }
        bail!("{}; ONNX and ggml files need another `engine`", self.lacks("model.safetensors or pytorch_model.bin"))
    }
}
