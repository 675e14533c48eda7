//! Runs the LLM's steps over its paged KV cache.

use super::{
    kv_budget::KvBudget,
    sequence::{MASK_PATIENCE, Sequence},
};
use anyhow::{Context, Result, bail};
use std::{
    collections::BTreeMap,
    sync::Weak,
    time::{Duration, Instant},
};
use vivad_models::llm;
use vivad_ops::{BLOCK_TOKENS, Device, KernelPath, Lora, LoraWeights};
use vivad_runtime::{Calibration, Job, Runner, ensure_finite, tasks};
use vivad_scheduler::{
    Batch, Chunk, Cost, Generation, JobId, LeaseId, Load, MAX_LLM_TOKENS, MAX_LOGIT_ROWS, MAX_SEQUENCES, Scheduler,
    Step,
};

const _: () = assert!(BLOCK_TOKENS == vivad_scheduler::BLOCK_TOKENS);
const _: () = assert!(MAX_LOGIT_ROWS == vivad_ops::MAX_LOGIT_ROWS);

pub struct LlmRunner {
    model: llm::Llm,
    cache: llm::Cache,
    blocks: usize,
    leases: BTreeMap<LeaseId, Weak<LeaseId>>,
    device: Device,
}

impl LlmRunner {
    /// The other models' largest steps must have run, so that the memory pool holds their workspace.
    pub fn new(model: llm::Llm, device: Device, budget: KvBudget) -> Result<Self> {
        const TRIAL_BLOCKS: usize = MAX_LLM_TOKENS / BLOCK_TOKENS;
        let mut blocks = budget.planned_blocks;
        if device.gpu_memory().is_some() {
            // A small cache holds the largest step's buffers and graphs while the free memory is read.
            let mut cache = model.cache(TRIAL_BLOCKS)?;
            run_largest_step(&model, &mut cache, TRIAL_BLOCKS)?;
            let free = device.gpu_memory().map_or(0, |(free, _)| free);
            let block_bytes = (model.kv_token_bytes() * BLOCK_TOKENS) as u64;
            blocks = budget.blocks(free + TRIAL_BLOCKS as u64 * block_bytes, block_bytes)?;
        }
        Ok(Self { cache: model.cache(blocks)?, model, blocks, leases: BTreeMap::new(), device })
    }
}

impl Runner for LlmRunner {
    /// It overwrites KV blocks, so no generation may hold one yet.
    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()> {
        let Self { model, cache, blocks, device, .. } = self;
        scheduler.set_kv_blocks(*blocks);
        let costs = &mut scheduler.costs;
        let past = 1024.min(model.config().context / 2);
        let mut step = |sequences: usize, tokens: usize, past: usize, adapter: Option<&Lora>| {
            let tables = block_tables(sequences, past + tokens, *blocks);
            let outputs = &[tokens - 1];
            let tokens = &vec![0; tokens];
            let sequences = tables.iter().map(|blocks| llm::Sequence { tokens, past, blocks, adapter, outputs });
            model.greedy(cache, &sequences.collect::<Vec<_>>())
        };
        let batches = calibration.sizes([1, 4], [1, 8]);
        let prompts = calibration.sizes([8, 32], [64, 256]);
        let mut decode = calibration.line(batches, |count| step(count, 1, 0, None))?;
        let mut prefill = calibration.line(prompts, |tokens| step(1, tokens, 0, None))?;
        // On a CPU adapters add a few percent, which the corrections after each step cover.
        if calibration.on_card && model.options().max_lora_rank > 0 {
            let adapter = Some(&blank_adapter(model.config(), device)?);
            let one_ms = calibration.time(|| step(1, 1, 0, adapter))? - decode.of(Load::units(1));
            let many_ms = calibration.time(|| step(1, prompts[0], 0, adapter))? - prefill.of(Load::units(prompts[0]));
            let fixed_ms = one_ms.max(0.0);
            costs.adapters =
                Cost { fixed_ms, unit_ms: (many_ms - fixed_ms).max(0.0) / prompts[0] as f64, pair_ms: 0.0 };
        }
        for (cost, sequences, tokens) in [(&mut decode, batches[1], 1), (&mut prefill, 1, prompts[1])] {
            let extra =
                calibration.time(|| step(sequences, tokens, past, None))? - cost.of(Load::units(sequences * tokens));
            cost.pair_ms = extra.max(0.0) / (sequences * tokens * past) as f64;
        }
        costs.decode = decode;
        costs.prefill = prefill;
        costs.pads_tokens = model.options().kernels != KernelPath::Plain;
        Ok(())
    }

    /// Runs a short prefill, which overwrites the first KV block.
    fn check(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        scheduler.forget_prefixes();
        let sequence = llm::Sequence { tokens: &[0; 4], past: 0, blocks: &[0], adapter: None, outputs: &[3] };
        ensure_finite(self.model.greedy(&mut self.cache, &[sequence])?.iter().all(Option::is_some))
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        let priority = job.priority;
        let prompt = &mut job.task::<Sequence>().prompt;
        scheduler.add_generation(id, priority, prompt.salt, std::mem::take(&mut prompt.tokens));
        scheduler.set_owner(id, prompt.owner);
        if prompt.adapter.is_some() {
            scheduler.charge_adapter(id);
        }
        if let Some(lease) = prompt.lease.take() {
            scheduler.lease_blocks(id, *lease.0);
            self.leases.insert(*lease.0, std::sync::Arc::downgrade(&lease.0));
        }
    }

    fn poll(&mut self, scheduler: &mut Scheduler) {
        for (lease, _) in self.leases.extract_if(.., |_, lease| lease.strong_count() == 0) {
            scheduler.end_lease(lease);
        }
    }

    fn step(&mut self, step: &mut Step, jobs: &mut [Job], scheduler: &Scheduler) -> Result<()> {
        let pass = Duration::from_secs_f64(scheduler.costs.of(step.work(), step.load).max(0.0) / 1000.0);
        let deadline = Instant::now() + pass + if scheduler.has_live_work() { Duration::ZERO } else { MASK_PATIENCE };
        let Batch::Llm(batch) = &mut step.batch else { bail!("the step is not the LLM's") };
        let mut sequences = tasks::<Sequence>(jobs);
        let adapters: Vec<_> = sequences.iter().map(|sequence| sequence.prompt.adapter.clone()).collect();
        let inputs = batch.chunks.iter().map(|chunk| ChunkInput::new(chunk, scheduler)).collect::<Result<Vec<_>>>()?;
        let parts = inputs.iter().zip(&adapters).map(|(input, adapter)| llm::Sequence {
            tokens: &input.tokens,
            past: input.generation.computed,
            blocks: &input.generation.blocks,
            adapter: adapter.as_ref().map(|adapter| &adapter.weights),
            outputs: &input.outputs,
        });
        let logits = self.model.step(&mut self.cache, &parts.collect::<Vec<_>>())?;

        // Grammars have been computing their masks meanwhile.
        let mut rows = Vec::new();
        for (sequence, input) in sequences.iter_mut().zip(&inputs).filter(|(_, input)| !input.outputs.is_empty()) {
            sequence.wait_for_masks(deadline);
            rows.extend(sequence.sampler_rows().take(input.outputs.len()));
        }
        let mut samples = logits.sample(&rows)?.into_iter();
        for ((sequence, input), chunk) in sequences.into_iter().zip(&inputs).zip(&mut batch.chunks) {
            sequence.take_samples(samples.by_ref().take(input.outputs.len()).collect(), chunk);
        }
        Ok(())
    }
}

/// A chunk's tokens followed by its draft tokens, and the positions whose logits are sampled.
struct ChunkInput<'a> {
    generation: &'a Generation,
    tokens: Vec<u32>,
    outputs: Vec<usize>,
}

impl<'a> ChunkInput<'a> {
    fn new(chunk: &Chunk, scheduler: &'a Scheduler) -> Result<Self> {
        let generation = scheduler.generation(chunk.job).context("a generation has no blocks")?;
        let end = generation.computed + chunk.tokens;
        let mut tokens = generation.tokens[generation.computed..end].to_vec();
        let mut outputs = Vec::from_iter((end == generation.tokens.len()).then_some(tokens.len() - 1));
        for draft in &generation.drafts[..chunk.drafts] {
            tokens.extend(draft);
            outputs.push(tokens.len() - 1);
        }
        Ok(Self { generation, tokens, outputs })
    }
}

fn run_largest_step(model: &llm::Llm, cache: &mut llm::Cache, blocks: usize) -> Result<()> {
    const EACH: usize = MAX_LLM_TOKENS / MAX_SEQUENCES;
    let tables = block_tables(MAX_SEQUENCES, EACH, blocks);
    let outputs = &Vec::from_iter(EACH - MAX_LOGIT_ROWS / MAX_SEQUENCES..EACH);
    let sequences =
        tables.iter().map(|blocks| llm::Sequence { tokens: &[0; EACH], past: 0, blocks, adapter: None, outputs });
    model.greedy(cache, &sequences.collect::<Vec<_>>()).map(drop)
}

/// An adapter of zeros on every projection. Its rank is 1, so that it needs no slot. It takes as many launches as any,
/// and on the fused path as much arithmetic as a rank of 16.
fn blank_adapter(config: &llm::Config, device: &Device) -> Result<Lora> {
    let blank = |[outputs, inputs]: [usize; 2]| {
        Some(LoraWeights { rank: 1, lora_a: vec![0.0; inputs], lora_b: vec![0.0; outputs] })
    };
    Ok(Lora::new(config.shapes().repeat(config.layers).into_iter().map(blank).collect(), device)?)
}

/// Gives each sequence KV blocks of its own, as far as the pool has them. Where it has too few, no two tables start
/// alike, because cascade attention would read a shared prefix only once.
fn block_tables(sequences: usize, tokens: usize, pool: usize) -> Vec<Vec<u32>> {
    let each = tokens.div_ceil(BLOCK_TOKENS);
    let table = |sequence| (0..each).map(|block| ((block * sequences + sequence) % pool) as u32).collect();
    (0..sequences).map(table).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_scheduler_pads_a_step_as_the_fused_path_does() {
        for tokens in 1..=vivad_scheduler::MAX_LLM_TOKENS {
            assert_eq!(vivad_scheduler::padded_tokens(tokens), vivad_ops::padded_tokens(tokens), "{tokens}");
        }
    }

    #[test]
    fn the_largest_step_runs() {
        let config = vivad_config::Config { synthetic: Some(vivad_config::Shapes::Tiny), ..Default::default() };
        let spec = crate::ModelSpec::read(vivad_config::Role::Llm, &config, None).unwrap();
        let model = spec.model::<crate::CandleLlm>().unwrap().build(&vivad_ops::Device::cpu()).unwrap();
        super::run_largest_step(&model, &mut model.cache(32).unwrap(), 32).unwrap();
    }

    #[test]
    fn calibrated_sequences_share_no_prefix() {
        assert_eq!(super::block_tables(2, 40, 100), [[0, 2, 4], [1, 3, 5]]);
        assert_eq!(super::block_tables(2, 40, 4), [[0, 2, 0], [1, 3, 1]]);
    }
}
