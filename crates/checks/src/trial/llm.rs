//! The trial for the LLM.

use super::{LAYERS, TOLERANCE, fastest_s, is_timed, speedup};
use crate::{doctor::distance, llm_steps, tokens};
use anyhow::Result;
use vivad_engine::Trial;
use vivad_models::{
    Checkpoint,
    llm::{self, Llm, Sequence},
};
use vivad_ops::{BLOCK_TOKENS, Device, KernelPath, KvType, WeightType};

/// A step to time, in which each of `sequences` sequences has `tokens` new tokens.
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

/// The results of one kernel path. The times are empty on the emulator.
struct Run {
    logits: Vec<f32>,
    samples_are_right: bool,
    small_steps_s: Vec<f64>,
    prefill_s: Vec<f64>,
}

pub(super) fn run(
    whole: &llm::Config,
    int8_kv: bool,
    device: &Device,
    mut report: impl FnMut(Trial) -> Result<()>,
) -> Result<()> {
    let config = &whole.with_layers(LAYERS);
    let weights = Checkpoint::seeded(WeightType::Q4K, LAYERS).with_qkv_biases();
    let kv_type = if int8_kv { KvType::Int8 } else { KvType::Float };
    let adapters = llm_steps::adapters(config, device)?;
    let run = |model: &Llm, kernels| -> Result<Run> {
        let cache = &mut model.cache_for(BLOCKS, kernels)?;
        let logits = llm_steps::logits(model, cache, &adapters)?.concat();
        let samples = llm_steps::samples(model, cache)?;
        let mut time = |workloads: &[Workload]| -> Result<Vec<f64>> {
            workloads.iter().filter(|_| is_timed(device)).map(|work| work.seconds(model, cache, whole.layers)).collect()
        };
        let small_steps_s = time(&SMALL_STEPS)?;
        Ok(Run {
            logits,
            samples_are_right: samples.got == samples.expected,
            small_steps_s,
            prefill_s: time(&[PREFILL])?,
        })
    };

    let plain = run(&llm_steps::load(config, &weights, KernelPath::Plain, kv_type, device)?, KernelPath::Plain)?;
    let model = llm_steps::load(config, &weights, KernelPath::Fused, kv_type, device)?;
    let fused = run(&model, KernelPath::Fused)?;
    let error = distance(&(fused.logits.clone(), plain.logits.clone(), config.vocabulary));
    let all_times = |run: &Run| [&run.small_steps_s[..], &run.prefill_s].concat();
    let is_right = fused.samples_are_right && error.is_ok_and(|error| error <= TOLERANCE);
    report(Trial { is_right, speedup: speedup(&all_times(&plain), &all_times(&fused)) })?;
    if !is_right {
        return Ok(());
    }
    let graphs = run(&model, KernelPath::FusedGraphs)?;
    report(Trial {
        is_right: graphs.samples_are_right && graphs.logits == fused.logits,
        speedup: speedup(&fused.small_steps_s, &graphs.small_steps_s),
    })
}

impl Workload {
    /// Extrapolates the step's time to a model of `layers` layers. The LM head and the sampler run only once in a step,
    /// so they are timed separately.
    fn seconds(&self, model: &Llm, cache: &mut llm::Cache, layers: usize) -> Result<f64> {
        let blocks: Vec<_> = (0..BLOCKS as u32).collect();
        let tokens = &tokens(0, self.tokens);
        let mut fastest = |outputs: &[usize]| {
            let tables = blocks.chunks(SEQUENCE_BLOCKS).take(self.sequences);
            let sequences: Vec<_> =
                tables.map(|blocks| Sequence { tokens, past: PAST, blocks, adapter: None, outputs }).collect();
            fastest_s(|| model.greedy(cache, &sequences))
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
        let model = llm_steps::load(&config, &weights, KernelPath::Plain, KvType::Float, &Device::cpu()).unwrap();
        let cache = &mut model.cache(BLOCKS).unwrap();
        assert!(SMALL_STEPS.iter().chain([&PREFILL]).all(|work| work.seconds(&model, cache, 36).unwrap() > 0.0));
        assert!((speedup(&[8.0, 100.0], &[1.0, 200.0]).unwrap() - 2.0).abs() < 1e-9);
        assert_eq!(speedup(&[], &[]), None);
    }
}
