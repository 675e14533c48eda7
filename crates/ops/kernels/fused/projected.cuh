// A matmul's output, as the kernel after it reads it: f32 split-K partial sums, which it adds up, and each token's LoRA
// update, which it expands. A warp reads one token. The eight warps of a block read the same columns of eight tokens,
// so that they share an adapter's B in the L1 cache.
#pragma once
#include "../kv_cache.cuh"
#include "lora.cuh"

constexpr int READER_THREADS = 32 * TILE_TOKENS;

struct Projected {
    const float* sums;    // [token, split, width]
    const uint2* shards;  // The first column and the width of each projection within `width`.
    int width;
    int splits;
    int inputs;
    const Token* tokens;
    Shrunk shrunk;

    // Adds a projection's 8 outputs from `column` on to `values`.
    __device__ void add_eight(float (&values)[8], int token, int projection, int column) const {
        add(token, projection,
            [&](const float* row) {
#pragma unroll
                for (int i = 0; i < 8; i += 4) {
                    const float4 part = *reinterpret_cast<const float4*>(row + column + i);
                    values[i] += part.x, values[i + 1] += part.y, values[i + 2] += part.z, values[i + 3] += part.w;
                }
            },
            [&](const half* row, float factor) {
                const uint4 halves = __ldg(reinterpret_cast<const uint4*>(row + column));
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    values[2 * i] += factor * low_half(word_of(halves, i));
                    values[2 * i + 1] += factor * high_half(word_of(halves, i));
                }
            });
    }

    template <int WIDTH>
    __device__ Head<WIDTH> head(int token, int projection, int number) const {
        Head<WIDTH> head = {};
        const auto add_row = [&](const auto* row, float factor) {
#pragma unroll
            for (int i = 0; i < head.COUNT; i++) head.values[i] += factor * float(row[number * WIDTH + 32 * i + threadIdx.x % 32]);
        };
        add(token, projection, [&](const float* row) { add_row(row, 1.0f); }, add_row);
        return head;
    }

    template <typename AddSplit, typename AddRank>
    __device__ void add(int token, int projection, AddSplit add_split, AddRank add_rank) const {
        const uint2 shard = shards[projection];
#pragma unroll 2
        for (int split = 0; split < splits; split++) add_split(sums + (size_t(token) * splits + split) * width + shard.x);
        if (shrunk.values) lora_expand(shrunk, tokens[token].adapter, token, projection, inputs, shard.y, add_rank);
    }
};

// The last parameters of a kernel that reads a matmul's output, and the `Projected` that they make.
#define PROJECTED_PARAMETERS                                                                                  \
    const float *sums, const uint2 *shards, int sums_width, int splits, int inputs, const Token *tokens, \
        float *shrunk, int first_projection, int max_rank
#define PROJECTED Projected{sums, shards, sums_width, splits, inputs, tokens, {shrunk, first_projection, max_rank}}
