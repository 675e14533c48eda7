//! The start-up trial of each of a profile's models, at their real widths and with no download.

use super::Check;
use crate::trial;
use anyhow::Result;
use vivad_engine::{Config, ModelSpec, Part, Profile, Shapes, TrialRequest, Verdict, config::Kernels};
use vivad_ops::{Device, KernelPath};

/// With `Kernels::Auto` every path is checked. The others name the ones to check.
pub fn run_profile(profile: Profile, kernels: Kernels, device: &Device, mut report: impl FnMut(Check)) -> Result<()> {
    let config = Config { synthetic: Some(Shapes::Of(profile)), ..profile.config() };
    for role in config.roles() {
        for Part { name, subject, mut paths, .. } in ModelSpec::read(role, &config, None)?.parts(kernels)? {
            paths.retain(|&path| kernels != Kernels::Fused || path != KernelPath::Plain);
            trial::run(&TrialRequest { subject, paths, is_timed: false }, device, |verdict| {
                let passed = verdict.is_right();
                let Verdict { path, error, tolerance, .. } = verdict;
                let name = format!("{role}: the {name}, {path}");
                report(Check { name, error: error.as_ref().ok().copied(), tolerance, passed, failure: error.err() });
                Ok(())
            })?;
        }
    }
    Ok(())
}
