//! One file from the hub, resumed where it broke off. hf-hub's own download would start again.

use super::api;
use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use hf_hub::{HFError, HFRepository, RepoTypeModel};
use sha2::{Digest, Sha256};
use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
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
        let file = File::options().read(true).write(true).create(true).truncate(false).open(partial)?;
        // Another process may be fetching the same file. On a network volume the lock may not keep it out, so each
        // byte is written at its own place, where the other writes the same.
        file.lock()?;
        let mut failures = 0;
        let mut furthest = 0;
        while !target.is_file() {
            let Err(error) = self.resume(&file, progress).await else {
                self.verify(&file)?;
                file.sync_all()?;
                return fs::rename(partial, target)
                    .or_else(|error| if target.is_file() { Ok(()) } else { Err(error.into()) });
            };
            let length = file.metadata()?.len();
            failures = if length > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(length);
            match error.downcast_ref() {
                Some(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                    bail!("the hub refuses it; {}", api::NEEDS_A_TOKEN)
                }
                _ if failures == MAX_FAILURES => return Err(error.context("run the command again to resume")),
                Some(&HFError::RateLimited { retry_after, .. }) => api::wait_out_rate_limit(retry_after).await,
                _ => sleep(Duration::from_secs(failures.into())).await,
            }
        }
        Ok(())
    }

    /// Empties the file if its hash is wrong, and for no other error. Its name may by now be another process's target.
    fn verify(&self, file: &File) -> Result<()> {
        let Some(expected) = self.sha256 else { return Ok(()) };
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        for offset in (0..self.size).step_by(buffer.len()) {
            let piece = &mut buffer[..(self.size - offset).min(1 << 20) as usize];
            file.read_exact_at(piece, offset)?;
            hasher.update(piece);
        }
        let digest = crate::hex(&hasher.finalize());
        if !digest.eq_ignore_ascii_case(expected) {
            file.set_len(0)?;
            bail!("its SHA-256 is {digest}, and the hub lists {expected}; run the command again");
        }
        Ok(())
    }

    async fn resume(&self, file: &File, progress: &dyn Fn(u64)) -> Result<()> {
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
            done = 0;
        }
        while let Some(chunk) = timeout(STALL, chunks.next()).await.context("the download stalled")? {
            let chunk = chunk?;
            file.write_all_at(&chunk, done)?;
            done += chunk.len() as u64;
            progress(done);
        }
        ensure!(done == self.size, "the hub sent {done} of {} bytes", self.size);
        Ok(file.set_len(self.size)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_another_process_has_finished_and_renamed_is_emptied_only_for_a_wrong_hash() {
        let folder = tempfile::TempDir::new().unwrap();
        let [partial, target] = ["partial", "target"].map(|name| folder.path().join(name));
        fs::write(&partial, "weights").unwrap();
        let file = File::options().read(true).write(true).open(&partial).unwrap();
        fs::rename(&partial, &target).unwrap();
        let remote = &hf_hub::HFClient::new().unwrap().model("some", "model");
        let right = crate::hex(&Sha256::digest("weights"));
        for (size, sha256, is_right, length) in [(7, &right[..], true, 7), (8, &right, false, 7), (7, "00", false, 0)] {
            let source = Source { remote, commit: "", file: "", size, sha256: Some(sha256) };
            assert_eq!((source.verify(&file).is_ok(), target.metadata().unwrap().len()), (is_right, length));
        }
    }
}
