// Attention on tensor cores with an online softmax, for a block of four warps. Keys and values pass through shared
// memory in tiles, so they are loaded and dequantised once for the block's 64 query rows. Scores stay in registers.
#pragma once
#include "kv_cache.cuh"

constexpr int FLASH_THREADS = 128;

template <int WIDTH>
struct __align__(16) KeyTile {
    // A tile takes 18 KiB at most, so that three blocks fit in a T4's shared memory.
    static constexpr int KEYS = WIDTH > 64 ? 32 : 64;
    // Rows are 8 values longer than they need be, so that ldmatrix meets no bank conflict.
    half keys[KEYS][WIDTH + 8];
    half values[KEYS][WIDTH + 8];

    // Every thread of the block must call this. `place(key)` is where that key of the tile starts, counted from
    // `first_key`, and so also where its value starts, counted from `first_value`.
    template <typename Values, typename Place>
    __device__ void load(const void* cache, const half* scales, size_t first_key, size_t first_value, Place place) {
        constexpr int PASS_KEYS = FLASH_THREADS / (WIDTH / 8);
        constexpr int PASSES = KEYS / PASS_KEYS;
        const int key = threadIdx.x / (WIDTH / 8);
        const int depth = threadIdx.x % (WIDTH / 8) * 8;
        __syncthreads();  // Other warps may still be reading the tile before.
        Values loaded[PASSES][2];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const unsigned row = place(pass * PASS_KEYS + key);
            loaded[pass][0] = Values::load(cache, scales, first_key + depth, row, 0);
            loaded[pass][1] = Values::load(cache, scales, first_value + depth, row, 0);
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            *reinterpret_cast<uint4*>(&keys[pass * PASS_KEYS + key][depth]) = loaded[pass][0].to_halves();
            *reinterpret_cast<uint4*>(&values[pass * PASS_KEYS + key][depth]) = loaded[pass][1].to_halves();
        }
        __syncthreads();
    }
};

// One warp's 16 query rows. With g = lane / 4 and t = lane % 4, index h picks row g or row g + 8, and a lane holds
// columns 8d + 2t and 8d + 2t + 1 of the queries and of the sums.
template <int WIDTH>
struct QueryRows {
    uint32_t query[WIDTH / 8][2];
    // A row sees the keys before this position.
    int visible[2];
    float sums[WIDTH / 8][4] = {};
    // In base 2. It starts finite, because a row may see none of a split's keys.
    float row_max[2] = {-1e30f, -1e30f};
    float row_sum[2] = {};

    // Attends to a tile whose first key is at `position`. `to_log2` turns a dot product into a score in base 2.
    __device__ void attend(const KeyTile<WIDTH>& tile, int position, float to_log2) {
        constexpr int KEYS = KeyTile<WIDTH>::KEYS;
        const int lane = threadIdx.x % 32;
        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < KEYS / 8; k++) {
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d += 4) {
                uint32_t b[4];
                load_matrices<false>(b, &tile.keys[8 * k + lane % 8][8 * (d + lane / 8)]);
#pragma unroll
                for (int i = 0; i < 4; i++) mma_16x8x8(scores[k], query[d + i], b[i]);
            }
        }
        // Only the last tiles hide a key from a row.
        if (__any_sync(~0u, position + KEYS > min(visible[0], visible[1]))) {
            const int own = position + lane % 4 * 2;
            const int seen[2] = {visible[0] - own, visible[1] - own};
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++) {
                if (i / 4 * 8 + i % 2 >= seen[i % 4 / 2]) scores[i / 4][i % 4] = -INFINITY;
            }
        }

        uint32_t weights[KEYS / 8][2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = -INFINITY;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, scores[i / 2][2 * h + i % 2]);
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
            top = fmaxf(top * to_log2, row_max[h]);
            const float rescale = fast_exp2(row_max[h] - top);
            row_max[h] = top;
            row_sum[h] *= rescale;
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) sums[i / 2][2 * h + i % 2] *= rescale;
#pragma unroll
            for (int k = 0; k < KEYS / 8; k++) {
                const float low = fast_exp2(fmaf(scores[k][2 * h], to_log2, -top));
                const float high = fast_exp2(fmaf(scores[k][2 * h + 1], to_log2, -top));
                row_sum[h] += low + high;
                weights[k][h] = pack_halves(low, high);
            }
        }

#pragma unroll
        for (int k = 0; k < KEYS / 8; k++) {
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d += 4) {
                uint32_t b[4];
                load_matrices<true>(b, &tile.values[8 * k + lane % 8][8 * (d + lane / 8)]);
#pragma unroll
                for (int i = 0; i < 4; i++) mma_16x8x8(sums[d + i], weights[k], b[i]);
            }
        }
    }

    // After the last tile, adds up each row's sum across the four lanes that share the row.
    __device__ void finish() {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 1);
            row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 2);
        }
    }

    // Writes a row's split-KV state: its weighted sum of values, its max and its sum.
    __device__ void store_state(int h, float* state) const {
        const int t = threadIdx.x % 4;
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) {
            *reinterpret_cast<float2*>(state + 8 * d + 2 * t) = {sums[d][2 * h], sums[d][2 * h + 1]};
        }
        if (t == 0) *reinterpret_cast<float2*>(state + WIDTH) = {row_max[h], row_sum[h]};
    }
};
