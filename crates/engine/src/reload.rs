//! Reloads the adapters when the config file, or a file of an adapter that it names, is saved.
//!
//! It polls. File events would miss a swapped link further up the path, and network volumes have none.

use parking_lot::Mutex;
use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};
use vivad_config::Config;
use vivad_roles::{ADAPTER_FILES, AdapterInfo, Fronts, Llm};
use vivad_runtime::{Error, Result};
use vivad_store::Files;

const PERIOD: Duration = Duration::from_millis(250);
/// A failed reload is retried after `FIRST_RETRY`, and the delay then doubles up to `LAST_RETRY`.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

/// The config's text, and the canonical path, size and modification time of each file that it names.
#[derive(Clone, Default, PartialEq)]
struct Fingerprint(Option<Vec<u8>>, Vec<Option<(PathBuf, u64, SystemTime)>>);

impl Fingerprint {
    fn take(path: &Path) -> Self {
        let stamp = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            Some((path.canonicalize().ok()?, metadata.len(), metadata.modified().ok()?))
        };
        let text = fs::read(path).ok();
        let config = Config::read(path).unwrap_or_default();
        let sources = config.llm.iter().flat_map(|llm| llm.adapters.values());
        let folders = sources.filter_map(|source| Files::folder_of(source.location(), config.folder()));
        let files = ADAPTER_FILES.into_iter();
        let prompts = config.llm.iter().flat_map(|llm| &llm.prompts);
        let prompts = prompts.flat_map(|prompt| prompt.tools.iter().chain([&prompt.system]));
        let paths = folders.flat_map(|folder| files.clone().map(move |file| folder.join(file)));
        Self(text, paths.chain(prompts.map(|path| config.folder().join(path))).map(stamp).collect())
    }
}

pub struct Reloader {
    config: Arc<Config>,
    fronts: Arc<Fronts>,
    /// Why the last reload failed, if it did.
    error: Mutex<Option<String>>,
    /// Names the keys of the config file that have changed, and that only a restart applies.
    restart_warning: Mutex<Option<String>>,
}

impl Reloader {
    pub(crate) fn new(config: Arc<Config>, fronts: Arc<Fronts>) -> Self {
        Self { config, fronts, error: Mutex::default(), restart_warning: Mutex::default() }
    }

    /// Applies the config file's adapters, default adapter and prompts, all or nothing.
    pub async fn reload(&self) -> Result<Vec<AdapterInfo>> {
        let Some(path) = self.config.path.clone() else {
            let advice = "the server runs a built-in profile; start it with a config file to use adapters";
            return Err(Error::Precondition(advice.into()));
        };
        let saved = tokio::task::spawn_blocking(move || Config::read(&path)).await?;
        if let Ok(saved) = &saved {
            self.warn_of_restart(saved);
            if self.config.llm.is_none() {
                return Ok(Vec::new());
            }
        }
        let llm = self.fronts.get::<Llm>()?;
        let before = llm.adapters();
        let applied = async { llm.reload(saved?).await }.await.map(|()| llm.adapters());
        let applied = applied.map_err(|error| format!("the adapters and cached prompts stay as they were: {error:#}"));
        let error = applied.as_ref().err().cloned();
        let last_error = std::mem::replace(&mut *self.error.lock(), error);
        match &applied {
            Ok(adapters) => {
                if *adapters != before {
                    let names: Vec<_> = adapters.iter().map(|one| (&one.name, &one.digest[..12])).collect();
                    tracing::info!("serving the adapters {names:?}");
                }
            }
            Err(error) if last_error.as_ref() == Some(error) => {}
            Err(error) => tracing::error!("{error}"),
        }
        applied.map_err(Error::Precondition)
    }

    fn warn_of_restart(&self, saved: &Config) {
        const RELOADED: [&str; 3] = ["llm.adapters", "llm.default_adapter", "llm.prompts"];
        let mut keys = self.config.changed_keys(saved);
        keys.retain(|key| !RELOADED.iter().any(|reloaded| key.starts_with(reloaded)));
        let warning =
            (!keys.is_empty()).then(|| format!("these keys have changed, and need a restart: {}", keys.join(", ")));
        let mut shown = self.restart_warning.lock();
        if let Some(warning) = warning.as_ref().filter(|_| warning != *shown) {
            tracing::warn!("{warning}");
        }
        *shown = warning;
    }

    pub(crate) fn restart_warning(&self) -> Option<String> {
        self.restart_warning.lock().clone()
    }

    pub(crate) fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }

    /// Never returns. It starts with a reload, which covers whatever was saved while the models loaded.
    pub async fn watch(&self) {
        let Some(path) = &self.config.path else {
            return std::future::pending().await;
        };
        let mut seen = Fingerprint::default();
        let mut tried = None;
        let mut tried_at = Instant::now();
        let mut delay = FIRST_RETRY;
        loop {
            tokio::time::sleep(PERIOD).await;
            let path = path.clone();
            let Ok(now) = tokio::task::spawn_blocking(move || Fingerprint::take(&path)).await else { continue };
            // Files that are still being written change from one poll to the next.
            let is_settled = std::mem::replace(&mut seen, now.clone()) == now;
            let is_new = tried.as_ref() != Some(&now);
            let has_failed = self.error().is_some();
            if is_new || !has_failed {
                delay = FIRST_RETRY / 2;
            }
            if is_settled && (is_new || (has_failed && tried_at.elapsed() >= delay)) {
                self.reload().await.ok();
                tried = Some(now);
                tried_at = Instant::now();
                delay = LAST_RETRY.min(2 * delay);
            }
        }
    }
}
