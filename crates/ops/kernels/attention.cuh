// The attention of the encoders, of Whisper's decoder and of the LLM's plain path.
//
// A block takes 64 query rows of one sequence against one key head, 16 for each warp. A row is a token
// and one of the `group` query heads that share that key head.
//
// A decode step has too few rows to fill a card. With split-KV, each block takes one of `splits` ranges of the keys,
// and writes its weighted sum of values, row max and row sum in `split_states`, as [token, head, all_parts, WIDTH + 2],
// for `merge_splits`. A launch fills them from `first_split` on, so that a shared prefix can be a launch of its own. A
// span with no keys leaves empty parts.
#pragma once
#include "flash.cuh"

constexpr int BLOCK_ROWS = 64;

// `batch` is laid out as `Spans::words` writes it: a Span for each sequence, each token's cache row, then the block
// table.
struct Span {
    int first_query, queries, keys, first_key, paged;
};

template <int WIDTH, typename Values, typename T>
__device__ void attend(T* output, const T* queries, const void* kv, const half* scales, const int* batch, int tokens,
                       int query_stride, int group, int first_key, int first_value, int head_stride, int row_stride,
                       int causal, float* split_states, int splits, int first_split, int total_splits) {
    __shared__ KeyTile<WIDTH> tile;
    const Span span = reinterpret_cast<const Span*>(batch)[blockIdx.z];
    const int* table = batch + 5 * gridDim.z + tokens + span.first_key;
    const int row_count = span.queries * group, block_row = blockIdx.x / splits * BLOCK_ROWS;
    if (block_row >= row_count) return;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int warp_row = block_row + threadIdx.x / 32 * 16;
    const int earlier = span.keys - span.queries;
    const int block_keys = causal ? earlier + (min(block_row + BLOCK_ROWS, row_count) - 1) / group + 1 : span.keys;

    // A row past the end repeats the last one, and is not stored.
    const auto row_of = [&](int h) { return min(warp_row + g + 8 * h, row_count - 1); };
    const auto token_of = [&](int h) { return size_t(span.first_query + row_of(h) / group); };
    const auto head_of = [&](int h) { return blockIdx.y * group + row_of(h) % group; };
    QueryRows<WIDTH> rows;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        rows.visible[h] = causal ? earlier + row_of(h) / group + 1 : span.keys;
        const T* from = queries + token_of(h) * query_stride + head_of(h) * WIDTH + 2 * t;
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) rows.query[d][h] = pack_halves(float(from[8 * d]), float(from[8 * d + 1]));
    }

    const int split = blockIdx.x % splits, split_keys = ((block_keys - 1) / (splits * tile.KEYS) + 1) * tile.KEYS;
    const int end_key = min(block_keys, (split + 1) * split_keys);
    const size_t head_start = size_t(blockIdx.y) * head_stride;
#pragma unroll 1
    for (int start = split * split_keys; start < end_key; start += tile.KEYS) {
        tile.template load<Values>(kv, scales, head_start + first_key, head_start + first_value, [&](int key) {
            const unsigned position = min(start + key, block_keys - 1);
            const unsigned row = span.paged ? table[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
                                            : span.first_key + position;
            return row * row_stride;
        });
        if (warp_row < row_count) rows.attend(tile, start, 1.44269504f * rsqrtf(float(WIDTH)));
    }

    rows.finish();
#pragma unroll
    for (int h = 0; h < 2; h++) {
        if (warp_row + g + 8 * h >= row_count) continue;
        const size_t head = token_of(h) * gridDim.y * group + head_of(h);
        if (split_states) {
            rows.store_state(h, split_states + (head * total_splits + first_split + split) * (WIDTH + 2));
            continue;
        }
        T* to = output + head * WIDTH + 2 * t;
        const float factor = 1.0f / rows.row_sum[h];
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) to[i / 2 * 8 + i % 2] = T(rows.sums[i / 2][2 * h + i % 2] * factor);
    }
}

#define ATTENTION(name, WIDTH, T, Values)                                                                             \
    KERNEL(name, T* output, const T* queries, const void* kv, const half* scales, const int* batch, int tokens,       \
           int query_stride, int group, int first_key, int first_value, int head_stride, int row_stride, int causal,  \
           float* split_states, int splits, int first_split, int total_splits) {                                      \
        attend<WIDTH, Values>(output, queries, kv, scales, batch, tokens, query_stride, group, first_key, first_value, \
                              head_stride, row_stride, causal, split_states, splits, first_split, total_splits);      \
    }
#define ATTENTIONS(WIDTH)                                           \
    ATTENTION(attention_##WIDTH##_f16_f16, WIDTH, half, F16Values)  \
    ATTENTION(attention_##WIDTH##_f32_f16, WIDTH, float, F16Values) \
    ATTENTION(attention_##WIDTH##_f32_int8, WIDTH, float, Int8Values)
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
