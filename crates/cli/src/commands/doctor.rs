//! `vivad doctor`

use crate::{options::profiles, terminal::Output};
use anyhow::{Result, ensure};
use serde_json::json;
use vivad_checks::doctor::{self, Check};
use vivad_engine::{
    Profile,
    config::{DeviceKind, Kernels},
    open_device,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// auto, cpu or cuda
    #[arg(long, default_value = "auto", value_parser = vivad_engine::config::choice::<DeviceKind>)]
    device: DeviceKind,
    /// On a GPU, also run the start-up trial at the widths of this profile's models; nothing is downloaded
    #[arg(long, value_parser = profiles())]
    profile: Option<Profile>,
    /// The paths of that trial: fused, plain, or auto for both
    #[arg(long, default_value = "auto", requires = "profile", value_parser = vivad_engine::config::choice::<Kernels>)]
    kernels: Kernels,
}

pub fn run(arguments: Arguments, output: Output) -> Result<()> {
    let device = open_device(arguments.device)?;
    ensure!(
        arguments.profile.is_none() || device.card().is_some(),
        "`--profile` compares a GPU with the CPU, and no GPU is in use; `--device cuda` says why"
    );
    let mut checks = Vec::new();
    let mut report = |check: Check| {
        let detail = check.failure.clone().unwrap_or(format!(
            "{:.1e} of {:.1e}",
            check.error.unwrap_or(f64::NAN),
            check.tolerance
        ));
        output.show(&format!("{:<4} {:<48} {detail}\n", if check.passed { "ok" } else { "FAIL" }, check.name)).ok();
        checks.push(check);
    };
    doctor::run(&device, &mut report);
    if let Some(profile) = arguments.profile {
        doctor::run_profile(profile, arguments.kernels, &device, report)?;
    }
    let failed = checks.iter().filter(|check| !check.passed).count();
    output.report(&json!({"device": device.name(), "passed": failed == 0, "checks": checks}), || {
        format!("{} of {} checks pass on {}", checks.len() - failed, checks.len(), device.name())
    })?;
    let wrong = checks.iter().filter(|check| !check.passed && check.failure.is_none()).count();
    ensure!(wrong == 0, "{failed} checks failed, so results on this device cannot be trusted");
    ensure!(failed == 0, "{failed} checks could not run, and each says why");
    Ok(())
}
