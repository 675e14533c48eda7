//! Chooses the LLM's kernels for the card at hand.
//!
//! A path other than the plain one is used only once it has proved right and faster there. The trial runs in a child
//! process, `vivad trial`, because a bad address would ruin this process's CUDA context. Its verdict is kept on disk.

use crate::{Architecture, Blueprint, Config, config::Kernels};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{fmt, path::PathBuf, process::Stdio, time::Duration};
use tokio::{io::AsyncReadExt, process::Command};
use vivad_models::llm;
use vivad_ops::{Card, Device, KvType, LlmKernels};

/// The first run on a card newer than a T4 also waits for the driver to compile every kernel.
const PATIENCE: Duration = Duration::from_secs(600);

/// The child's argument, as JSON.
#[derive(Deserialize, Serialize)]
pub struct TrialRequest {
    pub model: llm::Config,
    pub int8_kv: bool,
}

/// The child prints one as a line of JSON for the fused step, and then one for its graphs.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Trial {
    pub is_right: bool,
    /// Against the path before it. The emulator's times mean nothing, so it gives none.
    pub speedup: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelChoice {
    pub kernels: LlmKernels,
    /// Why no further path is used.
    pub reason: Option<String>,
}

impl fmt::Display for KernelChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self.kernels {
            LlmKernels::Plain => "plain",
            LlmKernels::Fused => "fused",
            LlmKernels::FusedGraphs => "fused, with CUDA graphs",
        })?;
        self.reason.iter().try_for_each(|reason| write!(formatter, ": {reason}"))
    }
}

impl KernelChoice {
    fn plain(reason: &str) -> Self {
        Self { kernels: LlmKernels::Plain, reason: Some(reason.into()) }
    }

    /// Each path builds on the one before, so the first that fails ends the choice.
    fn from_trials(trials: &[Trial]) -> Self {
        let paths = [("the fused step", LlmKernels::Plain), ("replaying graphs", LlmKernels::Fused)];
        for (index, (name, fallback)) in paths.into_iter().enumerate() {
            let failure = match trials.get(index) {
                None => "did not finish its trial".into(),
                Some(Trial { is_right: false, .. }) => "gave wrong results in its trial".into(),
                Some(Trial { speedup: Some(speedup), .. }) if *speedup <= 1.0 => {
                    format!("ran at {speedup:.2} times the speed")
                }
                Some(_) => continue,
            };
            return Self { kernels: fallback, reason: Some(format!("{name} {failure}")) };
        }
        Self { kernels: LlmKernels::FusedGraphs, reason: None }
    }
}

/// Sets the blueprint's kernels. `None` for any but an LLM on a GPU, which have no choice.
pub async fn choose_kernels(
    blueprint: &mut Blueprint,
    config: &Config,
    device: &Device,
) -> Result<Option<KernelChoice>> {
    let (Architecture::Llm(model), Some(card)) = (&blueprint.architecture, device.card()) else { return Ok(None) };
    let choice = if config.device.kernels == Kernels::Plain {
        KernelChoice::plain("`device.kernels` says so")
    } else if let Some(obstacle) = llm::fused_obstacle(model, &blueprint.llm_options, blueprint.checkpoint()?) {
        KernelChoice::plain(obstacle)
    } else {
        let request = TrialRequest { model: model.clone(), int8_kv: blueprint.llm_options.kv_type == KvType::Int8 };
        KernelChoice::from_trials(&trials(&serde_json::to_string(&request)?, card).await?)
    };
    blueprint.llm_options.kernels = choice.kernels;
    Ok(Some(choice))
}

async fn trials(request: &str, card: &Card) -> Result<Vec<Trial>> {
    let parse = |lines: &str| lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<_>>();
    let program = std::env::current_exe()?;
    let build = program.metadata().and_then(|file| Ok((file.len(), file.modified()?)))?;
    let path = verdict_path(&format!("{card:?} {build:?} {request}"));
    let kept = path.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(trials) = kept.as_deref().map(parse).filter(|trials| !trials.is_empty()) {
        return Ok(trials);
    }

    tracing::info!("trying the fused LLM step on {}; the result is kept for later starts", card.name);
    let mut command = Command::new(program);
    command.args(["trial", request]).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child =
        command.spawn().context("cannot start the kernels' trial; `device.kernels = \"plain\"` needs none")?;
    let mut stdout = child.stdout.take().context("the trial has no output")?;
    let ended = tokio::time::timeout(PATIENCE, child.wait()).await;
    // Its memory must be back before any weights load.
    child.kill().await.ok();
    let mut lines = String::new();
    stdout.read_to_string(&mut lines).await?;

    // A trial that broke off may only have lacked memory, so it is run again at the next start.
    if let (Some(path), Ok(Ok(status))) = (path, ended)
        && status.success()
        && let Err(error) =
            path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, &lines))
    {
        tracing::warn!("cannot keep the trial's result in {}: {error}", path.display());
    }
    Ok(parse(&lines))
}

fn verdict_path(key: &str) -> Option<PathBuf> {
    let cache =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    let name: String = Sha256::digest(key)[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    Some(cache.join("vivad").join(format!("trial-{name}.jsonl")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_used_only_if_it_is_right_and_faster() {
        let trial = |is_right, speedup| Trial { is_right, speedup: Some(speedup) };
        let choice = |trials: &[Trial]| KernelChoice::from_trials(trials).to_string();
        assert_eq!(choice(&[trial(true, 1.5), trial(true, 1.1)]), "fused, with CUDA graphs");
        assert_eq!(
            choice(&[trial(true, 1.5), trial(true, 0.9)]),
            "fused: replaying graphs ran at 0.90 times the speed"
        );
        assert_eq!(choice(&[trial(true, 1.5)]), "fused: replaying graphs did not finish its trial");
        assert_eq!(choice(&[trial(true, 0.8), trial(true, 2.0)]), "plain: the fused step ran at 0.80 times the speed");
        assert_eq!(choice(&[trial(false, 9.0)]), "plain: the fused step gave wrong results in its trial");
        assert_eq!(choice(&[]), "plain: the fused step did not finish its trial");
    }
}
