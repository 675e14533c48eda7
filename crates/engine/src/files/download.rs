//! One file from the hub, resumed where it broke off. hf-hub's own download would start again.

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use hf_hub::{HFRepository, RepoTypeModel};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};
use tokio::time::{sleep, timeout};

const STALL: Duration = Duration::from_secs(60);
/// A download fails after this many attempts in a row that make no progress.
const MAX_FAILURES: u32 = 3;

pub struct Source<'a> {
    pub remote: &'a HFRepository<RepoTypeModel>,
    pub commit: &'a str,
    pub file: &'a str,
    pub size: u64,
    pub sha256: Option<&'a str>,
}

impl Source<'_> {
    /// Downloads to `partial`, and renames it to `target` only once it is complete and matches the hub's hash, if any.
    pub async fn fetch(&self, partial: &Path, target: &Path, progress: &dyn Fn(u64)) -> Result<()> {
        for folder in [partial, target].into_iter().filter_map(Path::parent) {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let mut file = File::options().append(true).create(true).open(partial)?;
        // Another process may be fetching the same file.
        file.lock()?;
        let mut failures = 0;
        let mut furthest = 0;
        while !target.is_file() {
            match self.resume(&mut file, progress).await {
                Ok(()) => {
                    self.verify(partial).inspect_err(|_| drop(file.set_len(0)))?;
                    file.sync_all().and_then(|()| fs::rename(partial, target))?;
                }
                Err(error) => {
                    let length = file.metadata()?.len();
                    failures = if length > furthest { 0 } else { failures + 1 };
                    furthest = furthest.max(length);
                    if failures == MAX_FAILURES {
                        return Err(error);
                    }
                    sleep(Duration::from_secs(failures.into())).await;
                }
            }
        }
        Ok(())
    }

    fn verify(&self, path: &Path) -> Result<()> {
        let Some(expected) = self.sha256 else { return Ok(()) };
        let digest = crate::hex(&Sha256::digest(vivad_ops::map_file(path)?));
        ensure!(digest.eq_ignore_ascii_case(expected), "its SHA-256 is {digest}, and the hub lists {expected}");
        Ok(())
    }

    async fn resume(&self, file: &mut File, progress: &dyn Fn(u64)) -> Result<()> {
        let mut done = file.metadata()?.len();
        if done == self.size {
            return Ok(());
        }
        let range = (1..self.size).contains(&done).then_some(done..self.size);
        let request =
            self.remote.download_file_stream().filename(self.file).revision(self.commit).maybe_range(range.clone());
        let (length, mut chunks) = timeout(STALL, request.send()).await.context("the hub does not answer")??;
        // A mirror may ignore the range.
        if range.is_none() || length == Some(self.size) {
            file.set_len(0)?;
            done = 0;
        }
        while let Some(chunk) = timeout(STALL, chunks.next()).await.context("the download stalled")? {
            let chunk = chunk?;
            file.write_all(&chunk)?;
            done += chunk.len() as u64;
            progress(done);
        }
        ensure!(done == self.size, "the hub sent {done} of {} bytes", self.size);
        Ok(())
    }
}
