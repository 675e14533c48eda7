//! The trial of the fused kernels and of their graphs, at a model's real shapes with seeded weights.

mod encoders;
mod llm;

use anyhow::Result;
use std::time::Instant;
use vivad_engine::{Trial, TrialRequest};
use vivad_ops::Device;

/// The layers of a trial model. Two layers' weights are far larger than any card's L2 cache. An LLM's first layer is
/// all Q4_K, and its second has Q6_K too.
const LAYERS: usize = 2;
/// The tolerance is wide because activations are rounded to 8 bits, both by W8A8 and by the LLM's plain path, which is
/// the reference.
const TOLERANCE: f64 = 5e-2;

/// Each verdict is reported at once, so that a crash in the next does not lose it.
pub fn run(request: &TrialRequest, device: &Device, report: impl FnMut(Trial) -> Result<()>) -> Result<()> {
    match request {
        TrialRequest::Speech { model, is_w8a8 } => encoders::run(model, *is_w8a8, device, report),
        TrialRequest::Vision { model, is_w8a8 } => encoders::run(model, *is_w8a8, device, report),
        TrialRequest::Embedding { model, is_w8a8 } => encoders::run(model, *is_w8a8, device, report),
        TrialRequest::Llm { model, int8_kv } => llm::run(model, *int8_kv, device, report),
    }
}

/// Only a real GPU is timed, because the emulator's speed says nothing about a card's.
fn is_timed(device: &Device) -> bool {
    device.card().is_some_and(|card| !card.is_emulated)
}

fn fastest_s<T>(mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..20).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        work().map(|_| best.min(start.elapsed().as_secs_f64()))
    })
}

/// The geometric mean of the workloads' speedups.
fn speedup(before: &[f64], after: &[f64]) -> Option<f64> {
    let logs: f64 = before.iter().zip(after).map(|(before, after)| (before / after).ln()).sum();
    (!before.is_empty()).then(|| (logs / before.len() as f64).exp())
}
