//! The sizes of the fused step's buffers and launches.

use super::matrix::{BLOCK_ROWS, TILE_COLUMNS};

/// The counts of tokens that a block of the matmul can take. A step that fits the largest bucket can run as a CUDA
/// graph.
pub(super) const TOKEN_BUCKETS: [usize; 8] = [8, 16, 24, 32, 40, 48, 56, 64];
pub(super) const LARGEST_BUCKET: usize = TOKEN_BUCKETS[TOKEN_BUCKETS.len() - 1];
/// The most rows of logits in one step.
pub const MAX_LOGIT_ROWS: usize = LARGEST_BUCKET;

/// The tokens of one tile of activations.
pub(super) const TILE_TOKENS: usize = 8;
/// The query rows that a warp of attention takes, which is one mma.
const TILE_QUERY_ROWS: usize = 16;
/// The warps of a block of `prefill_attention`. It takes a run of tokens that keeps more than half of them busy.
pub(super) const PREFILL_WARPS: usize = 4;
/// Attention is cut into about this many warps: three for each that a T4 runs at a time.
const ATTENTION_WARPS: usize = 1024;
/// These constants must match `kernels/fused/lora.cuh`.
pub(super) const LORA_SPLITS: usize = 16;
const LORA_PROJECTIONS: usize = 3;

#[derive(Clone, Debug)]
pub struct StepShape {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub max_tokens: usize,
    pub max_sequences: usize,
    pub max_lora_rank: usize,
    /// [outputs, inputs] of each matrix that takes LoRA, in the order of an adapter's entries.
    pub lora_shapes: Vec<[usize; 2]>,
}

/// The elements of each buffer on the device.
pub(super) struct BufferSizes {
    pub activations: usize,
    pub activation_scales: usize,
    pub sums: usize,
    pub queries: usize,
    pub attention_states: usize,
    pub lora_shrunk: usize,
    pub candidate_indices: usize,
}

/// What a step's launches depend on. All else is read from the device.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Bucket {
    pub tokens: usize,
    pub logit_rows: usize,
    pub has_lora: bool,
}

impl Bucket {
    pub fn new(tokens: usize, logit_rows: usize, has_lora: bool) -> Self {
        let tokens = padded_tokens(tokens);
        // Each token bucket has at most two sizes of logits, which keeps the number of graphs small.
        let logit_rows = if logit_rows <= TOKEN_BUCKETS[0] { TOKEN_BUCKETS[0] } else { tokens.min(MAX_LOGIT_ROWS) };
        Self { tokens, logit_rows, has_lora }
    }
}

/// The tokens that a step of `tokens` computes: whole blocks of the matmul.
pub fn padded_tokens(tokens: usize) -> usize {
    tokens.next_multiple_of(block_tokens(tokens))
}

/// The tokens of one block of the matmul: the bucket that divides them most evenly into the fewest blocks.
pub(super) fn block_tokens(tokens: usize) -> usize {
    let each = tokens.div_ceil(tokens.div_ceil(LARGEST_BUCKET).max(1));
    TOKEN_BUCKETS.into_iter().find(|&bucket| bucket >= each).unwrap_or(LARGEST_BUCKET)
}

impl StepShape {
    /// Why the fused kernels cannot run a model of this shape.
    pub fn obstacle(&self) -> Option<&'static str> {
        if ![64, 128].contains(&self.head_dim) {
            return Some("the fused step takes attention heads of 64 or 128 values");
        }
        if !self.heads.is_multiple_of(self.kv_heads) || self.group() > TILE_QUERY_ROWS {
            return Some("the fused step takes up to 16 query heads for each KV head");
        }
        None
    }

    pub(super) fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    pub(super) fn tile_tokens(&self) -> usize {
        TILE_QUERY_ROWS / self.group()
    }

    pub(super) fn is_prefill_tile(&self, tokens: usize) -> bool {
        tokens > PREFILL_WARPS / 2 * self.tile_tokens()
    }

    /// The number of extra attention tiles that split-KV may add, beyond the one that each run of tokens needs anyway.
    pub(super) fn split_tiles(&self) -> usize {
        ATTENTION_WARPS.div_ceil(self.kv_heads)
    }

    /// The size in words of the largest step's requests to the sampler.
    pub(super) fn sampler_words(&self) -> usize {
        crate::gpu::sampler::capacity(MAX_LOGIT_ROWS, self.vocabulary, crate::MAX_PENALTIES.min(self.vocabulary))
    }

    pub(super) fn largest_bucket(&self) -> Bucket {
        Bucket::new(self.max_tokens.next_multiple_of(LARGEST_BUCKET), MAX_LOGIT_ROWS, true)
    }

    pub(super) fn buffer_sizes(&self) -> BufferSizes {
        let tokens = self.largest_bucket().tokens;
        let padded = |rows: usize| rows.next_multiple_of(BLOCK_ROWS);
        let queries = self.heads * self.head_dim;
        let qkv = padded(queries) + 2 * padded(self.kv_heads * self.head_dim);
        let logits = MAX_LOGIT_ROWS * padded(self.vocabulary);
        // A token has one attention state for its shared prefix and one for its own keys. Each extra split-KV tile adds
        // a state for each of its tokens.
        let states = 2 * tokens + self.split_tiles() * self.tile_tokens();
        let activations = tokens * self.hidden_size.max(self.intermediate_size).max(queries);
        BufferSizes {
            activations,
            activation_scales: activations.div_ceil(TILE_COLUMNS),
            sums: logits.max(tokens * qkv.max(2 * padded(self.intermediate_size)).max(padded(self.hidden_size))),
            queries: tokens * queries,
            attention_states: states * self.heads * (self.head_dim + 4),
            lora_shrunk: tokens * LORA_PROJECTIONS * LORA_SPLITS * self.max_lora_rank.max(1),
            candidate_indices: logits,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_whole_blocks_of_the_size_that_it_is_launched_with() {
        for tokens in 1..=512 {
            let bucket = Bucket::new(tokens, 1, false).tokens;
            assert!(
                (tokens..=tokens.next_multiple_of(64)).contains(&bucket) && bucket.is_multiple_of(block_tokens(bucket))
            );
        }
    }
}
