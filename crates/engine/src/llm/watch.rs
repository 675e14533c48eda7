//! Reloads the adapters when the config file, or a file of an adapter that it names, is saved.
//!
//! It polls. File events would miss a swapped link further up the path, and network volumes have none.

use super::adapters::FILES;
use crate::{Config, Engine, Files};
use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

const PERIOD: Duration = Duration::from_millis(250);

/// The config's text, and where each adapter file really is, how long, and how old.
#[derive(Clone, Default, PartialEq)]
struct Fingerprint(Option<Vec<u8>>, Vec<Option<(PathBuf, u64, SystemTime)>>);

impl Fingerprint {
    fn take(path: &Path) -> Self {
        let stamp = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            Some((path.canonicalize().ok()?, metadata.len(), metadata.modified().ok()?))
        };
        let (text, config) = (fs::read(path).ok(), Config::read(path).unwrap_or_default());
        let sources = config.llm.iter().flat_map(|llm| llm.adapters.values());
        let folders = sources.filter_map(|source| Files::folder_of(source.location(), config.folder()));
        Self(text, folders.flat_map(|folder| FILES.map(|file| stamp(folder.join(file)))).collect())
    }
}

/// Never returns. It starts with a reload, which covers whatever was saved while the models loaded.
pub async fn watch(engine: &Engine, path: &Path) {
    let (mut applied, mut seen) = (None, Fingerprint::default());
    loop {
        tokio::time::sleep(PERIOD).await;
        let path = path.to_owned();
        let Ok(now) = tokio::task::spawn_blocking(move || Fingerprint::take(&path)).await else { continue };
        // Files that are still being written change from one look to the next.
        if std::mem::replace(&mut seen, now.clone()) == now && applied.as_ref() != Some(&now) {
            engine.reload().await.ok();
            applied = Some(now);
        }
    }
}
