//! A model on the Hugging Face hub, in the cache that Python's tools use too. The hub is asked only for what the
//! cache cannot answer, so a model that has been pulled starts without a network.

use super::{Progress, download};
use crate::config::Location;
use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::TryStreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel, repository::RepoTreeEntry};
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::{
    collections::HashMap,
    fs,
    path::{Component, Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};
use tokio::runtime::Handle;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A repository's files, keyed by path.
type Listing = HashMap<String, Listed>;

struct Listed {
    size: u64,
    /// The hub lists a SHA-256 for each LFS file, which includes all weights.
    sha256: Option<String>,
}

pub struct Repository {
    pub commit: String,
    name: String,
    folder: PathBuf,
    /// `None` if the network may not be used.
    online: Option<Progress>,
    listing: OnceLock<Result<Listing, String>>,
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
            let info = this.request(async |remote| remote.info().revision(revision).send().await)?;
            this.commit = info.sha.filter(|commit| is_commit(commit)).context("the hub named no commit")?;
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
        let listing = match self.listing.get_or_init(|| self.list().map_err(|error| format!("{error:#}"))) {
            Ok(listing) => listing,
            // vivad fetches the weights last. If they are cached and this file is unknown, another tool filled the
            // cache and did not record which files are absent.
            Err(_) if has_weights(&snapshot) && !is_weights(&path) => return Ok(None),
            Err(_) if file == "model.safetensors" && has_weights(&snapshot) => return Ok(None),
            Err(error) => bail!("{file} is not in the cache, and {error}"),
        };
        let (Some(Listed { size, sha256 }), Some(progress)) = (listing.get(file), &self.online) else {
            // A read-only cache only means asking again next time.
            write(&absent, "").ok();
            return Ok(None);
        };
        let label = format!("{}/{file}", self.name);
        let remote = self.remote()?;
        // Each target has its own partial file, even if two hold the same bytes, since the file is renamed to its target.
        let key = crate::hex(&Sha256::digest(format!("{}/{file}", self.commit)));
        let partial = self.folder.join("blobs").join(format!("{key}.incomplete"));
        let source =
            download::Source { remote: &remote, commit: &self.commit, file, size: *size, sha256: sha256.as_deref() };
        let fetched = Handle::current().block_on(source.fetch(&partial, &path, &|done| progress(&label, done, *size)));
        fetched.with_context(|| format!("cannot download {label}; run the command again to resume"))?;
        Ok(Some(path))
    }

    fn list(&self) -> Result<Listing> {
        let entries: Vec<_> = self.request(async |remote| {
            remote.list_tree().revision(&self.commit).recursive(true).send()?.try_collect().await
        })?;
        let mut hashes = self.request(async |_| Ok(self.large_file_hashes().await))??;
        let files = entries.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } => {
                let sha256 = hashes.remove(&path);
                Some((path, Listed { size, sha256 }))
            }
            RepoTreeEntry::Directory { .. } => None,
        });
        Ok(files.collect())
    }

    /// The SHA-256 of each LFS file, keyed by path. The hub lists it as `lfs.oid`, which hf-hub does not pass on.
    async fn large_file_hashes(&self) -> Result<HashMap<String, String>> {
        let url =
            format!("{}/api/models/{}/tree/{}?recursive=true", HFClient::new()?.endpoint(), self.name, self.commit);
        let token_path = std::env::var_os("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), Into::into);
        let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty());
        let token = token.or_else(|| fs::read_to_string(token_path).ok());
        let client = reqwest::Client::builder().build()?;
        let mut entries = Vec::new();
        let mut page = Some(url);
        while let Some(url) = page {
            let mut request = client.get(url);
            if let Some(token) = &token {
                request = request.bearer_auth(token.trim());
            }
            let response = request.send().await?.error_for_status()?;
            page = next_page(&response);
            entries.extend(response.json::<Vec<Value>>().await?);
        }
        let hash = |entry: &Value| Some((entry["path"].as_str()?.into(), entry["lfs"]["oid"].as_str()?.into()));
        // For a gated model, the hub may send asterisks in place of a hash.
        Ok(entries.iter().filter_map(hash).filter(|(_, hash): &(_, String)| !hash.contains('*')).collect())
    }

    fn remote(&self) -> Result<HFRepository<RepoTypeModel>> {
        let (owner, name) = hf_hub::split_id(&self.name);
        Ok(HFClient::new()?.model(owner, name))
    }

    fn request<T>(&self, send: impl AsyncFnOnce(HFRepository<RepoTypeModel>) -> Result<T, HFError>) -> Result<T> {
        let name = &self.name;
        ensure!(
            self.online.is_some(),
            "{name} has not been downloaded; run `vivad pull` with a network, and without HF_HUB_OFFLINE"
        );
        let remote = self.remote()?;
        let answer = Handle::current().block_on(async { tokio::time::timeout(TIMEOUT, send(remote)).await });
        answer.with_context(|| format!("the hub did not answer about {name}"))?.map_err(|error| match error {
            HFError::RevisionNotFound { .. } => anyhow!("{name} has no revision `{}`", self.commit),
            HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                anyhow!("{name} is not a folder, and the hub does not offer it; check the name, or set HF_TOKEN if it is private")
            }
            other => anyhow!(other).context(format!("{name} is not a folder, and the hub cannot be reached")),
        })
    }
}

/// The hub lists a large repository in pages, each with a `Link` header that names the next.
fn next_page(response: &reqwest::Response) -> Option<String> {
    let links = response.headers().get(reqwest::header::LINK)?.to_str().ok()?;
    let link = links.split(',').find(|link| link.contains(r#"rel="next""#))?;
    Some(link.split_once('<')?.1.split_once('>')?.0.into())
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_weights(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| ["safetensors", "bin", "gguf", "onnx"].iter().any(|known| extension == *known))
}

fn has_weights(snapshot: &Path) -> bool {
    let folders = [snapshot.into(), snapshot.join("onnx")].into_iter().flat_map(fs::read_dir);
    folders.flatten().flatten().any(|entry| is_weights(&entry.path()))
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
