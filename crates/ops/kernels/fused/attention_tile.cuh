// What the two attention kernels of the fused step share. The host cuts a step's attention into tiles
// (`src/gpu/fused/attention_plan.rs`). Each tile writes a split-KV state for its tokens, and the states are then merged.
#pragma once
#include "step.cuh"

// A run of tokens against a range of keys. A query row is a token and one of the `group` heads that share a KV head.
struct AttentionTile {
    int first_token;
    int tokens;
    int first_key;  // A multiple of BLOCK_TOKENS.
    int end_key;
    int block_table;  // An offset in words from the start of the step's inputs.
    int state;        // Which of each token's states this tile writes.
};

// A split-KV state is [state, head]: the weighted sum of values, the row max in base 2, the row sum, and padding.
template <int WIDTH>
constexpr int STATE_FLOATS = WIDTH + 4;

// `queries` are [token, head, WIDTH], already multiplied by log2(e) / sqrt(WIDTH).
#define ATTENTION_KERNEL(function, WIDTH, kind, Values, threads, blocks)                                               \
    BOUNDED_KERNEL(function##_##WIDTH##_##kind, threads, blocks, float* states, const half* queries,                   \
                   const void* cache, const half* scales, const StepCounts* counts, const Token* tokens,               \
                   const AttentionTile* tiles, int group, int cache_rows) {                                            \
        function<WIDTH, Values>(states, queries, cache, scales, counts, tokens, tiles, group, cache_rows);             \
    }
#define ATTENTION_KERNELS(function, threads, blocks)                   \
    ATTENTION_KERNEL(function, 64, f16, F16Values, threads, blocks)    \
    ATTENTION_KERNEL(function, 128, f16, F16Values, threads, blocks)   \
    ATTENTION_KERNEL(function, 64, int8, Int8Values, threads, blocks)  \
    ATTENTION_KERNEL(function, 128, int8, Int8Values, threads, blocks)
