// Attention on tensor cores with a running softmax. Scores stay in registers.
//
// A block takes 64 query rows of one sequence against one key head, 16 for each warp. A row is a token
// and one of the `group` query heads that share that key head. Keys pass through shared memory 64 at a time.
//
// A decode step has too few rows to fill a card. Each block then takes one of `splits` parts of the keys, and leaves
// its sums, peak and total in `parts`, as [token, head, all_parts, WIDTH + 2], for `join_parts`. A launch fills them
// from `first_part` on, so that a shared prefix can be a launch of its own. A span with no keys leaves empty parts.
#pragma once

constexpr int BLOCK_TOKENS = 16;
constexpr int BLOCK_ROWS = 64;
constexpr int TILE_KEYS = 64;
constexpr int ATTENTION_THREADS = 128;

// `batch`, as Spans uploads it: these for each sequence, each token's cache row, then the block table.
struct Span {
    int first_query, queries, keys, first_key, paged;
};

template <int WIDTH, typename T>
__device__ void attend(T* output, const T* queries, const half* kv, const int* batch, int tokens, int query_stride,
                       int group, int first_key, int first_value, int head_stride, int row_stride, int causal,
                       float* parts, int splits, int first_part, int all_parts) {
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
    kv += size_t(blockIdx.y) * head_stride;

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
    // The peak starts finite, because a row may see none of a split's keys.
    float sums[WIDTH / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, total[2] = {};
    const int split = blockIdx.x % splits, split_keys = ((block_keys - 1) / (splits * TILE_KEYS) + 1) * TILE_KEYS;
    for (int tile = split * split_keys; tile < min(block_keys, (split + 1) * split_keys); tile += TILE_KEYS) {
        __syncthreads();
#pragma unroll
        for (int pass = 0; pass < TILE_KEYS * WIDTH / 8 / ATTENTION_THREADS; pass++) {
            const int piece = pass * ATTENTION_THREADS + threadIdx.x;
            const int key = piece / (WIDTH / 8), depth = piece % (WIDTH / 8) * 8;
            const int position = min(tile + key, block_keys - 1);
            const int row = span.paged ? table[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
                                       : span.first_key + position;
            const half* from = kv + size_t(row) * row_stride + depth;
            *reinterpret_cast<uint4*>(&keys[key][depth]) = *reinterpret_cast<const uint4*>(from + first_key);
            *reinterpret_cast<uint4*>(&values[key][depth]) = *reinterpret_cast<const uint4*>(from + first_value);
        }
        __syncthreads();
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
            float top = peak[h];
#pragma unroll
            for (int i = 0; i < TILE_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * h + i % 2];
                score = tile + i / 2 * 8 + 2 * t + i % 2 < visible[h] ? score * to_log2 : -INFINITY;
                top = fmaxf(top, score);
            }
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
            const float shrink = exp2f(peak[h] - top);
            peak[h] = top;
            total[h] *= shrink;
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d++) {
                sums[d][2 * h] *= shrink;
                sums[d][2 * h + 1] *= shrink;
            }
#pragma unroll
            for (int k = 0; k < TILE_KEYS / 8; k++) {
                const float low = exp2f(scores[k][2 * h] - top), high = exp2f(scores[k][2 * h + 1] - top);
                total[h] += low + high;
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
        total[h] += __shfl_xor_sync(~0u, total[h], 1);
        total[h] += __shfl_xor_sync(~0u, total[h], 2);
        if (warp_row + g + 8 * h >= rows) continue;
        if (parts) {
            const size_t head = size_t(token[h]) * gridDim.y * group + column[h] / WIDTH;
            float* part = parts + (head * all_parts + first_part + split) * (WIDTH + 2);
#pragma unroll
            for (int i = 0; i < WIDTH / 4; i++) part[i / 2 * 8 + 2 * t + i % 2] = sums[i / 2][2 * h + i % 2];
            if (t == 0) part[WIDTH] = peak[h], part[WIDTH + 1] = total[h];
            continue;
        }
        T* to = output + size_t(token[h]) * gridDim.y * group * WIDTH + column[h];
        const float factor = 1.0f / total[h];
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) {
            to[8 * d] = T(sums[d][2 * h] * factor);
            to[8 * d + 1] = T(sums[d][2 * h + 1] * factor);
        }
    }
}

#define ATTENTION(name, WIDTH, T)                                                                                  \
    KERNEL(name, T* output, const T* queries, const half* kv, const int* batch, int tokens, int query_stride,      \
           int group, int first_key, int first_value, int head_stride, int row_stride, int causal, float* parts,   \
           int splits, int first_part, int all_parts) {                                                            \
        attend<WIDTH>(output, queries, kv, batch, tokens, query_stride, group, first_key, first_value, head_stride, \
                      row_stride, causal, parts, splits, first_part, all_parts);                                   \
    }
ATTENTION(attention_32_f16, 32, half)
ATTENTION(attention_64_f16, 64, half)
ATTENTION(attention_128_f16, 128, half)
ATTENTION(attention_32_f32, 32, float)
ATTENTION(attention_64_f32, 64, float)
ATTENTION(attention_128_f32, 128, float)

// A block for each head of each token, and a thread for each of its values.
template <typename T>
__device__ void join_head(T* output, const float* parts, int splits, int width) {
    parts += size_t(blockIdx.x) * splits * (width + 2);
    float peak = -1e30f, sum = 0.0f, total = 0.0f;
    for (int split = 0; split < splits; split++) peak = fmaxf(peak, parts[split * (width + 2) + width]);
    for (int split = 0; split < splits; split++, parts += width + 2) {
        const float shrink = exp2f(parts[width] - peak);
        sum += shrink * parts[threadIdx.x];
        total += shrink * parts[width + 1];
    }
    output[size_t(blockIdx.x) * width + threadIdx.x] = T(sum / total);
}

#define JOIN(name, T) \
    KERNEL(name, T* output, const float* parts, int splits, int width) { join_head(output, parts, splits, width); }
JOIN(join_parts_f16, half)
JOIN(join_parts_f32, float)

// A block for each token copies its key and value into the cache.
template <typename T>
__device__ void append_token(half* cache, const T* keys, const T* values, const int* batch, int spans, int stride,
                             int heads, int width, int first_value, int head_stride) {
    const size_t from = size_t(blockIdx.x) * stride, row = batch[5 * spans + blockIdx.x];
    for (int i = threadIdx.x; i < heads * width; i += ATTENTION_THREADS) {
        half* to = cache + size_t(i / width) * head_stride + row * width + i % width;
        to[0] = half(keys[from + i]);
        to[first_value] = half(values[from + i]);
    }
}

#define APPEND(name, T)                                                                                        \
    KERNEL(name, half* cache, const T* keys, const T* values, const int* batch, int spans, int stride, int heads, \
           int width, int first_value, int head_stride) {                                                      \
        append_token(cache, keys, values, batch, spans, stride, heads, width, first_value, head_stride);       \
    }
APPEND(append_f16, half)
APPEND(append_f32, float)
