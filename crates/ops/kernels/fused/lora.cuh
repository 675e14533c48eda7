// LoRA for a step that mixes adapters: shrink is x · Aᵀ, and expand adds that times B to a matmul's partial sums.
// One launch of each serves up to three projections of the same input. A and B are read once for a tile of 8 tokens.
#pragma once
#include "../integers.cuh"
#include "step.cuh"

// The tokens of one tile of activations that use one adapter.
struct LoraTile {
    const half* factors;
    const uint32_t* index;  // An offset into `factors` and a rank, for each projection of the model.
    int first_token;
    uint32_t token_mask;
};

constexpr int LORA_THREADS = 128;
constexpr int LORA_SPLITS = 16;
constexpr int LORA_PROJECTIONS = 3;
constexpr int RANK_TILE = 16;

// The LoRA shrink's output is [token, projection, split, max_rank], not yet multiplied by the token's activation scale.
__device__ inline size_t shrunk_index(int token, int projection, int split, int max_rank) {
    return ((size_t(token) * LORA_PROJECTIONS + projection) * LORA_SPLITS + split) * max_rank;
}

// The grid is [tiles, projections, splits / 4], and a warp takes one split of the columns.
BOUNDED_KERNEL(lora_shrink, LORA_THREADS, 4, float* shrunk, const uint4* x, const StepCounts* counts,
               const LoraTile* tiles, int first_projection, int columns, int max_rank) {
    const int lane = threadIdx.x % 32;
    const int g = lane / 4;
    const int t = lane % 4;
    const int split = blockIdx.z * (LORA_THREADS / 32) + threadIdx.x / 32;
    const int chunks = columns / CHUNK_COLUMNS;
    for (int i = blockIdx.x; i < counts->lora_tiles; i += gridDim.x) {
        const LoraTile tile = tiles[i];
        const uint32_t* entry = tile.index + 2 * (first_projection + blockIdx.y);
        const int rank = entry[1];
        for (int first_rank = 0; first_rank < rank; first_rank += RANK_TILE) {
            const auto factor_row = [&](int r) {
                const half* row = tile.factors + entry[0] + size_t(min(first_rank + r, rank - 1)) * columns;
                return reinterpret_cast<const uint4*>(row + 32 * t);
            };
            const uint4* rows[2] = {factor_row(g), factor_row(g + 8)};
            const uint4* tokens = x + size_t(tile.first_token / TILE_TOKENS) * chunks * CHUNK_VECTORS + lane;
            float sums[4] = {};
            for (int chunk = split; chunk < chunks; chunk += LORA_SPLITS) {
#pragma unroll
                for (int eighth = 0; eighth < 4; eighth++) {
                    const uint4 low = __ldg(rows[0] + chunk * (CHUNK_COLUMNS / 8) + eighth);
                    const uint4 high = __ldg(rows[1] + chunk * (CHUNK_COLUMNS / 8) + eighth);
                    const uint4 b = __ldg(tokens + chunk * CHUNK_VECTORS + 32 * eighth);
#pragma unroll
                    for (int pair = 0; pair < 4; pair++) {
                        mma_16x8x8(sums, {word_of(low, pair), word_of(high, pair)}, word_of(b, pair));
                    }
                }
            }
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int token = 2 * t + j % 2;
                const int r = first_rank + g + j / 2 * 8;
                if (r < rank && tile.token_mask >> token & 1) {
                    shrunk[shrunk_index(tile.first_token + token, blockIdx.y, split, max_rank) + r] = sums[j];
                }
            }
        }
    }
}

// The grid is [tiles, projections, columns / 256], and a thread takes two columns of a projection's output. `shards`
// has the first column and the width of each projection within a token's `token_stride` partial sums.
BOUNDED_KERNEL(lora_expand, LORA_THREADS, 4, float* sums, const float* shrunk, const float* x_scales,
               const StepCounts* counts, const LoraTile* tiles, const uint2* shards, int first_projection, int inputs,
               int token_stride, int max_rank) {
    static_assert(LORA_THREADS == RANK_TILE * TILE_TOKENS);
    __shared__ __align__(16) float middle[RANK_TILE][TILE_TOKENS];
    const uint2 part = shards[blockIdx.y];
    if (2 * blockIdx.z * LORA_THREADS >= part.y) return;
    const unsigned column = 2 * (blockIdx.z * LORA_THREADS + threadIdx.x);
    for (int i = blockIdx.x; i < counts->lora_tiles; i += gridDim.x) {
        const LoraTile tile = tiles[i];
        const uint32_t* entry = tile.index + 2 * (first_projection + blockIdx.y);
        const int rank = entry[1];
        const half* factor = tile.factors + entry[0] + size_t(rank) * inputs + min(column, part.y - 2);
        float update[TILE_TOKENS][2] = {};
        for (int first_rank = 0; first_rank < rank; first_rank += RANK_TILE) {
            uint32_t pairs[RANK_TILE];
#pragma unroll
            for (int r = 0; r < RANK_TILE; r++) {
                pairs[r] = *reinterpret_cast<const uint32_t*>(factor + size_t(min(first_rank + r, rank - 1)) * part.y);
            }
            const int own_token = threadIdx.x / RANK_TILE;
            const int own_rank = first_rank + threadIdx.x % RANK_TILE;
            float value = 0.0f;
            if (own_rank < rank && tile.token_mask >> own_token & 1) {
                const int token = tile.first_token + own_token;
                const float* first = shrunk + shrunk_index(token, blockIdx.y, 0, max_rank) + own_rank;
                value = sum_splits(first, LORA_SPLITS, max_rank) * x_scales[token];
            }
            __syncthreads();  // The last round may still be reading `middle`.
            middle[threadIdx.x % RANK_TILE][own_token] = value;
            __syncthreads();
#pragma unroll
            for (int r = 0; r < RANK_TILE; r++) {
#pragma unroll
                for (int token = 0; token < TILE_TOKENS; token++) {
                    update[token][0] += middle[r][token] * low_half(pairs[r]);
                    update[token][1] += middle[r][token] * high_half(pairs[r]);
                }
            }
        }
        if (rank == 0 || column >= part.y) continue;
#pragma unroll
        for (int token = 0; token < TILE_TOKENS; token++) {
            if (!(tile.token_mask >> token & 1)) continue;
            float2& sum = *reinterpret_cast<float2*>(sums + size_t(tile.first_token + token) * token_stride + part.x + column);
            sum = {sum.x + update[token][0], sum.y + update[token][1]};
        }
    }
}
