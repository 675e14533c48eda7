// What the kernels of the fused LLM step share: the step's description, and the layouts of its buffers.
//
// All that differs from one step to the next is read from device memory, so a CUDA graph can replay the step. A grid
// covers the graph's bucket of tokens, and the blocks past the step's own count return at once.
// `src/gpu/fused/inputs.rs` has the same structs.
#pragma once

struct StepCounts {
    int tokens;
    int logit_rows;
    int attention_tiles;
    int lora_tiles;
};

struct Token {
    int position;
    int cache_row;
    // The range of the token's split-KV attention states, which `merge_attention_states` merges.
    int first_state;
    int states;
};

// A matmul's input is f16, in the order in which tensor cores take it. For each 8 tokens and 128 columns there are four
// loads of 16 bytes a lane, and lane (g, t) holds columns 32t to 32t + 31 of token g. Each token has a scale beside it.
constexpr int TILE_TOKENS = 8;
constexpr int CHUNK_COLUMNS = 128;
constexpr int CHUNK_VECTORS = TILE_TOKENS * CHUNK_COLUMNS / 8;

__device__ inline size_t activation_index(int token, int column, int width) {
    const size_t chunk = size_t(token / TILE_TOKENS) * (width / CHUNK_COLUMNS) + column / CHUNK_COLUMNS;
    const int lane = token % TILE_TOKENS * 4 + column % CHUNK_COLUMNS / 32;
    return (chunk * CHUNK_VECTORS + column % 32 / 8 * 32 + lane) * 8 + column % 8;
}

// A matmul's output is f32 split-K partial sums, as [token, split, width]. The kernel that reads them adds the splits
// up.
__device__ inline float sum_splits(const float* first, int splits, int width) {
    float sum = *first;
    for (int split = 1; split < splits; split++) sum += first[size_t(split) * width];
    return sum;
}

__device__ inline float4 add_splits(float4 sum, const float* first, int splits, int width) {
    for (int split = 0; split < splits; split++) {
        const float4 part = *reinterpret_cast<const float4*>(first + size_t(split) * width);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
}
