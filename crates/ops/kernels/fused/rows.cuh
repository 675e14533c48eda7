// The kernels that run between the fused step's matmuls. Each reads the output of the matmul before it, and writes what
// the next kernel reads.
#pragma once
#include "projected.cuh"

// In the next two kernels a warp takes 256 columns of one row, and the grid is [rows / 8, width / 256].
__device__ inline int reader_row() { return blockIdx.x * TILE_TOKENS + threadIdx.x / 32; }
__device__ inline int reader_rows() { return gridDim.x * TILE_TOKENS; }
__device__ inline int reader_column() { return blockIdx.y * TILE_COLUMNS + threadIdx.x % 32 * 8; }

// Adds a matmul's output to the residual stream, unless `splits` is 0, and then writes x = residual * weight with the
// sums of squares that finish the RMS norm. `selected`, if not null, maps each row of x to its token.
BOUNDED_KERNEL(add_rms_norm, READER_THREADS, 2, half* x, float* x_scales, float* x_squares, float* residual,
               const int* row_count, const int* selected, const float* weight, PROJECTED_PARAMETERS) {
    const int row = reader_row();
    if (row >= *row_count) return;
    const int token = selected ? selected[row] : row;
    const int column = reader_column();
    const int width = gridDim.y * TILE_COLUMNS;
    float4* own = reinterpret_cast<float4*>(residual + size_t(token) * width + column);
    float values[8] = {own[0].x, own[0].y, own[0].z, own[0].w, own[1].x, own[1].y, own[1].z, own[1].w};
    if (splits > 0) PROJECTED.add_eight(values, token, 0, column);
    own[0] = {values[0], values[1], values[2], values[3]};
    own[1] = {values[4], values[5], values[6], values[7]};

    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        squares += values[i] * values[i];
        values[i] *= __ldg(weight + column + i);
    }
    squares = warp_reduce<Sum>(squares);
    if (threadIdx.x % 32 == 0) x_squares[scale_index(row, column, reader_rows())] = squares;
    store_activations(x, x_scales, row, column, reader_rows(), values);
}

// x = silu(gate) * up
BOUNDED_KERNEL(silu_and_mul, READER_THREADS, 2, half* x, float* x_scales, const StepCounts* counts, PROJECTED_PARAMETERS) {
    const int token = reader_row();
    if (token >= counts->tokens) return;
    float gate[8] = {};
    float up[8] = {};
    PROJECTED.add_eight(gate, token, 0, reader_column());
    PROJECTED.add_eight(up, token, 1, reader_column());
#pragma unroll
    for (int i = 0; i < 8; i++) up[i] *= __fdividef(gate[i], 1.0f + __expf(-gate[i]));
    store_activations(x, x_scales, token, reader_column(), reader_rows(), up);
}

// The RMS norm of each query and key head, if there are weights for it, then RoPE. Keys and values go into the cache.
// A warp takes one head of one token, and the grid is [tokens / 8, heads + 2 * kv_heads]. `angles` are cosines, then
// sines.
template <int WIDTH>
__device__ void rope_and_cache(half* queries, void* cache, half* scales, const StepCounts* counts, const float* angles,
                               const float* query_norm, const float* key_norm, int heads, int kv_heads, int cache_rows,
                               float epsilon, const Projected& qkv) {
    enum { QUERY, KEY, VALUE };
    const int token = reader_row();
    if (token >= counts->tokens) return;
    const int index = blockIdx.y;
    const int kind = index < heads ? QUERY : index < heads + kv_heads ? KEY : VALUE;
    const int number = kind == QUERY ? index : (index - heads) % kv_heads;
    auto head = qkv.head<WIDTH>(token, kind, number);

    const int lane = threadIdx.x % 32;
    if (const float* norm = kind == QUERY ? query_norm : kind == KEY ? key_norm : nullptr) {
        float squares = 0.0f;
#pragma unroll
        for (int i = 0; i < head.COUNT; i++) squares += head.values[i] * head.values[i];
        const float factor = rsqrtf(warp_reduce<Sum>(squares) / WIDTH + epsilon);
#pragma unroll
        for (int i = 0; i < head.COUNT; i++) head.values[i] *= factor * norm[32 * i + lane];
    }
    if (kind != VALUE) {
#pragma unroll
        for (int i = 0; i < head.COUNT / 2; i++) {
            const float* angle = angles + size_t(token) * WIDTH + 32 * i + lane;
            const float a = head.values[i];
            const float b = head.values[i + head.COUNT / 2];
            head.values[i] = a * angle[0] - b * angle[WIDTH / 2];
            head.values[i + head.COUNT / 2] = b * angle[0] + a * angle[WIDTH / 2];
        }
    }
    if (scales) head.hadamard();
    if (kind == QUERY) {
        half* to = queries + (size_t(token) * heads + number) * WIDTH;
        head.store([&](int column, float value) { to[column] = half(value * (1.44269504f * rsqrtf(float(WIDTH)))); });
    } else {
        store_head(cache, scales, (size_t(index - heads) * cache_rows + qkv.tokens[token].cache_row) * WIDTH, head);
    }
}

#define ROPE_AND_CACHE(WIDTH)                                                                                          \
    BOUNDED_KERNEL(rope_and_cache_##WIDTH, READER_THREADS, 2, half* queries, void* cache, half* scales,                \
                   const StepCounts* counts, const float* angles, const float* query_norm, const float* key_norm,      \
                   int heads, int kv_heads, int cache_rows, float epsilon, PROJECTED_PARAMETERS) {                     \
        rope_and_cache<WIDTH>(queries, cache, scales, counts, angles, query_norm, key_norm, heads, kv_heads,           \
                              cache_rows, epsilon, PROJECTED);                                                         \
    }
ROPE_AND_CACHE(64)
ROPE_AND_CACHE(128)
