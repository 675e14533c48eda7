//! A model on the Hugging Face hub, in the cache that Python's tools use too. The hub is asked only for what the
//! cache cannot answer, so a model that has been pulled starts without a network.

use crate::{api, download};
use anyhow::{Context, Result, anyhow, ensure};
use hf_hub::HFClient;
use sha2::{Digest, Sha256};
use std::{
    collections::HashMap,
    fs,
    path::{Component, Path, PathBuf},
    sync::{Arc, OnceLock},
};
use tokio::runtime::Handle;
use vivad_config::Location;

/// A download's progress callback. It gets the file's name, the bytes so far, and the total.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

pub struct Repository {
    pub commit: String,
    name: String,
    folder: PathBuf,
    /// `None` if the network may not be used.
    online: Option<Progress>,
    listing: OnceLock<Result<HashMap<String, api::Listed>, String>>,
}

impl Repository {
    pub fn open(location: Location, progress: Option<Progress>) -> Result<Self> {
        let offline =
            std::env::var("HF_HUB_OFFLINE").is_ok_and(|set| ["1", "true", "yes", "on"].contains(&&*set.to_lowercase()));
        let name = location.model.to_owned();
        let revision = location.revision.unwrap_or("main");
        let folder = hf_hub::resolve_cache_dir().join(format!("models--{}", name.replace('/', "--")));
        let reference = folder.join("refs").join(checked_relative_path(revision)?);
        let mut this = Self {
            commit: revision.into(),
            name,
            folder,
            online: progress.filter(|_| !offline),
            listing: OnceLock::new(),
        };
        if let Ok(commit) = fs::read_to_string(&reference) {
            this.commit = commit.trim().into();
        }
        if !is_commit(&this.commit) {
            this.commit = this.ask(api::commit(&this.name, revision))?;
            ensure!(is_commit(&this.commit), "the hub named no commit");
            write(&reference, &this.commit)?;
        }
        Ok(this)
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let snapshot = self.folder.join("snapshots").join(&self.commit);
        let path = snapshot.join(checked_relative_path(file)?);
        let absent = self.folder.join(".no_exist").join(&self.commit).join(file);
        if path.is_file() || absent.exists() {
            return Ok(path.is_file().then_some(path));
        }
        // Only the hub can say that a file does not exist. A model without one of its files may run, and be wrong.
        let list = || self.ask(api::list(&self.name, &self.commit)).map_err(|error| format!("{error:#}"));
        let listing = self.listing.get_or_init(list).as_ref();
        let listing = listing.map_err(|error| anyhow!("{file} is not in the cache, and {error}"))?;
        let (Some(listed), Some(progress)) = (listing.get(file), &self.online) else {
            // A read-only cache only means asking again next time.
            write(&absent, "").ok();
            return Ok(None);
        };
        let label = format!("{}/{file}", self.name);
        let (owner, name) = hf_hub::split_id(&self.name);
        let remote = HFClient::new()?.model(owner, name);
        let size = listed.size;
        // Each target has its own partial file, even if two hold the same bytes, since the file is renamed to its target.
        let key = crate::hex(&Sha256::digest(format!("{}/{file}", self.commit)));
        let partial = self.folder.join("blobs").join(format!("{key}.incomplete"));
        let source = download::Source { remote: &remote, commit: &self.commit, file, size, sha256: listed.sha256() };
        let fetched = Handle::current().block_on(source.fetch(&partial, &path, &|done| progress(&label, done, size)));
        fetched.with_context(|| format!("cannot download {label}"))?;
        Ok(Some(path))
    }

    fn ask<T>(&self, question: impl Future<Output = Result<T>>) -> Result<T> {
        ensure!(
            self.online.is_some(),
            "{} has not been downloaded; run `vivad pull` with a network, and without HF_HUB_OFFLINE",
            self.name
        );
        Handle::current().block_on(question)
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Names come from the hub and from a model's own files, and must not lead out of the cache.
fn checked_relative_path(name: &str) -> Result<&str> {
    ensure!(
        Path::new(name).components().all(|part| matches!(part, Component::Normal(_))),
        "`{name}` is not a plain name"
    );
    Ok(name)
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}; HF_HOME sets the cache's folder", path.display()))
}
