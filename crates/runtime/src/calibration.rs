//! Times a small and a large step of each kind, which also warms the device up.

use anyhow::Result;
use std::time::Instant;
use vivad_ops::Device;
use vivad_scheduler::Cost;

/// A CPU gets smaller steps than a card, and times each once, so that it starts in seconds.
#[derive(Clone, Copy)]
pub struct Calibration {
    pub on_card: bool,
}

impl Calibration {
    pub fn of(device: &Device) -> Self {
        Self { on_card: device.card().is_some() }
    }

    pub fn sizes(self, cpu: [usize; 2], card: [usize; 2]) -> [usize; 2] {
        if self.on_card { card } else { cpu }
    }

    /// A GPU's first run of a shape loads kernels and grows buffers, so it gets more than one.
    pub fn time<T>(self, mut step: impl FnMut() -> Result<T>) -> Result<f64> {
        (0..if self.on_card { 3 } else { 1 }).try_fold(f64::INFINITY, |best, _| {
            let start = Instant::now();
            step()?;
            Ok(best.min(start.elapsed().as_secs_f64() * 1000.0))
        })
    }

    /// The cost of a step, from the times of one with `few` units and one with `many`.
    pub fn line<T>(self, [few, many]: [usize; 2], mut step: impl FnMut(usize) -> Result<T>) -> Result<Cost> {
        step(few)?;
        let long = self.time(|| step(many))?;
        let short = self.time(|| step(few))?;
        let average = long / many as f64;
        let unit_ms = ((long - short) / (many - few) as f64).clamp(average / 10.0, average);
        Ok(Cost { fixed_ms: long - unit_ms * many as f64, unit_ms, pair_ms: 0.0 })
    }
}
