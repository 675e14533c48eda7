//! Everything that one step reads from the host, in one pinned buffer. `kernels/fused/` has the same structs.
//!
//! The sections of fixed size come first, at offsets that depend only on the bucket. Block tables follow, and
//! whatever uses one has its offset. The kernels trust every index here, so each is checked as it is written.

use super::{
    attention_plan::{Adapter, AttentionPlan, AttentionTile, Token},
    shape::{Bucket, StepShape, TILE_TOKENS},
};
use crate::{BLOCK_TOKENS, Device, LlmBatch, Lora, gpu::Gpu, rope};
use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LoraTile {
    adapter: Adapter,
    first_token: u32,
    token_mask: u32,
}

/// Where each section starts, in words. The counts are at 0.
#[derive(Clone, Copy)]
pub(super) struct Sections {
    pub tokens: usize,
    pub logit_rows: usize,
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
    Sections::new(shape, shape.largest_bucket()).variable + block_tables
}

pub(super) struct Writer<'a> {
    words: &'a mut [u32],
    shape: &'a StepShape,
    sections: Sections,
}

impl<'a> Writer<'a> {
    pub fn new(words: &'a mut [u32], shape: &'a StepShape, sections: Sections) -> Self {
        Self { words, shape, sections }
    }

    /// Writes the step's inputs, and returns the number of words to upload. The batch must fit the sections' bucket.
    pub fn write(mut self, batch: &LlmBatch, cache_rows: usize, gpu: &Gpu) -> Result<usize> {
        let spans = batch.spans(&Device::cpu())?;
        let sections = self.sections;
        if spans.key_rows > cache_rows
            || batch.embeddings.len() != spans.tokens() * self.shape.hidden_size
            || 2 * batch.rope_frequencies.len() != self.shape.head_dim
            || sections.variable + spans.table().len() > self.words.len()
        {
            bail!("a batch does not fit its model or its cache");
        }
        let end = sections.variable + spans.table().len();
        let mut attention = AttentionPlan::new(&spans, self.shape, sections.variable as u32);
        let lora_tiles = self.assign_adapters(batch, &mut attention.tokens, gpu)?;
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
        self.put(sections.logit_rows..sections.lora_tiles, &logit_rows);
        self.put(sections.lora_tiles..sections.attention_tiles, &lora_tiles);
        self.put(sections.attention_tiles..sections.angles, &attention.tiles);
        self.put(sections.angles..sections.residual, &rope::angles(batch.rope_frequencies, &spans));
        self.put(sections.residual..sections.variable, &batch.embeddings);
        self.put(sections.variable..end, spans.table());
        Ok(end)
    }

    fn put<T: Pod>(&mut self, section: std::ops::Range<usize>, values: &[T]) {
        let words = bytemuck::cast_slice(values);
        self.words[section][..words.len()].copy_from_slice(words);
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
