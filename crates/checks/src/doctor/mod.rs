//! Checks every fused operation and every model on a device, against references that run in f32 on the CPU.

mod dense;
mod engines;
mod fused;
mod models;
mod operations;
mod profile;

pub use profile::run_profile;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use vivad_ops::{Arithmetic, Device};

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    /// The largest relative L2 error of any row against the reference.
    pub error: Option<f64>,
    pub tolerance: f64,
    pub passed: bool,
    /// Why the check could not run.
    pub failure: Option<String>,
}

/// What a check got, what it expected, and the width of their rows.
type Comparison = (Vec<f32>, Vec<f32>, usize);

struct Doctor<'a> {
    device: &'a Device,
    report: &'a mut dyn FnMut(Check),
}

/// Each check runs by itself and is reported at once, so that one failure hides no other.
pub fn run(device: &Device, mut report: impl FnMut(Check)) {
    let mut doctor = Doctor { device, report: &mut report };
    operations::run(&mut doctor);
    models::run(&mut doctor);
    engines::run(&mut doctor);
    // The fused kernels run last, because an illegal address in one of them would fail every later check too.
    dense::run(&mut doctor);
    models::run_fused(&mut doctor);
    fused::run(&mut doctor);
}

impl Doctor<'_> {
    /// The relative error that is allowed for the type in which the device computes.
    fn rounding(&self, arithmetic: Arithmetic) -> f64 {
        match arithmetic.name(self.device.target()) {
            "f32" => 2e-5,
            "int16" => 5e-4,
            "int8" | "w8a8" => 2e-2,
            _ => 3e-3,
        }
    }

    fn check(&mut self, name: impl Into<String>, tolerance: f64, compare: impl FnOnce(&Device) -> Result<Comparison>) {
        let compared =
            catch_unwind(AssertUnwindSafe(|| compare(self.device))).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        let error = compared.and_then(|(got, expected, width)| distance(&got, &expected, width));
        let failure = error.as_ref().err().map(|failure| format!("{failure:#}"));
        let error = error.ok();
        (self.report)(Check {
            name: name.into(),
            error,
            tolerance,
            passed: error.is_some_and(|error| error <= tolerance),
            failure,
        });
    }
}

fn rows(got: Vec<Vec<f32>>, expected: Vec<Vec<f32>>) -> Result<Comparison> {
    Ok((got.concat(), expected.concat(), expected.first().map_or(1, Vec::len)))
}

/// The largest relative L2 error of any row of `width` values.
pub(crate) fn distance(got: &[f32], expected: &[f32], width: usize) -> Result<f64> {
    ensure!(got.len() == expected.len() && !got.is_empty(), "it gave {} values for {}", got.len(), expected.len());
    ensure!(got.iter().chain(expected).all(|value| value.is_finite()), "it gave NaN or infinite values");
    let row = |(got, expected): (&[f32], &[f32])| {
        let off: f64 = got.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
        (off / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().max(1e-30)).sqrt()
    };
    Ok(got.chunks(width).zip(expected.chunks(width)).map(row).fold(0.0, f64::max))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_row_a_nan_or_an_error_fails_its_check_alone() {
        let mut passed = Vec::new();
        let mut doctor = Doctor { device: &Device::cpu(), report: &mut |check| passed.push(check.passed) };
        doctor.check("wrong", 1e-3, |_| Ok((vec![1e6, 1.01], vec![1e6, 1.0], 1)));
        doctor.check("nan", 1e-3, |_| Ok((vec![f32::NAN], vec![1.0], 1)));
        doctor.check("error", 1e-3, |_| Err(anyhow!("no")));
        doctor.check("right", 1e-3, |_| Ok((vec![1.0], vec![1.0], 1)));
        assert_eq!(passed, [false, false, false, true]);
    }
}
