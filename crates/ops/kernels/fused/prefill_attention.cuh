// Attention for tiles of many tokens: a prompt's, or those of many replies over a prefix that they share.
//
// A block takes a tile of up to four warps' tokens, and dequantises its keys and values once for all of them.
// `paged_attention` takes the tiles that are too small to fill most of a block.
#pragma once
#include "../flash.cuh"
#include "attention_tile.cuh"

// The grid is [tiles, KV heads].
template <int WIDTH, typename Values>
__device__ void prefill_attention(float* states, const half* queries, const void* cache, const half* scales,
                                  const StepCounts* counts, const Token* tokens, const AttentionTile* tiles, int group,
                                  int cache_rows) {
    __shared__ KeyTile<WIDTH> keys;
    const int g = threadIdx.x % 32 / 4;
    const int heads = gridDim.y * group;
    const int warp_token = threadIdx.x / 32 * (16 / group);
    const size_t first_key = size_t(blockIdx.y) * cache_rows * WIDTH;
    const size_t first_value = size_t(gridDim.y + blockIdx.y) * cache_rows * WIDTH;
    for (int index = blockIdx.x; index < counts->prefill_tiles; index += gridDim.x) {
        const AttentionTile tile = tiles[index];
        const int* table = reinterpret_cast<const int*>(counts) + tile.block_table;
        const int warp_tokens = min(tile.tokens - warp_token, 16 / group);
        // A row past the warp's tokens repeats the last one, and is not stored.
        const auto token_of = [&](int h) { return tile.first_token + warp_token + min((g + 8 * h) / group, warp_tokens - 1); };
        const auto head_of = [&](int h) { return blockIdx.y * group + (g + 8 * h) % group; };
        QueryRows<WIDTH> rows;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            rows.visible[h] = min(tokens[token_of(h)].position + 1, tile.end_key);
            const half* from = queries + (size_t(token_of(h)) * heads + head_of(h)) * WIDTH + threadIdx.x % 4 * 2;
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d++) rows.query[d][h] = *reinterpret_cast<const uint32_t*>(from + 8 * d);
        }
#pragma unroll 1
        for (int start = tile.first_key; start < tile.end_key; start += keys.KEYS) {
            // The rest of the last KV block holds stale data, so the last valid key is read in its place.
            keys.template load<Values>(cache, scales, first_key, first_value, [&](int key) {
                const unsigned position = min(start + key, tile.end_key - 1);
                return (table[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS) * WIDTH;
            });
            if (warp_tokens > 0) rows.attend(keys, start, 1.0f);
        }
        rows.finish();
#pragma unroll
        for (int h = 0; h < 2; h++) {
            if (g + 8 * h >= warp_tokens * group) continue;
            const size_t state = size_t(tokens[token_of(h)].first_state + tile.state) * heads + head_of(h);
            rows.store_state(h, states + state * STATE_FLOATS<WIDTH>);
        }
    }
}

ATTENTION_KERNELS(prefill_attention, FLASH_THREADS, 2)
