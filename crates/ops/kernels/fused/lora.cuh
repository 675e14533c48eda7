// LoRA for a step that mixes adapters. It has no kernel of its own. The shrink, x · Aᵀ, runs in extra blocks of the
// matmul's launch. The expand, which multiplies that by B, runs in the kernel that reads the matmul's output.
#pragma once
#include "../integers.cuh"
#include "activations.cuh"
#include "step.cuh"

// The tokens of one tile of activations that use one adapter.
struct LoraTile {
    Adapter adapter;
    int first_token;
    uint32_t token_mask;
};

constexpr int LORA_SPLITS = 16;
constexpr int LORA_PROJECTIONS = 3;
constexpr int RANK_TILE = 16;

// The shrink's output, for the up to three projections of one matmul.
struct Shrunk {
    float* values;  // [token, projection, split, max_rank]. Null in a step with no adapter.
    int first_projection;
    int max_rank;

    __device__ float& at(int token, int projection, int split, int rank) const {
        return values[((token * LORA_PROJECTIONS + projection) * LORA_SPLITS + split) * max_rank + rank];
    }
};

// A warp takes one split of the columns, for one projection and one tile of tokens.
__device__ inline void lora_shrink(const Shrunk& shrunk, const Activations& x, const LoraTile& tile, int projection, int split) {
    const int lane = threadIdx.x % 32;
    const int g = lane / 4;
    const int t = lane % 4;
    const int token_tile = tile.first_token / TILE_TOKENS;
    const uint32_t* entry = tile.adapter.index + 2 * (shrunk.first_projection + projection);
    const int rank = entry[1];
    const float2 norm = x.norm_factors(token_tile);
    for (int first_rank = 0; first_rank < rank; first_rank += RANK_TILE) {
        const auto factor_row = [&](int r) {
            const half* row = tile.adapter.factors + entry[0] + size_t(min(first_rank + r, rank - 1)) * x.columns;
            return reinterpret_cast<const uint4*>(row + 32 * t);
        };
        const uint4* rows[2] = {factor_row(g), factor_row(g + 8)};
        float sums[4] = {};
#pragma unroll 1
        for (int column_tile = split; column_tile < x.tiles(); column_tile += LORA_SPLITS) {
            float scaled[4] = {};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int chunk = 2 * column_tile + i / 4;
                const uint4 low = __ldg(rows[0] + chunk * (CHUNK_COLUMNS / 8) + i % 4);
                const uint4 high = __ldg(rows[1] + chunk * (CHUNK_COLUMNS / 8) + i % 4);
                const uint4 b = __ldg(x.chunk_at(token_tile, chunk) + lane + i % 4 * 32);
#pragma unroll
                for (int pair = 0; pair < 4; pair++) mma_16x8x8(scaled, {word_of(low, pair), word_of(high, pair)}, word_of(b, pair));
            }
            const float2 scale = __ldg(x.pair_at(x.scales, token_tile, column_tile));
#pragma unroll
            for (int j = 0; j < 4; j++) sums[j] += scaled[j] * (j % 2 ? scale.y : scale.x);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int token = 2 * t + j % 2;
            const int r = first_rank + g + j / 2 * 8;
            if (r < rank && tile.token_mask >> token & 1) {
                shrunk.at(tile.first_token + token, projection, split, r) = sums[j] * (j % 2 ? norm.y : norm.x);
            }
        }
    }
}

// A warp takes one token. For each rank, `add_row` is given that row of B and what to multiply it by.
template <typename AddRow>
__device__ inline void lora_expand(const Shrunk& shrunk, const Adapter& adapter, int token, int projection, int inputs,
                                   int outputs, AddRow add_row) {
    if (!adapter.factors) return;
    const int lane = threadIdx.x % 32;
    const uint32_t* entry = adapter.index + 2 * (shrunk.first_projection + projection);
    const int rank = entry[1];
    const half* factor = adapter.factors + entry[0] + size_t(rank) * inputs;
#pragma unroll 1
    for (int first_rank = 0; first_rank < rank; first_rank += RANK_TILE) {
        // Each half of the warp adds up half of the splits.
        const int own_rank = first_rank + lane % RANK_TILE;
        float middle = 0.0f;
        if (own_rank < rank) {
#pragma unroll
            for (int split = 0; split < LORA_SPLITS; split += 2) middle += shrunk.at(token, projection, split + lane / RANK_TILE, own_rank);
        }
        middle += __shfl_xor_sync(~0u, middle, RANK_TILE);
#pragma unroll
        for (int r = 0; r < RANK_TILE; r++) add_row(factor + min(first_rank + r, rank - 1) * outputs, __shfl_sync(~0u, middle, r));
    }
}
