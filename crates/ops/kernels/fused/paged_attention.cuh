// Attention over the paged cache, for tiles of few tokens, as in a decode step.
//
// Every warp works by itself, on one tile: up to 16 query rows of one KV head against a range of keys. The host cuts a
// step into enough tiles to fill the card, so the warps divide the keys (split-KV). A prefix that several sequences
// share has tiles with the tokens of them all (cascade attention).
//
// There is no shared memory and no barrier. Keys and values go from global memory to the registers that the mma takes
// them in, because a dot product may take its terms in any order, and an output's columns may lie in any order.
#pragma once
#include "../kv_cache.cuh"
#include "activations.cuh"
#include "attention_tile.cuh"

constexpr int PAGED_THREADS = 128;
constexpr int PAGED_WARPS = PAGED_THREADS / 32;

// The grid is [tiles / 4, KV heads].
template <int WIDTH, typename Values>
__device__ void paged_attention(float* states, const half* queries, const void* cache, const half* scales,
                                const StepCounts* counts, const Token* tokens, const AttentionTile* tiles, int group,
                                int cache_rows) {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const int heads = gridDim.y * group;
    const size_t first_key = size_t(blockIdx.y) * cache_rows * WIDTH;
    const size_t first_value = size_t(gridDim.y + blockIdx.y) * cache_rows * WIDTH;
    const int first_tile = counts->prefill_tiles + blockIdx.x * PAGED_WARPS + threadIdx.x / 32;
    for (int index = first_tile; index < counts->attention_tiles; index += gridDim.x * PAGED_WARPS) {
        const AttentionTile tile = tiles[index];
        const int* table = reinterpret_cast<const int*>(counts) + tile.block_table;
        // Index h picks row g or row g + 8. A row past the tile's end repeats the last token, and is not stored.
        const auto token_of = [&](int h) { return tile.first_token + min((g + 8 * h) / group, tile.tokens - 1); };
        const auto head_of = [&](int h) { return blockIdx.y * group + (g + 8 * h) % group; };
        uint4 query[2][WIDTH / 32];
        int visible[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            visible[h] = min(tokens[token_of(h)].position + 1, tile.end_key);
            const half* from = queries + (size_t(token_of(h)) * heads + head_of(h)) * WIDTH + 8 * t;
#pragma unroll
            for (int i = 0; i < WIDTH / 32; i++) query[h][i] = *reinterpret_cast<const uint4*>(from + 32 * i);
        }

        // Column n of sums[8 * i + j] is value 64 * i + 8 * n + j of the head.
        float sums[WIDTH / 8][4] = {};
        // The row max starts finite, because a row may see none of the tile's keys.
        float row_max[2] = {-1e30f, -1e30f};
        float row_sum[2] = {};
        int next_block = table[tile.first_key / BLOCK_TOKENS];
#pragma unroll 1
        for (int start = tile.first_key; start < tile.end_key; start += BLOCK_TOKENS) {
            const unsigned block = next_block * BLOCK_TOKENS * WIDTH;
            next_block = table[min(start + BLOCK_TOKENS, tile.end_key - 1) / BLOCK_TOKENS];
            // The rest of the last KV block holds stale data from an earlier sequence, so the last valid key is read
            // instead.
            const auto row = [&](int key) { return block + min(key, tile.end_key - 1 - start) * WIDTH; };
            Values keys[2][WIDTH / 32];
            Values values[2][2][WIDTH / 64];
#pragma unroll
            for (int k = 0; k < 2; k++) {
#pragma unroll
                for (int i = 0; i < WIDTH / 32; i++) keys[k][i] = Values::load(cache, scales, first_key + 8 * t, row(8 * k + g), 32 * i);
            }
#pragma unroll
            for (int k = 0; k < 4; k++) {
#pragma unroll
                for (int i = 0; i < WIDTH / 64; i++) {
                    values[k / 2][k % 2][i] = Values::load(cache, scales, first_value + 8 * g, row(k / 2 * 8 + 2 * t + k % 2), 64 * i);
                }
            }

            float scores[2][4] = {};
#pragma unroll
            for (int i = 0; i < WIDTH / 32; i++) {
                const uint4 b[2] = {keys[0][i].to_halves(), keys[1][i].to_halves()};
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    mma_16x8x8(scores[j % 2], {word_of(query[0][i], j / 2), word_of(query[1][i], j / 2)}, word_of(b[j % 2], j / 2));
                }
            }

            uint32_t weights[2][2];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float top = row_max[h];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float& score = scores[i / 2][2 * h + i % 2];
                    score = start + i / 2 * 8 + 2 * t + i % 2 < visible[h] ? score : -INFINITY;
                    top = fmaxf(top, score);
                }
                top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
                top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
                const float rescale = fast_exp2(row_max[h] - top);
                row_max[h] = top;
                row_sum[h] *= rescale;
#pragma unroll
                for (int i = 0; i < WIDTH / 4; i++) sums[i / 2][2 * h + i % 2] *= rescale;
#pragma unroll
                for (int k = 0; k < 2; k++) {
                    const float low = fast_exp2(scores[k][2 * h] - top);
                    const float high = fast_exp2(scores[k][2 * h + 1] - top);
                    row_sum[h] += low + high;
                    weights[k][h] = pack_halves(low, high);
                }
            }

#pragma unroll
            for (int k = 0; k < 2; k++) {
#pragma unroll
                for (int i = 0; i < WIDTH / 64; i++) {
                    const uint4 even = values[k][0][i].to_halves();
                    const uint4 odd = values[k][1][i].to_halves();
#pragma unroll
                    for (int j = 0; j < 8; j++) {
                        const uint32_t b = __byte_perm(word_of(even, j / 2), word_of(odd, j / 2), j % 2 ? 0x7632 : 0x5410);
                        mma_16x8x8(sums[8 * i + j], weights[k], b);
                    }
                }
            }
        }

#pragma unroll
        for (int h = 0; h < 2; h++) {
            row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 1);
            row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 2);
            if (g + 8 * h >= tile.tokens * group) continue;
            float* state = states + (size_t(tokens[token_of(h)].first_state + tile.state) * heads + head_of(h)) * STATE_FLOATS<WIDTH>;
#pragma unroll
            for (int i = 0; i < WIDTH / 16; i++) {
                const int first = i / 4 * 8 + i % 2 * 4;
                const int column = 2 * h + i % 4 / 2;
                *reinterpret_cast<float4*>(state + i / 4 * 64 + 16 * t + i % 4 * 4) =
                    {sums[first][column], sums[first + 1][column], sums[first + 2][column], sums[first + 3][column]};
            }
            if (t == 0) *reinterpret_cast<float2*>(state + WIDTH) = {row_max[h], row_sum[h]};
        }
    }
}

// Merges each token's split-KV states into the next matmul's input. A warp takes a head, and the grid is
// [tokens, heads / 4].
template <int WIDTH>
__device__ void merge_attention_states(half* x, float* x_scales, const float* states, const StepCounts* counts,
                                       const Token* tokens, int heads, int rotated) {
    const int head = blockIdx.y * PAGED_WARPS + threadIdx.x / 32;
    if (int(blockIdx.x) >= counts->tokens || head >= heads) return;
    const Token token = tokens[blockIdx.x];
    const auto state = [&](int i) { return states + (size_t(token.first_state + i) * heads + head) * STATE_FLOATS<WIDTH>; };
    float row_max = -1e30f;
    for (int i = threadIdx.x % 32; i < token.states; i += 32) row_max = fmaxf(row_max, state(i)[WIDTH]);
    row_max = warp_reduce<Max>(row_max);
    Head<WIDTH> output = {};
    float row_sum = 0.0f;
#pragma unroll 4
    for (int i = 0; i < token.states; i++) {
        const float weight = exp2f(state(i)[WIDTH] - row_max);
        row_sum += weight * state(i)[WIDTH + 1];
#pragma unroll
        for (int j = 0; j < output.COUNT; j++) output.values[j] += weight * state(i)[32 * j + threadIdx.x % 32];
    }
    if (rotated) output.hadamard();
    output.store([&](int column, float value) {
        x[activation_index(blockIdx.x, head * WIDTH + column, gridDim.x)] = half(value / row_sum);
    });
    if (head * WIDTH % TILE_COLUMNS == 0 && threadIdx.x % 32 == 0) {
        x_scales[scale_index(blockIdx.x, head * WIDTH, gridDim.x)] = 1.0f;
    }
}

ATTENTION_KERNELS(paged_attention, PAGED_THREADS, 2)

#define MERGE_ATTENTION_STATES(WIDTH)                                                                               \
    BOUNDED_KERNEL(merge_attention_states_##WIDTH, PAGED_THREADS, 4, half* x, float* x_scales, const float* states, \
                   const StepCounts* counts, const Token* tokens, int heads, int rotated) {                         \
        merge_attention_states<WIDTH>(x, x_scales, states, counts, tokens, heads, rotated);                         \
    }
MERGE_ATTENTION_STATES(64)
MERGE_ATTENTION_STATES(128)
