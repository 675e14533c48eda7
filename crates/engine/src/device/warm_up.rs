//! Runs each model's largest step on a GPU, so that the KV cache is given only the memory that is really left.

use super::calibrate::block_tables;
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use vivad_models::{
    engines::{ImageEncoder, TextEncoder},
    llm, whisper,
};
use vivad_ops::{BLOCK_TOKENS, Device};
use vivad_scheduler::{MAX_CROPS, MAX_LLM_TOKENS, MAX_LOGIT_ROWS, MAX_SEQUENCES, MAX_TEXT_TOKENS, MAX_WINDOWS};

/// How large the KV cache may be.
#[derive(Clone, Copy, Default)]
pub struct KvBudget {
    pub planned_blocks: usize,
    /// The KV blocks that one full context needs. With fewer, start-up fails.
    pub least_blocks: usize,
    /// The GPU memory that must stay free: what lies outside the budget, and adapter slots that are still empty.
    pub keep_free_bytes: u64,
}

impl KvBudget {
    fn blocks(self, free_bytes: u64, block_bytes: u64) -> Result<usize> {
        let room = free_bytes.saturating_sub(self.keep_free_bytes);
        let fitting = (room / block_bytes) as usize;
        let shorter =
            if fitting > 0 { format!(", or set `llm.context = {}`", fitting * BLOCK_TOKENS) } else { String::new() };
        ensure!(
            fitting >= self.least_blocks,
            "the models' largest steps leave {} for the KV cache; raise `device.memory_budget`{shorter}",
            ByteSize(room)
        );
        Ok(fitting.min(self.planned_blocks))
    }
}

pub fn speech(model: &whisper::Whisper, cache: &mut whisper::Cache) -> Result<()> {
    let config = model.config();
    let mel = vec![0.0; config.max_source_positions * whisper::FRAMES_PER_POSITION * config.num_mel_bins];
    model.encode_into(cache, &(0..MAX_WINDOWS).map(|slot| (slot, &mel[..])).collect::<Vec<_>>())
}

pub fn vision(model: &mut dyn ImageEncoder) -> Result<()> {
    let image = vec![0.0; 3 * model.config().image_size.pow(2)];
    model.encode(&[&image[..]; MAX_CROPS]).map(drop)
}

pub fn embedding(model: &mut dyn TextEncoder) -> Result<()> {
    model.encode(&[&[0; 16][..]; MAX_TEXT_TOKENS / 16]).map(drop)
}

/// Runs the LLM's largest step on a small KV cache and returns that cache, which holds the step's buffers and CUDA
/// graphs until it is dropped.
fn llm(model: &llm::Llm) -> Result<llm::Cache> {
    const EACH: usize = MAX_LLM_TOKENS / MAX_SEQUENCES;
    let mut cache = model.cache(WARM_UP_BLOCKS)?;
    let tables = block_tables(MAX_SEQUENCES, EACH, WARM_UP_BLOCKS);
    let outputs = &Vec::from_iter(EACH - MAX_LOGIT_ROWS / MAX_SEQUENCES..EACH);
    let sequences =
        tables.iter().map(|blocks| llm::Sequence { tokens: &[0; EACH], past: 0, blocks, adapter: None, outputs });
    model.greedy(&mut cache, &sequences.collect::<Vec<_>>())?;
    Ok(cache)
}

const WARM_UP_BLOCKS: usize = MAX_LLM_TOKENS / BLOCK_TOKENS;

/// The blocks that the KV cache gets. The other models' largest steps must have run, so that the memory pool holds
/// their workspace.
pub fn kv_blocks(model: &llm::Llm, device: &Device, budget: KvBudget) -> Result<usize> {
    if device.gpu_memory().is_none() {
        return Ok(budget.planned_blocks);
    }
    let _held = llm(model)?;
    let free = device.gpu_memory().map_or(0, |(free, _)| free);
    let block_bytes = (model.kv_token_bytes() * BLOCK_TOKENS) as u64;
    budget.blocks(free + WARM_UP_BLOCKS as u64 * block_bytes, block_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Model, ModelSpec, Role, Shapes};

    #[test]
    fn the_cache_shrinks_to_what_is_left_and_a_refusal_says_what_would_fit() {
        let budget = KvBudget { planned_blocks: 50, least_blocks: 10, keep_free_bytes: 1000 };
        assert_eq!([9000, 4000].map(|free| budget.blocks(free, 100).unwrap()), [50, 30]);
        assert!(budget.blocks(1500, 100).unwrap_err().to_string().contains("`llm.context = 80`"));
    }

    #[test]
    fn every_model_takes_its_largest_step() {
        let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
        for role in Role::ALL {
            match ModelSpec::read(role, &config, None).unwrap().load(&Device::cpu()).unwrap() {
                Model::Speech(model) => speech(&model, &mut model.cache(MAX_WINDOWS).unwrap()).unwrap(),
                Model::Vision(mut model) => vision(&mut *model).unwrap(),
                Model::Embedding(mut model) => embedding(&mut *model).unwrap(),
                Model::Llm(model) => drop(llm(&model).unwrap()),
                Model::ExternalSpeech(_) => unreachable!(),
            }
        }
    }
}
