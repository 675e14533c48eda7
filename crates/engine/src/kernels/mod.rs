//! Chooses each model's kernels for the GPU in use.
//!
//! No path serves, not even the plain one, until a trial has shown that it gives the CPU's results on that GPU.

mod choice;
mod trial;

pub use choice::{KernelChoice, PartChoice};
pub use trial::{TrialRequest, Verdict};

use anyhow::{Context, Result};
use vivad_config::{Config, Kernels};
use vivad_ops::Device;
use vivad_roles::{ModelSpec, Part};

/// Chooses and sets the spec's kernels. Returns `None` on a CPU or with an external engine, where there is no choice.
pub async fn choose_kernels(spec: &mut ModelSpec, config: &Config, device: &Device) -> Result<Option<KernelChoice>> {
    let Some(card) = device.card() else { return Ok(None) };
    let mut parts = Vec::new();
    for Part { name, subject, paths, limit } in spec.parts(config.device.kernels)? {
        let is_timed = config.device.kernels == Kernels::Auto && paths.len() > 1;
        let verdicts = trial::verdicts(name, TrialRequest { subject, paths, is_timed }, card).await?;
        let choice = PartChoice::new(name, &verdicts, limit);
        parts.push(
            choice.with_context(|| format!("[{}]: no kernels of the {name} are right on {}", spec.role, card.name))?,
        );
    }
    if parts.is_empty() {
        return Ok(None);
    }
    let choice = KernelChoice { parts };
    spec.set_kernels(&choice.paths());
    Ok(Some(choice))
}
