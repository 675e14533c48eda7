//! The trial of the fused LLM step and of its graphs, at a model's real shapes with seeded weights.

use crate::{doctor::distance, llm_steps, tokens};
use anyhow::Result;
use std::time::Instant;
use vivad_engine::{Trial, TrialRequest};
use vivad_models::{
    Checkpoint,
    llm::{self, Llm, Sequence},
};
use vivad_ops::{BLOCK_TOKENS, Device, KvType, LlmKernels, WeightType};

/// One layer of Q4_K and one with Q6_K too, which together are far larger than any card's L2 cache.
const LAYERS: usize = 2;
/// The plain path, which is the reference here, rounds activations to 8 bits.
const TOLERANCE: f64 = 5e-2;

/// A step that is timed: so many sequences of so many tokens.
struct Workload {
    sequences: usize,
    tokens: usize,
}

const PAST: usize = 512;
const SMALL_STEPS: [Workload; 3] =
    [Workload { sequences: 1, tokens: 1 }, Workload { sequences: 8, tokens: 1 }, Workload { sequences: 4, tokens: 6 }];
const PREFILL: Workload = Workload { sequences: 1, tokens: 192 };
const SEQUENCE_BLOCKS: usize = (PAST + PREFILL.tokens) / BLOCK_TOKENS;
const BLOCKS: usize = 8 * SEQUENCE_BLOCKS;
const _: () = assert!(BLOCKS >= llm_steps::BLOCKS);

/// What one path gave. The times are empty on the emulator.
struct Run {
    logits: Vec<f32>,
    samples_are_right: bool,
    small_steps_s: Vec<f64>,
    prefill_s: Vec<f64>,
}

/// Each verdict is reported at once, so that a crash in the next does not lose it.
pub fn run(request: &TrialRequest, device: &Device, mut report: impl FnMut(Trial) -> Result<()>) -> Result<()> {
    let config = &request.model.with_layers(LAYERS);
    let weights = Checkpoint::seeded(WeightType::Q4K, LAYERS).with_qkv_biases();
    let kv_type = if request.int8_kv { KvType::Int8 } else { KvType::Float };
    let adapters = llm_steps::adapters(config, device)?;
    let is_timed = device.card().is_some_and(|card| !card.is_emulated);
    let run = |model: &Llm, kernels| -> Result<Run> {
        let cache = &mut model.cache_for(BLOCKS, kernels)?;
        let logits = llm_steps::logits(model, cache, &adapters)?.concat();
        let samples = llm_steps::samples(model, cache)?;
        let mut time = |workloads: &[Workload]| -> Result<Vec<f64>> {
            workloads.iter().filter(|_| is_timed).map(|work| work.seconds(model, cache, request.model.layers)).collect()
        };
        let small_steps_s = time(&SMALL_STEPS)?;
        Ok(Run {
            logits,
            samples_are_right: samples.got == samples.expected,
            small_steps_s,
            prefill_s: time(&[PREFILL])?,
        })
    };

    let plain = run(&llm_steps::load(config, &weights, LlmKernels::Plain, kv_type, device)?, LlmKernels::Plain)?;
    let model = llm_steps::load(config, &weights, LlmKernels::Fused, kv_type, device)?;
    let fused = run(&model, LlmKernels::Fused)?;
    let error = distance(&(fused.logits.clone(), plain.logits.clone(), config.vocabulary));
    let all_times = |run: &Run| [&run.small_steps_s[..], &run.prefill_s].concat();
    let is_right = fused.samples_are_right && error.is_ok_and(|error| error <= TOLERANCE);
    report(Trial { is_right, speedup: speedup(&all_times(&plain), &all_times(&fused)) })?;
    if !is_right {
        return Ok(());
    }
    let graphs = run(&model, LlmKernels::FusedGraphs)?;
    report(Trial {
        is_right: graphs.samples_are_right && graphs.logits == fused.logits,
        speedup: speedup(&fused.small_steps_s, &graphs.small_steps_s),
    })
}

/// The geometric mean over the workloads.
fn speedup(before: &[f64], after: &[f64]) -> Option<f64> {
    let logs: f64 = before.iter().zip(after).map(|(before, after)| (before / after).ln()).sum();
    (!before.is_empty()).then(|| (logs / before.len() as f64).exp())
}

impl Workload {
    /// For a model of `layers` layers. The head and the sampler, which it has only once, are timed apart.
    fn seconds(&self, model: &Llm, cache: &mut llm::Cache, layers: usize) -> Result<f64> {
        let blocks: Vec<_> = (0..BLOCKS as u32).collect();
        let tokens = &tokens(0, self.tokens);
        let mut fastest = |outputs: &[usize]| {
            let tables = blocks.chunks(SEQUENCE_BLOCKS).take(self.sequences);
            let sequences: Vec<_> =
                tables.map(|blocks| Sequence { tokens, past: PAST, blocks, adapter: None, outputs }).collect();
            (0..20).try_fold(f64::INFINITY, |best, _| {
                let start = Instant::now();
                model.greedy(cache, &sequences).map(|_| best.min(start.elapsed().as_secs_f64()))
            })
        };
        let without_head = fastest(&[])?;
        let head = (fastest(&[self.tokens - 1])? - without_head).max(0.0);
        Ok(without_head * layers as f64 / LAYERS as f64 + head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workload_can_be_timed_and_each_counts_alike() {
        let config = crate::tiny_llm(4, 2, 64, LAYERS).unwrap();
        let weights = Checkpoint::seeded(WeightType::Q4K, LAYERS);
        let model = llm_steps::load(&config, &weights, LlmKernels::Plain, KvType::Float, &Device::cpu()).unwrap();
        let cache = &mut model.cache(BLOCKS).unwrap();
        assert!(SMALL_STEPS.iter().chain([&PREFILL]).all(|work| work.seconds(&model, cache, 36).unwrap() > 0.0));
        assert!((speedup(&[8.0, 100.0], &[1.0, 200.0]).unwrap() - 2.0).abs() < 1e-9);
        assert_eq!(speedup(&[], &[]), None);
    }
}
