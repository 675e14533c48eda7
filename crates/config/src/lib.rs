//! The config file, and the roles that it can give a model.

mod limits;
mod server;
mod text;
mod values;

pub use limits::Limits;
pub use server::Server;
pub use values::{Address, DeviceKind, Kernels, KvCache, ModelEngine, Precision, Size, Window, choice};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};
use strum::{Display, EnumCount, IntoStaticStr, VariantArray};
use values::{Quantization, one_of};
use vivad_text::read_text;

#[derive(
    Clone, Copy, Debug, Display, EnumCount, Eq, IntoStaticStr, Ord, PartialEq, PartialOrd, Serialize, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Speech,
    Vision,
    Embedding,
    Llm,
}

impl Role {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One value for each role, at the index `role as usize`.
pub type ByRole<T> = [T; Role::COUNT];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Profile {
    Small,
    T4,
}

impl Profile {
    pub fn text(self) -> &'static str {
        match self {
            Self::Small => include_str!("../profiles/small.toml"),
            Self::T4 => include_str!("../../../models.toml"),
        }
    }

    pub fn config(self) -> Config {
        Config::parse(self.text()).expect("the built-in profiles are valid")
    }
}

/// The sizes of models with seeded weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shapes {
    Of(Profile),
    /// The t4 profile's architectures and types, as small as they go.
    Tiny,
}

impl Shapes {
    pub fn pick<T>(self, t4: T, small: T, tiny: T) -> T {
        match self {
            Self::Of(Profile::T4) => t4,
            Self::Of(Profile::Small) => small,
            Self::Tiny => tiny,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub device: Device,
    pub limits: Limits,
    pub speech: Option<Speech>,
    pub vision: Option<Encoder>,
    pub faces: Option<Faces>,
    pub embedding: Option<Encoder>,
    pub llm: Option<Llm>,
    /// The file that this was read from.
    #[serde(skip)]
    pub path: Option<PathBuf>,
    /// What that file held.
    #[serde(skip)]
    pub written: toml::Table,
    /// Seeded weights of these shapes stand in for every model.
    #[serde(skip)]
    pub synthetic: Option<Shapes>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Device {
    #[serde(deserialize_with = "one_of")]
    pub kind: DeviceKind,
    pub memory_budget: Option<Size>,
    /// On a GPU, the budget for what stays in host memory.
    pub host_memory_budget: Option<Size>,
    #[serde(deserialize_with = "one_of")]
    pub kernels: Kernels,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Speech {
    pub model: String,
    pub revision: Option<String>,
    pub language: Option<String>,
    #[serde(default, deserialize_with = "one_of")]
    pub window: Window,
    #[serde(default, deserialize_with = "one_of")]
    pub precision: Precision,
    #[serde(default, deserialize_with = "one_of")]
    quantization: Quantization,
    #[serde(default, deserialize_with = "one_of")]
    pub engine: ModelEngine,
    pub file: Option<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Encoder {
    pub model: String,
    pub revision: Option<String>,
    #[serde(default, deserialize_with = "one_of")]
    pub precision: Precision,
    #[serde(default, deserialize_with = "one_of")]
    quantization: Quantization,
    #[serde(default, deserialize_with = "one_of")]
    pub engine: ModelEngine,
    pub file: Option<String>,
}

/// The face detector. It belongs to the vision role, and runs on the host.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Faces {
    pub model: String,
    pub revision: Option<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Llm {
    pub model: String,
    pub revision: Option<String>,
    pub file: Option<String>,
    pub context: Option<NonZeroUsize>,
    #[serde(default, deserialize_with = "one_of")]
    pub kv_cache: KvCache,
    #[serde(default = "number::<MAX_DRAFT_TOKENS>")]
    pub max_draft_tokens: usize,
    #[serde(default)]
    pub aliases: Vec<String>,
    pub default_adapter: Option<String>,
    #[serde(default = "number::<6>")]
    pub adapter_slots: usize,
    #[serde(default = "number::<16>")]
    pub max_adapter_rank: usize,
    #[serde(default)]
    pub adapters: BTreeMap<String, AdapterSource>,
    #[serde(default)]
    pub prompts: Vec<CachedPrompt>,
}

/// The start of a conversation, which is put into the prefix cache before any call comes.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct CachedPrompt {
    pub system: PathBuf,
    pub tools: Option<PathBuf>,
    /// The LoRA adapter, named as in a request: `None` means the default, and an empty name the base model.
    pub adapter: Option<String>,
    #[serde(default)]
    pub cache_salt: String,
}

/// With the token that precedes its draft tokens, a sequence samples at most 16 times in a step.
const MAX_DRAFT_TOKENS: usize = 15;

fn number<const N: usize>() -> usize {
    N
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a folder, a hub name, or a table of `model` and `revision`"
)]
pub enum AdapterSource {
    Named(String),
    Pinned { model: String, revision: Option<String> },
}

/// A folder or a name on the hub.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Location<'a> {
    pub model: &'a str,
    pub revision: Option<&'a str>,
}

/// What every role's table says: the model, what runs it, and from which of its files.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ModelTable<'a> {
    pub location: Location<'a>,
    pub engine: ModelEngine,
    pub precision: Precision,
    pub file: Option<&'a str>,
}

impl<'a> ModelTable<'a> {
    fn new(model: &'a str, revision: &'a Option<String>, file: &'a Option<String>) -> Self {
        Self { location: Location { model, revision: revision.as_deref() }, file: file.as_deref(), ..Self::default() }
    }

    fn check(self, role: Role) -> Result<()> {
        let name = self.engine;
        let other = if role == Role::Speech { ModelEngine::WhisperCpp } else { ModelEngine::Onnx };
        if self.engine == ModelEngine::Candle {
            ensure!(role == Role::Llm || self.file.is_none(), "`{role}.file` needs `engine = \"{other}\"`");
            return Ok(());
        }
        ensure!(self.engine == other, "`{role}.engine` is `{name}`, and this role takes `candle` or `{other}`");
        ensure!(
            self.precision == Precision::Auto,
            "`{role}.precision` is for candle; `{name}` runs a file as it is stored"
        );
        Ok(())
    }
}

impl AdapterSource {
    pub fn location(&self) -> Location<'_> {
        match self {
            Self::Named(model) => Location { model, revision: None },
            Self::Pinned { model, revision } => Location { model, revision: revision.as_deref() },
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let config = Self::parse(&text).with_context(|| format!("{} is not a valid config", path.display()))?;
        // Links stay unresolved, because a Kubernetes ConfigMap is updated by swapping one.
        Ok(Self { path: Some(std::path::absolute(path)?), written: text.parse()?, ..config })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text).map_err(|error| text::without_values(&error, text))?;
        config.migrate();
        ensure!(
            config.faces.is_none() || config.vision.is_some(),
            "[faces] finds faces for [vision], which is missing"
        );
        ensure!(config.roles().next().is_some(), "it names no model; `vivad init` prints a config to start from");
        for origin in config.server.allowed_origins.iter().map(|origin| origin.trim()).filter(|origin| *origin != "*") {
            let host = origin.rsplit("://").next().unwrap_or(origin).trim_end_matches('/');
            ensure!(!host.contains(['*', '/']), "`server.allowed_origins` takes no pattern or path; list each site");
        }
        ensure!(config.limits.open_calls > 0, "`limits.open_calls` is 0, which would refuse every call");
        for role in config.roles() {
            config.table(role).unwrap_or_default().check(role)?;
        }
        if let Some(llm) = &mut config.llm {
            llm.default_adapter.take_if(|name| name.is_empty());
            ensure!(
                llm.max_draft_tokens <= MAX_DRAFT_TOKENS,
                "`llm.max_draft_tokens` is {}, and takes 0 to {MAX_DRAFT_TOKENS}",
                llm.max_draft_tokens
            );
            ensure!(!llm.adapters.contains_key(""), "an adapter has no name");
            ensure!(!llm.adapters.contains_key("base"), "`base` names the model itself; give the adapter another name");
            if let Some(alias) = llm.aliases.iter().find(|&alias| alias == "base" || llm.adapters.contains_key(alias)) {
                anyhow::bail!("`{alias}` in `llm.aliases` already names an adapter, or the model without one");
            }
            if let Some(name) = llm.default_adapter.as_ref().filter(|name| !llm.adapters.contains_key(*name)) {
                anyhow::bail!("`llm.default_adapter` is `{name}`, which is not in [llm.adapters]");
            }
        }
        Ok(config)
    }

    fn migrate(&mut self) {
        let speech = self.speech.iter_mut().map(|table| (&mut table.quantization, &mut table.precision));
        let encoders = self.vision.iter_mut().chain(&mut self.embedding);
        for (quantization, precision) in
            speech.chain(encoders.map(|table| (&mut table.quantization, &mut table.precision)))
        {
            if std::mem::take(quantization) == Quantization::W8a8 {
                *precision = Precision::W8a8;
            }
        }
    }

    /// The dotted keys in which the files of the two configs differ.
    pub fn changed_keys(&self, other: &Self) -> Vec<String> {
        text::changed_keys(&self.written, &other.written)
    }

    /// The folder that relative paths are resolved against.
    pub fn folder(&self) -> &Path {
        self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new("."))
    }

    pub fn roles(&self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(|&role| self.location(role).is_some())
    }

    pub fn table(&self, role: Role) -> Option<ModelTable<'_>> {
        fn encoder(Encoder { model, revision, file, engine, precision, .. }: &Encoder) -> ModelTable<'_> {
            ModelTable { engine: *engine, precision: *precision, ..ModelTable::new(model, revision, file) }
        }
        match role {
            Role::Speech => self.speech.as_ref().map(|Speech { model, revision, file, engine, precision, .. }| {
                ModelTable { engine: *engine, precision: *precision, ..ModelTable::new(model, revision, file) }
            }),
            Role::Vision => self.vision.as_ref().map(encoder),
            Role::Embedding => self.embedding.as_ref().map(encoder),
            Role::Llm => self.llm.as_ref().map(|llm| ModelTable::new(&llm.model, &llm.revision, &llm.file)),
        }
    }

    pub fn location(&self, role: Role) -> Option<Location<'_>> {
        Some(self.table(role)?.location)
    }
}
