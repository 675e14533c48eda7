//! Chooses each model's kernels for the GPU in use.
//!
//! A path other than the plain one is used only after a trial has shown it correct and faster on that GPU. The trial
//! runs in a child process, `vivad trial`, because an illegal memory access would ruin this process's CUDA context. Its
//! result is cached on disk.

use crate::{
    Architecture, Config, ModelSpec, Role,
    config::{Kernels, ModelEngine, Quantization},
};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{fmt, path::PathBuf, process::Stdio, time::Duration};
use tokio::{io::AsyncReadExt, process::Command};
use vivad_models::{llm, sentence, vit, whisper};
use vivad_ops::{Device, DeviceProperties, KernelPath, KvType};

/// The trial's time limit. A first run on a card newer than a T4 also waits for the driver to compile every kernel.
const TIMEOUT: Duration = Duration::from_secs(600);

/// The argument of `vivad trial`, passed as JSON.
#[derive(Deserialize, Serialize)]
pub enum TrialRequest {
    Speech { model: whisper::Config, is_w8a8: bool },
    Vision { model: vit::Config, is_w8a8: bool },
    Embedding { model: sentence::Config, is_w8a8: bool },
    Llm { model: llm::Config, int8_kv: bool },
}

/// The result for one kernel path. The child prints a line of JSON for the fused kernels, and then one for CUDA graphs,
/// which an embedder does not use.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Trial {
    pub is_right: bool,
    /// The speed relative to the previous path. `None` on the emulator, whose times mean nothing.
    pub speedup: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelChoice {
    pub kernels: KernelPath,
    /// Why the next faster path is not used.
    pub reason: Option<String>,
}

impl fmt::Display for KernelChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self.kernels {
            KernelPath::Plain => "plain",
            KernelPath::Fused => "fused",
            KernelPath::FusedGraphs => "fused, with CUDA graphs",
        })?;
        self.reason.iter().try_for_each(|reason| write!(formatter, ": {reason}"))
    }
}

impl KernelChoice {
    fn plain(reason: &str) -> Self {
        Self { kernels: KernelPath::Plain, reason: Some(reason.into()) }
    }

    /// Each path builds on the one before, so the first that fails ends the choice.
    fn from_trials(trials: &[Trial], role: Role) -> Self {
        let paths = [("the fused step", KernelPath::Plain), ("replaying graphs", KernelPath::Fused)];
        for (index, (name, fallback)) in paths.into_iter().enumerate() {
            if role == Role::Embedding && fallback == KernelPath::Fused {
                return Self { kernels: fallback, reason: None };
            }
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
        Self { kernels: KernelPath::FusedGraphs, reason: None }
    }
}

/// Chooses and sets the spec's kernels. Returns `None` on a CPU or with an external engine, where there is no choice.
pub async fn choose_kernels(spec: &mut ModelSpec, config: &Config, device: &Device) -> Result<Option<KernelChoice>> {
    let Some(card) = device.card().filter(|_| spec.engine() == ModelEngine::Candle) else { return Ok(None) };
    let choice = match trial_request(spec)? {
        _ if config.device.kernels == Kernels::Plain => KernelChoice::plain("`device.kernels` says so"),
        Err(obstacle) => KernelChoice::plain(obstacle),
        Ok(request) => {
            let trials = trials(spec.role, &serde_json::to_string(&request)?, card).await?;
            KernelChoice::from_trials(&trials, spec.role)
        }
    };
    spec.set_kernels(choice.kernels);
    Ok(Some(choice))
}

/// The trial to run for this model. The inner error says why the fused kernels cannot run it.
fn trial_request(spec: &ModelSpec) -> Result<Result<TrialRequest, &'static str>> {
    let is_w8a8 = spec.quantization == Quantization::W8a8;
    let misaligned = |depths: &[usize]| {
        depths.iter().any(|depth| depth % 8 > 0).then_some("the fused matmuls take only widths that are multiples of 8")
    };
    let (request, obstacle) = match &spec.architecture {
        Architecture::Speech(model) => {
            (TrialRequest::Speech { model: model.clone(), is_w8a8 }, misaligned(&model.matmul_depths()))
        }
        Architecture::Vision(model) => {
            let request = TrialRequest::Vision { model: model.with_layers(model.stack.layers), is_w8a8 };
            (request, misaligned(&model.matmul_depths()))
        }
        Architecture::Embedding(model, _) => {
            (TrialRequest::Embedding { model: model.clone(), is_w8a8 }, misaligned(&[model.stack.intermediate_size]))
        }
        Architecture::Llm(model) => {
            let request = TrialRequest::Llm { model: model.clone(), int8_kv: spec.llm_options.kv_type == KvType::Int8 };
            (request, llm::fused_obstacle(model, &spec.llm_options, spec.checkpoint()?))
        }
        Architecture::Ggml(_) => return Ok(Err("whisper.cpp has its own")),
    };
    Ok(obstacle.map_or(Ok(request), Err))
}

async fn trials(role: Role, request: &str, card: &DeviceProperties) -> Result<Vec<Trial>> {
    let parse = |lines: &str| lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<_>>();
    let program = std::env::current_exe()?;
    let build = program.metadata().and_then(|file| Ok((file.len(), file.modified()?)))?;
    let path = verdict_path(&format!("{card:?} {build:?} {request}"));
    let kept = path.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(trials) = kept.as_deref().map(parse).filter(|trials| !trials.is_empty()) {
        return Ok(trials);
    }

    tracing::info!("trying the fused {role} kernels on {}; the result is kept for later starts", card.name);
    let mut command = Command::new(program);
    command.args(["trial", request]).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child =
        command.spawn().context("cannot start the kernels' trial; `device.kernels = \"plain\"` needs none")?;
    let mut stdout = child.stdout.take().context("the trial has no output")?;
    let ended = tokio::time::timeout(TIMEOUT, child.wait()).await;
    // The child must have released its GPU memory before any weights load.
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
        let choice = |trials: &[Trial]| KernelChoice::from_trials(trials, Role::Llm).to_string();
        assert_eq!(choice(&[trial(true, 1.5), trial(true, 1.1)]), "fused, with CUDA graphs");
        assert_eq!(
            choice(&[trial(true, 1.5), trial(true, 0.9)]),
            "fused: replaying graphs ran at 0.90 times the speed"
        );
        assert_eq!(choice(&[trial(true, 1.5)]), "fused: replaying graphs did not finish its trial");
        assert_eq!(choice(&[trial(true, 0.8), trial(true, 2.0)]), "plain: the fused step ran at 0.80 times the speed");
        assert_eq!(choice(&[trial(false, 9.0)]), "plain: the fused step gave wrong results in its trial");
        assert_eq!(KernelChoice::from_trials(&[trial(true, 1.5)], Role::Embedding).to_string(), "fused");
        assert_eq!(choice(&[]), "plain: the fused step did not finish its trial");
    }
}
