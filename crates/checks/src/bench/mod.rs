//! Measurements, each beside a baseline from the same run.

mod drafting;
mod engines;
mod generation;
mod kernels;
mod limits;
mod models;
mod shapes;
mod step;

pub use drafting::drafting;
pub use generation::{generation, prefix};
pub use kernels::kernel_resources;
pub use limits::{Limits, Measured, Saved};
pub use models::{adapters, forward_passes};
pub use shapes::{latency, shapes};
pub use step::{bandwidth, step_counts};

use anyhow::Result;
use serde::Serialize;
use std::time::{Duration, Instant};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Figure {
    pub name: String,
    pub unit: &'static str,
    pub value: f64,
    /// The worst acceptable value, from the file of limits for this device.
    pub limit: Option<f64>,
    pub goal: Option<f64>,
    /// The value in a saved run.
    pub saved: Option<f64>,
    /// The name of the baseline.
    pub against: &'static str,
    pub baseline: Option<f64>,
    /// The speedup over the baseline. It is above 1 if `value` is the faster of the two.
    pub speedup: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread: Option<Spread>,
    /// The time as a share of the audio's length.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub real_time_factor: Option<f64>,
}

/// The runs of which a figure's value is the best.
#[derive(Clone, Debug, Serialize)]
pub struct Spread {
    pub runs: usize,
    pub median: f64,
    pub worst: f64,
}

impl Figure {
    /// `convert` turns seconds into the unit. A baseline that cannot run is left out.
    fn new(
        name: &str,
        unit: &'static str,
        seconds: f64,
        (against, baseline): (&'static str, Result<f64>),
        convert: impl Fn(f64) -> f64,
    ) -> Self {
        let baseline = baseline.inspect_err(|error| eprintln!("{name}: {against} cannot run: {error:#}")).ok();
        let speedup = baseline.map(|baseline| baseline / seconds);
        Self {
            name: name.into(),
            unit,
            value: convert(seconds),
            against,
            baseline: baseline.map(convert),
            speedup,
            ..Self::default()
        }
    }

    fn alone(name: String, unit: &'static str, value: f64) -> Self {
        Self { name, unit, value, ..Self::default() }
    }

    /// How many times as fast as `other` this is. More is better for a rate and for warps, and less for all else.
    pub fn speed_against(&self, other: f64) -> f64 {
        if self.unit.contains('/') || self.unit == "a multiprocessor" { self.value / other } else { other / self.value }
    }

    pub fn lacks_baseline(&self) -> bool {
        !self.against.is_empty() && self.baseline.is_none()
    }

    pub fn is_past_limit(&self) -> bool {
        self.limit.is_some_and(|limit| self.speed_against(limit) < 1.0)
    }
}

fn sentences() -> Vec<Vec<u32>> {
    (0..64).map(|index| crate::tokens(index, 8 + index * 7 % 41)).collect()
}

/// The fastest run, in seconds, of as many as start within a few seconds. Work that is too slow to run twice in that
/// time needs no warm-up.
fn fastest<T>(work: impl FnMut() -> Result<T>) -> Result<f64> {
    Ok(sorted_runs(1, work)?[0])
}

/// The seconds of at least `fewest` runs.
fn sorted_runs<T>(fewest: usize, mut work: impl FnMut() -> Result<T>) -> Result<Vec<f64>> {
    let begun = Instant::now();
    let mut runs = Vec::new();
    while runs.len() < fewest || (runs.len() < 20 && begun.elapsed() < Duration::from_secs(5)) {
        let start = Instant::now();
        work()?;
        runs.push(start.elapsed().as_secs_f64());
    }
    runs.sort_by(f64::total_cmp);
    Ok(runs)
}
