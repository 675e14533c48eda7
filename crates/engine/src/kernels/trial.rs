//! Runs a part's trial in a child process, `vivad trial`, because an illegal memory access would ruin this process's
//! CUDA context. The verdicts are kept on disk.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};
use vivad_ops::{DeviceProperties, KernelPath};
use vivad_roles::Subject;

/// The time limit for one path. A first run on a card newer than a T4 also waits for the driver to compile each kernel.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The argument of `vivad trial`, passed as JSON.
#[derive(Deserialize, Serialize)]
pub struct TrialRequest {
    pub subject: Subject,
    pub paths: Vec<KernelPath>,
    /// A timed trial needs a verdict on every path. One that is not timed is ended at the first that is right.
    pub is_timed: bool,
}

/// What became of one path. The child prints each as a line of JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Verdict {
    pub path: KernelPath,
    /// The largest relative error of any row against the CPU, or why the path could not run.
    pub error: Result<f64, String>,
    pub tolerance: f64,
    /// The time of each workload, if the path is right and the trial is timed.
    pub seconds: Vec<f64>,
}

impl Verdict {
    pub fn is_right(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }
}

/// The verdicts on the request's paths, in their order.
pub async fn verdicts(name: &str, mut request: TrialRequest, card: &DeviceProperties) -> Result<Vec<Verdict>> {
    let program = std::env::current_exe()?;
    let build = program.metadata().and_then(|file| Ok((file.len(), file.modified()?)))?;
    let file = verdict_file(&format!("{card:?} {build:?} {}", serde_json::to_string(&request)?));
    if let Some(kept) = file.as_ref().and_then(|file| serde_json::from_slice(&std::fs::read(file).ok()?).ok()) {
        return Ok(kept);
    }

    tracing::info!("trying the {name}'s kernels on {}; the result is kept for later starts", card.name);
    let mut verdicts = Vec::new();
    while !request.paths.is_empty() && (request.is_timed || !verdicts.iter().any(Verdict::is_right)) {
        let more = run_child(&program, &request).await?;
        request.paths.drain(..more.len());
        verdicts.extend(more);
    }
    // A path that could not run may only have lacked memory, so it is tried again at the next start.
    let is_final = verdicts.iter().all(|verdict| verdict.error.is_ok()) && verdicts.iter().any(Verdict::is_right);
    if is_final
        && let Some(file) = file
        && let Err(error) = keep(&file, &verdicts)
    {
        tracing::warn!("cannot keep the trial's result in {}: {error}", file.display());
    }
    Ok(verdicts)
}

/// Gives a verdict on one or more of the first paths. If the child dies, that is the verdict on the path it was at.
async fn run_child(program: &Path, request: &TrialRequest) -> Result<Vec<Verdict>> {
    let mut command = Command::new(program);
    command.arg("trial").arg(serde_json::to_string(request)?).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().context("cannot start the kernels' trial")?;
    let mut lines = BufReader::new(child.stdout.take().context("the trial has no output")?).lines();
    let mut verdicts = Vec::new();
    for &path in &request.paths {
        let broken = |why: String| Verdict { path, error: Err(why), tolerance: 0.0, seconds: Vec::new() };
        let verdict = match timeout(TIMEOUT, lines.next_line()).await {
            Ok(Ok(Some(line))) => serde_json::from_str(&line)?,
            Ok(_) => broken(format!("its process ended with {}", child.wait().await?)),
            Err(_) => broken(format!("it took over {} s", TIMEOUT.as_secs())),
        };
        // After an error the child's CUDA context may be ruined, so the next path gets another child.
        let is_last = verdict.error.is_err() || (verdict.is_right() && !request.is_timed);
        verdicts.push(verdict);
        if is_last {
            break;
        }
    }
    // The child must have released its GPU memory before anything else takes any.
    child.kill().await.ok();
    Ok(verdicts)
}

fn verdict_file(key: &str) -> Option<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(cache.join("vivad").join(format!("trial-{}.json", vivad_store::hex(&Sha256::digest(key)[..12]))))
}

fn keep(file: &Path, verdicts: &[Verdict]) -> Result<()> {
    std::fs::create_dir_all(file.parent().context("it is in no folder")?)?;
    Ok(std::fs::write(file, serde_json::to_vec(verdicts)?)?)
}
