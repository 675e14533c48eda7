// Attention on tensor cores with an online softmax. Scores stay in registers.
//
// A block takes 64 query rows of one sequence against one key head, 16 for each warp. A row is a token
// and one of the `group` query heads that share that key head. Keys pass through shared memory in tiles.
//
// A decode step has too few rows to fill a card. With split-KV, each block takes one of `splits` ranges of the keys,
// and writes its weighted sum of values, row max and row sum in `split_states`, as [token, head, all_parts, WIDTH + 2],
// for `merge_splits`. A launch fills them from `first_split` on, so that a shared prefix can be a launch of its own. A
// span with no keys leaves empty parts.
#pragma once
#include "kv_cache.cuh"

constexpr int BLOCK_ROWS = 64;
constexpr int ATTENTION_THREADS = 128;

// `batch` is laid out as `Spans::words` writes it: a Span for each sequence, each token's cache row, then the block
// table.
struct Span {
    int first_query, queries, keys, first_key, paged;
};

// With PREFETCH, the next tile is loaded into registers while this one is computed.
template <int WIDTH, typename Values, bool PREFETCH, typename T>
__device__ void attend(T* output, const T* queries, const void* kv, const half* scales, const int* batch, int tokens,
                       int query_stride, int group, int first_key, int first_value, int head_stride, int row_stride,
                       int causal, float* split_states, int splits, int first_split, int total_splits) {
    // A tile takes 18 KiB at most, so that three blocks fit in a T4's shared memory.
    constexpr int TILE_KEYS = WIDTH > 64 ? 32 : 64;
    // Rows are 8 values longer than they need be, so that ldmatrix meets no bank conflict.
    __shared__ __align__(16) half keys[TILE_KEYS][WIDTH + 8], values[TILE_KEYS][WIDTH + 8];

    const Span span = reinterpret_cast<const Span*>(batch)[blockIdx.z];
    const int* table = batch + 5 * gridDim.z + tokens + span.first_key;
    const int rows = span.queries * group, block_row = blockIdx.x / splits * BLOCK_ROWS;
    if (block_row >= rows) return;
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int warp_row = block_row + threadIdx.x / 32 * 16;
    const int earlier = span.keys - span.queries;
    const int block_keys = causal ? earlier + (min(block_row + BLOCK_ROWS, rows) - 1) / group + 1 : span.keys;

    // Index h picks row g or row g + 8. A row past the end repeats the last one, and is not stored.
    uint32_t query[WIDTH / 8][2];
    int token[2], column[2], visible[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int row = min(warp_row + g + 8 * h, rows - 1);
        token[h] = span.first_query + row / group;
        column[h] = (blockIdx.y * group + row % group) * WIDTH + 2 * t;
        visible[h] = causal ? earlier + row / group + 1 : span.keys;
        const T* from = queries + size_t(token[h]) * query_stride + column[h];
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) query[d][h] = pack_halves(float(from[8 * d]), float(from[8 * d + 1]));
    }

    const float to_log2 = 1.44269504f * rsqrtf(float(WIDTH));
    // The row max starts finite, because a row may see none of a split's keys.
    float sums[WIDTH / 8][4] = {}, row_max[2] = {-1e30f, -1e30f}, row_sum[2] = {};
    const int split = blockIdx.x % splits, split_keys = ((block_keys - 1) / (splits * TILE_KEYS) + 1) * TILE_KEYS;
    const int end_key = min(block_keys, (split + 1) * split_keys);

    constexpr int PASSES = TILE_KEYS * WIDTH / 8 / ATTENTION_THREADS;
    constexpr int PASS_KEYS = TILE_KEYS / PASSES;
    const int load_key = threadIdx.x / (WIDTH / 8);
    const int load_depth = threadIdx.x % (WIDTH / 8) * 8;
    Values next_keys[PASSES], next_values[PASSES];
    const auto load_tile = [&](int tile) {
        if (tile >= end_key) return;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int position = min(tile + pass * PASS_KEYS + load_key, block_keys - 1);
            const int row = span.paged ? table[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
                                       : span.first_key + position;
            const size_t from = size_t(blockIdx.y) * head_stride + size_t(row) * row_stride + load_depth;
            next_keys[pass] = Values::load(kv, scales, from + first_key);
            next_values[pass] = Values::load(kv, scales, from + first_value);
        }
    };

    if (PREFETCH) load_tile(split * split_keys);
    for (int tile = split * split_keys; tile < end_key; tile += TILE_KEYS) {
        __syncthreads();
        if (!PREFETCH) load_tile(tile);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            *reinterpret_cast<uint4*>(&keys[pass * PASS_KEYS + load_key][load_depth]) = next_keys[pass].to_halves();
            *reinterpret_cast<uint4*>(&values[pass * PASS_KEYS + load_key][load_depth]) = next_values[pass].to_halves();
        }
        __syncthreads();
        if (PREFETCH) load_tile(tile + TILE_KEYS);
        if (warp_row >= rows) continue;

        float scores[TILE_KEYS / 8][4] = {};
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 8; k++) {
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d += 4) {
                uint32_t b[4];
                load_matrices<false>(b, &keys[8 * k + lane % 8][8 * (d + lane / 8)]);
#pragma unroll
                for (int i = 0; i < 4; i++) mma_16x8x8(scores[k], query[d + i], b[i]);
            }
        }

        uint32_t weights[TILE_KEYS / 8][2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = row_max[h];
#pragma unroll
            for (int i = 0; i < TILE_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = tile + i / 2 * 8 + 2 * t + i % 2 < visible[h] ? score * to_log2 : -INFINITY;
                top = fmaxf(top, score);
            }
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
            const float rescale = exp2f(row_max[h] - top);
            row_max[h] = top;
            row_sum[h] *= rescale;
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d++) {
                sums[d][2 * h] *= rescale;
                sums[d][2 * h + 1] *= rescale;
            }
#pragma unroll
            for (int k = 0; k < TILE_KEYS / 8; k++) {
                const float low = exp2f(scores[k][2 * h] - top), high = exp2f(scores[k][2 * h + 1] - top);
                row_sum[h] += low + high;
                weights[k][h] = pack_halves(low, high);
            }
        }

#pragma unroll
        for (int k = 0; k < TILE_KEYS / 8; k++) {
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d += 4) {
                uint32_t b[4];
                load_matrices<true>(b, &values[8 * k + lane % 8][8 * (d + lane / 8)]);
#pragma unroll
                for (int i = 0; i < 4; i++) mma_16x8x8(sums[d + i], weights[k], b[i]);
            }
        }
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
        row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 1);
        row_sum[h] += __shfl_xor_sync(~0u, row_sum[h], 2);
        if (warp_row + g + 8 * h >= rows) continue;
        if (split_states) {
            const size_t head = size_t(token[h]) * gridDim.y * group + column[h] / WIDTH;
            float* part = split_states + (head * total_splits + first_split + split) * (WIDTH + 2);
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) part[i / 2 * 8 + 2 * t + i % 2] = sums[i / 2][2 * h + i % 2];
            if (t == 0) part[WIDTH] = row_max[h], part[WIDTH + 1] = row_sum[h];
            continue;
        }
        T* to = output + size_t(token[h]) * gridDim.y * group * WIDTH + column[h];
        const float factor = 1.0f / row_sum[h];
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) {
            to[8 * d] = T(sums[d][2 * h] * factor);
            to[8 * d + 1] = T(sums[d][2 * h + 1] * factor);
        }
    }
}

#define ATTENTION(name, WIDTH, T, Values, PREFETCH)                                                                  \
    KERNEL(name, T* output, const T* queries, const void* kv, const half* scales, const int* batch, int tokens,      \
           int query_stride, int group, int first_key, int first_value, int head_stride, int row_stride, int causal, \
           float* split_states, int splits, int first_split, int total_splits) {                                     \
        attend<WIDTH, Values, PREFETCH>(output, queries, kv, scales, batch, tokens, query_stride, group, first_key,  \
                                        first_value, head_stride, row_stride, causal, split_states, splits,          \
                                        first_split, total_splits);                                                  \
    }
#define ATTENTIONS(WIDTH)                                                     \
    ATTENTION(attention_##WIDTH##_f16_f16, WIDTH, half, F16Values, false)     \
    ATTENTION(attention_##WIDTH##_f16_prefetch, WIDTH, half, F16Values, true) \
    ATTENTION(attention_##WIDTH##_f32_f16, WIDTH, float, F16Values, false)    \
    ATTENTION(attention_##WIDTH##_f32_int8, WIDTH, float, Int8Values, false)
ATTENTIONS(32)
ATTENTIONS(64)
ATTENTIONS(128)

// Merges the split-KV states of one head of one token. The block has a thread for each of the head's values.
template <typename T>
__device__ void merge_head(T* output, const float* split_states, int splits, int width) {
    split_states += size_t(blockIdx.x) * splits * (width + 2);
    float row_max = -1e30f, sum = 0.0f, row_sum = 0.0f;
    for (int split = 0; split < splits; split++) row_max = fmaxf(row_max, split_states[split * (width + 2) + width]);
    for (int split = 0; split < splits; split++, split_states += width + 2) {
        const float rescale = exp2f(split_states[width] - row_max);
        sum += rescale * split_states[threadIdx.x];
        row_sum += rescale * split_states[width + 1];
    }
    output[size_t(blockIdx.x) * width + threadIdx.x] = T(sum / row_sum);
}

#define MERGE(name, T)                                                          \
    KERNEL(name, T* output, const float* split_states, int splits, int width) { \
        merge_head(output, split_states, splits, width);                        \
    }
MERGE(merge_splits_f16, half)
MERGE(merge_splits_f32, float)

// A warp copies one head of a token's key and value into the cache. The grid is [tokens, heads].
template <typename T>
__device__ void append_head(void* cache, half* scales, const T* keys, const T* values, const int* batch, int spans,
                            int stride, int width, int first_value, int head_stride) {
    const size_t from = size_t(blockIdx.x) * stride + blockIdx.y * width;
    const size_t to = size_t(blockIdx.y) * head_stride + size_t(batch[5 * spans + blockIdx.x]) * width;
    for (int first = 0; first < width; first += 32) {
        const auto part = [&](const T* all) {
            return Head<32>::load([&](int column) { return float(all[from + first + column]); });
        };
        store_head(cache, scales, to + first, part(keys));
        store_head(cache, scales, to + first + first_value, part(values));
    }
}

#define APPEND(name, T)                                                                                              \
    KERNEL(name, void* cache, half* scales, const T* keys, const T* values, const int* batch, int spans, int stride, \
           int width, int first_value, int head_stride) {                                                            \
        append_head(cache, scales, keys, values, batch, spans, stride, width, first_value, head_stride);             \
    }
APPEND(append_f16, half)
APPEND(append_f32, float)
