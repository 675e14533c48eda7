//! Everything that one step reads from the host, in one pinned buffer. `kernels/fused/` has the same structs.
//!
//! The sections of fixed size come first, at offsets that depend only on the bucket. Block tables and masks follow, and
//! whatever uses one has its offset. The kernels trust every index here, so each is checked as it is written.

use super::{
    attention_plan::AttentionPlan,
    shape::{Bucket, MAX_LOGIT_ROWS, StepShape, TILE_TOKENS},
};
use crate::{BLOCK_TOKENS, Device, LlmBatch, Lora, MAX_PENALTIES, Penalty, SamplerRow, gpu::Gpu, rope};
use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};
use std::collections::HashMap;

/// Offsets in words of the counts within `StepCounts`.
pub(super) const TOKEN_COUNT: usize = 0;
pub(super) const LOGIT_ROW_COUNT: usize = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StepCounts {
    tokens: u32,
    logit_rows: u32,
    prefill_tiles: u32,
    attention_tiles: u32,
    lora_tiles: u32,
}

/// The addresses of an adapter's values and of its index, or zeros for none.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Adapter {
    factors: u64,
    index: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Token {
    pub position: u32,
    pub cache_row: u32,
    pub first_state: u32,
    pub states: u32,
    pub adapter: Adapter,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AttentionTile {
    pub first_token: u32,
    pub tokens: u32,
    pub first_key: u32,
    pub end_key: u32,
    pub block_table: u32,
    pub state: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LoraTile {
    adapter: Adapter,
    first_token: u32,
    token_mask: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceSamplerRow {
    allowed: u32,
    penalties: u32,
    penalty_count: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    noise_key: u64,
}

/// Where each section starts, in words. The counts are at 0.
#[derive(Clone, Copy)]
pub(super) struct Sections {
    pub tokens: usize,
    pub logit_rows: usize,
    pub sampler_rows: usize,
    pub lora_tiles: usize,
    pub attention_tiles: usize,
    pub angles: usize,
    /// The embeddings, which the step goes on to use as its residual stream.
    pub residual: usize,
    variable: usize,
}

impl Sections {
    pub fn new(shape: &StepShape, bucket: Bucket) -> Self {
        let mut end = size_of::<StepCounts>().next_multiple_of(16);
        let mut section = |bytes: usize| {
            let start = end;
            end = (end + bytes).next_multiple_of(16);
            start / size_of::<u32>()
        };
        Self {
            tokens: section(bucket.tokens * size_of::<Token>()),
            logit_rows: section(bucket.logit_rows * size_of::<u32>()),
            sampler_rows: section(bucket.logit_rows * size_of::<DeviceSamplerRow>()),
            lora_tiles: section(bucket.tokens * size_of::<LoraTile>()),
            attention_tiles: section((2 * bucket.tokens + shape.split_tiles()) * size_of::<AttentionTile>()),
            angles: section(bucket.tokens * shape.head_dim * size_of::<f32>()),
            residual: section(bucket.tokens * shape.hidden_size * size_of::<f32>()),
            variable: section(0),
        }
    }
}

/// The size in words of the largest step's inputs.
pub(super) fn capacity(shape: &StepShape) -> usize {
    let block_tables = shape.max_sequences * shape.context.div_ceil(BLOCK_TOKENS);
    let penalties = MAX_PENALTIES.min(shape.vocabulary) * size_of::<Penalty>() / size_of::<u32>();
    let samplers = MAX_LOGIT_ROWS * (shape.mask_words() + penalties);
    Sections::new(shape, shape.largest_bucket()).variable + block_tables + samplers
}

pub(super) struct Writer<'a> {
    words: &'a mut [u32],
    shape: &'a StepShape,
    sections: Sections,
    end: usize,
    /// The offset of each token mask written so far, so that a mask that many rows share is uploaded once.
    bit_sets: HashMap<*const [u32], u32>,
}

impl<'a> Writer<'a> {
    pub fn new(words: &'a mut [u32], shape: &'a StepShape, sections: Sections) -> Self {
        Self { words, shape, sections, end: sections.variable, bit_sets: HashMap::new() }
    }

    /// Writes the step's inputs, and returns the number of words to upload. The batch must fit the sections' bucket.
    pub fn write(mut self, batch: &LlmBatch, samplers: &[SamplerRow], cache_rows: usize, gpu: &Gpu) -> Result<usize> {
        let spans = batch.spans(&Device::cpu())?;
        let sections = self.sections;
        if spans.key_rows > cache_rows
            || batch.embeddings.len() != spans.tokens() * self.shape.hidden_size
            || 2 * batch.rope_frequencies.len() != self.shape.head_dim
            || samplers.len() != batch.logit_rows.len()
        {
            bail!("a batch does not fit its model, its cache or its samplers");
        }
        let block_tables = self.append(spans.table(), spans.table().len())?;
        let mut attention = AttentionPlan::new(&spans, self.shape, block_tables);
        let lora_tiles = self.assign_adapters(batch, &mut attention.tokens, gpu)?;
        let sampler_rows = samplers.iter().map(|row| self.sampler_row(row)).collect::<Result<Vec<_>>>()?;
        let logit_rows: Vec<_> = batch.logit_rows.iter().map(|&row| row as u32).collect();
        let counts = StepCounts {
            tokens: spans.tokens() as u32,
            logit_rows: logit_rows.len() as u32,
            prefill_tiles: attention.prefill_tiles as u32,
            attention_tiles: attention.tiles.len() as u32,
            lora_tiles: lora_tiles.len() as u32,
        };
        self.put(0..sections.tokens, &[counts]);
        self.put(sections.tokens..sections.logit_rows, &attention.tokens);
        self.put(sections.logit_rows..sections.sampler_rows, &logit_rows);
        self.put(sections.sampler_rows..sections.lora_tiles, &sampler_rows);
        self.put(sections.lora_tiles..sections.attention_tiles, &lora_tiles);
        self.put(sections.attention_tiles..sections.angles, &attention.tiles);
        self.put(sections.angles..sections.residual, &rope::angles(batch.rope_frequencies, &spans));
        self.put(sections.residual..sections.variable, &batch.embeddings);
        Ok(self.end)
    }

    fn put<T: Pod>(&mut self, section: std::ops::Range<usize>, values: &[T]) {
        let words = bytemuck::cast_slice(values);
        self.words[section][..words.len()].copy_from_slice(words);
    }

    /// Adds `values`, cut or filled with zeros to `length`, and gives their offset.
    fn append(&mut self, values: &[u32], length: usize) -> Result<u32> {
        let start = self.end;
        let Some(words) = self.words.get_mut(start..start + length) else {
            bail!("a step's block tables and masks do not fit its buffer");
        };
        let (copied, rest) = words.split_at_mut(values.len().min(length));
        copied.copy_from_slice(&values[..copied.len()]);
        rest.fill(0);
        self.end += length;
        Ok(start as u32)
    }

    fn bit_set(&mut self, bits: &[u32]) -> Result<u32> {
        if let Some(&offset) = self.bit_sets.get(&std::ptr::from_ref(bits)) {
            return Ok(offset);
        }
        let offset = self.append(bits, self.shape.mask_words())?;
        self.bit_sets.insert(bits, offset);
        Ok(offset)
    }

    fn sampler_row(&mut self, row: &SamplerRow) -> Result<DeviceSamplerRow> {
        if row.penalties.iter().any(|penalty| penalty.token as usize >= self.shape.vocabulary) {
            bail!("a penalty is for a token that the model does not have");
        }
        let penalties: &[u32] = bytemuck::cast_slice(row.penalties);
        Ok(DeviceSamplerRow {
            allowed: self.bit_set(row.allowed)?,
            penalties: self.append(penalties, penalties.len())?,
            penalty_count: row.penalties.len() as u32,
            temperature: row.temperature,
            top_k: if (row.top_k as usize) < self.shape.vocabulary { row.top_k } else { 0 },
            top_p: row.top_p,
            noise_key: row.noise_key,
        })
    }

    /// Gives each token its adapter, and returns the tiles of the LoRA shrink.
    fn assign_adapters(&self, batch: &LlmBatch, tokens: &mut [Token], gpu: &Gpu) -> Result<Vec<LoraTile>> {
        let mut tiles: Vec<LoraTile> = Vec::new();
        let mut end = 0;
        for sequence in &batch.sequences {
            let own = end..end + sequence.tokens.len();
            end = own.end;
            let Some(lora) = sequence.adapter else { continue };
            let adapter =
                Adapter { factors: gpu.runtime.address(&lora.values)?, index: gpu.runtime.address(&lora.index)? };
            if tiles.last().is_none_or(|tile| tile.adapter != adapter) {
                self.check_adapter(lora)?;
            }
            for token in own {
                tokens[token].adapter = adapter;
                let first_token = (token / TILE_TOKENS * TILE_TOKENS) as u32;
                let bit = 1 << (token % TILE_TOKENS);
                match tiles.last_mut().filter(|tile| tile.adapter == adapter && tile.first_token == first_token) {
                    Some(tile) => tile.token_mask |= bit,
                    None => tiles.push(LoraTile { adapter, first_token, token_mask: bit }),
                }
            }
        }
        Ok(tiles)
    }

    fn check_adapter(&self, adapter: &Lora) -> Result<()> {
        let mut entries = adapter.entries.iter().zip(&self.shape.lora_shapes);
        let fits = entries.all(|(entry, &shape)| {
            entry.rank == 0 || (entry.rank <= self.shape.max_lora_rank && [entry.outputs, entry.inputs] == shape)
        });
        if !fits || adapter.entries.len() != self.shape.lora_shapes.len() {
            bail!("an adapter does not fit the model, or has a rank above {}", self.shape.max_lora_rank);
        }
        Ok(())
    }
}
