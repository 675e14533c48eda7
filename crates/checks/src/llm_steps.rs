//! A fixed series of LLM steps that reaches every kernel of the fused path. `doctor` and the trial compare its results.

use crate::{seeded_adapter, tokens};
use anyhow::Result;
use vivad_models::{
    Checkpoint, Loader,
    llm::{self, Llm, Sequence},
};
use vivad_ops::{
    Arithmetic, BLOCK_TOKENS, Device, KernelPath, KvType, LogprobOf, Lora, MAX_PENALTIES, Penalty, SamplerRow,
};
use vivad_scheduler::{MAX_LLM_TOKENS, MAX_SEQUENCES};

/// This LoRA rank needs more than one of the kernels' rank tiles, and leaves the last one partly filled.
const HIGHEST_RANK: usize = 20;
/// The shared prefix is long enough for cascade attention.
const PREFIX_BLOCKS: usize = 17;
const OWN_BLOCKS: usize = 12;
const SEQUENCES: usize = 6;
pub const BLOCKS: usize = PREFIX_BLOCKS + SEQUENCES * OWN_BLOCKS;

/// The new tokens of each sequence in each step. Every bucket comes up, some of them twice with other lengths and block
/// tables, as a graph's replays do. The first two sequences have no adapter.
const STEPS: [[usize; SEQUENCES]; 12] = [
    [1, 0, 0, 0, 0, 0],
    [1, 5, 0, 0, 0, 0],
    [0, 1, 2, 1, 1, 1],
    [1, 0, 1, 3, 0, 2],
    [1, 1, 4, 1, 5, 1],
    [9, 14, 0, 0, 0, 0],
    [1, 1, 1, 1, 19, 1],
    [3, 3, 3, 18, 1, 2],
    [2, 1, 1, 1, 1, 31],
    [1, 1, 35, 1, 1, 2],
    [11, 11, 11, 11, 9, 11],
    [1, 70, 1, 2, 1, 25],
];

pub fn load(
    config: &llm::Config,
    weights: &Checkpoint,
    kernels: KernelPath,
    kv_type: KvType,
    device: &Device,
) -> Result<Llm> {
    let options = llm::Options {
        kernels,
        kv_type,
        max_tokens: MAX_LLM_TOKENS,
        max_sequences: MAX_SEQUENCES,
        max_lora_rank: HIGHEST_RANK,
    };
    Llm::load(config, options, &Loader::new(weights, Arithmetic::Float, device))
}

pub fn adapters(config: &llm::Config, device: &Device) -> Result<Vec<Lora>> {
    [3, 16, HIGHEST_RANK].into_iter().map(|rank| seeded_adapter(rank as u64, rank, config, device)).collect()
}

/// The logits of the last few tokens of each sequence in each step. The cache must have [`BLOCKS`] blocks.
pub fn logits(model: &Llm, cache: &mut llm::Cache, adapters: &[Lora]) -> Result<Vec<Vec<f32>>> {
    let shares_prefix = |sequence: usize| sequence < 4;
    let table = |sequence: usize| {
        let prefix = (0..PREFIX_BLOCKS).rev().filter(|_| shares_prefix(sequence));
        let own = (0..OWN_BLOCKS).rev().map(|block| PREFIX_BLOCKS + block * SEQUENCES + sequence);
        prefix.chain(own).map(|block| block as u32).collect::<Vec<_>>()
    };
    let tables: Vec<_> = (0..SEQUENCES).map(table).collect();
    let adapter =
        |sequence: usize| [None, None, Some(0), Some(0), Some(1), Some(2)][sequence].map(|index| &adapters[index]);
    let prefix = &tokens(0, PREFIX_BLOCKS * BLOCK_TOKENS);
    model.logits(cache, &[Sequence { tokens: prefix, past: 0, blocks: &tables[0], adapter: None, outputs: &[] }])?;

    let mut pasts: Vec<_> =
        (0..SEQUENCES).map(|sequence| if shares_prefix(sequence) { prefix.len() } else { 0 }).collect();
    let mut logits = Vec::new();
    for (step, counts) in STEPS.iter().enumerate() {
        let texts: Vec<_> =
            (0..SEQUENCES).map(|sequence| tokens(1 + step * SEQUENCES + sequence, counts[sequence])).collect();
        let outputs: Vec<Vec<_>> =
            counts.iter().map(|&count| (count.saturating_sub(1 + step)..count).collect()).collect();
        let sequence = |index: usize| Sequence {
            tokens: &texts[index],
            past: pasts[index],
            blocks: &tables[index],
            adapter: adapter(index),
            outputs: &outputs[index],
        };
        let sequences: Vec<_> = (0..SEQUENCES).filter(|&index| counts[index] > 0).map(sequence).collect();
        logits.extend(model.logits(cache, &sequences)?);
        pasts.iter_mut().zip(counts).for_each(|(past, count)| *past += count);
    }
    Ok(logits)
}

/// Tokens that a step sampled, and those that the host's sampler gives for the same logits. A row that gave no token
/// has -1, and one whose log-probability is not the host's has -2.
pub struct Samples {
    pub got: Vec<f32>,
    pub expected: Vec<f32>,
}

pub fn samples(model: &Llm, cache: &mut llm::Cache) -> Result<Samples> {
    let words = model.config().vocabulary.div_ceil(32);
    let all = &vec![u32::MAX; words];
    let some: &Vec<_> = &(0..words as u32).map(|word| word.wrapping_mul(0x9e37_79b9) | 1).collect();
    let penalized = (0..model.config().vocabulary as u32).rev().step_by(2).take(MAX_PENALTIES);
    let penalties: [Vec<_>; 2] = [(1.0, 5.0), (3.0, -0.5)]
        .map(|(factor, offset)| penalized.clone().map(|token| Penalty { token, factor, offset }).collect());
    let plain = SamplerRow { temperature: 1.0, ..SamplerRow::greedy(all) };
    let settings = [
        SamplerRow::greedy(all),
        SamplerRow::greedy(some),
        SamplerRow::greedy(&[0, 0, 0b1010]),
        SamplerRow::greedy(&[]),
        SamplerRow { penalties: &penalties[0], ..SamplerRow::greedy(all) },
        plain,
        SamplerRow { temperature: 0.05, allowed: Some(some), ..plain },
        SamplerRow { top_k: 1, ..plain },
        SamplerRow { top_k: 3, ..plain },
        SamplerRow { top_k: 600, ..plain },
        SamplerRow { top_k: 20, allowed: Some(&[0b111]), ..plain },
        SamplerRow { top_p: 0.0, ..plain },
        SamplerRow { top_p: 0.1, ..plain },
        SamplerRow { temperature: 0.7, top_k: 20, top_p: 0.8, ..plain },
        SamplerRow { top_k: 20, top_p: 0.3, penalties: &penalties[1], ..plain },
    ];
    let rows = settings.iter().cycle().take(2 * settings.len()).enumerate();
    let rows: Vec<_> = rows
        .map(|(index, row)| SamplerRow {
            noise_key: (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15),
            logprob: if index % 2 == 0 { LogprobOf::Sampled } else { LogprobOf::Nothing },
            ..*row
        })
        .collect();
    let outputs = &Vec::from_iter(0..rows.len());
    let sequence = [Sequence { tokens: &tokens(0, rows.len()), past: 0, blocks: &[1, 0], adapter: None, outputs }];
    let logits = model.logits(cache, &sequence)?;
    let mut samples = Samples { got: Vec::new(), expected: Vec::new() };
    for ((got, row), logits) in model.step(cache, &sequence)?.sample(&rows)?.into_iter().zip(&rows).zip(logits) {
        let expected = row.sample(&logits);
        let is_close = got.zip(expected).is_none_or(|(got, expected)| (got.logprob - expected.logprob).abs() < 1e-3);
        samples.got.push(if is_close { got.map_or(-1.0, |got| got.token as f32) } else { -2.0 });
        samples.expected.push(expected.map_or(-1.0, |expected| expected.token as f32));
    }
    Ok(samples)
}
