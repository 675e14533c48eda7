//! `vivad doctor`

use crate::terminal::Output;
use anyhow::{Result, ensure};
use serde_json::json;
use vivad_checks::doctor;
use vivad_engine::{config::DeviceKind, open_device};

pub fn run(kind: DeviceKind, output: Output) -> Result<()> {
    let device = open_device(kind)?;
    let mut checks = Vec::new();
    doctor::run(&device, |check| {
        let detail = check.failure.clone().unwrap_or(format!(
            "{:.1e} of {:.1e}",
            check.error.unwrap_or(f64::NAN),
            check.tolerance
        ));
        output.show(&format!("{:<4} {:<48} {detail}\n", if check.passed { "ok" } else { "FAIL" }, check.name)).ok();
        checks.push(check);
    });
    let failed = checks.iter().filter(|check| !check.passed).count();
    output.report(&json!({"device": device.name(), "passed": failed == 0, "checks": checks}), || {
        format!("{} of {} checks pass on {}", checks.len() - failed, checks.len(), device.name())
    })?;
    let wrong = checks.iter().filter(|check| !check.passed && check.failure.is_none()).count();
    ensure!(wrong == 0, "{failed} checks failed, so results on this device cannot be trusted");
    ensure!(failed == 0, "{failed} checks could not run, and each says why");
    Ok(())
}
