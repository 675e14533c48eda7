// The kernels that run between the fused step's matmuls. Each adds up the split-K partial sums of the matmul before it,
// and writes what the next kernel reads. `shards` has the first column and the width of each projection within those
// sums.
#pragma once
#include "../kv_cache.cuh"
#include "step.cuh"

constexpr int FUSED_ROW_THREADS = 512;

__device__ inline float absmax_of(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }
__device__ inline float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4& four_at(float* first) { return *reinterpret_cast<float4*>(first); }

// Writes a token's row of a matmul's input. The row is divided by the power of two that brings its absmax near 1024,
// because Qwen3's activations exceed the range of f16. `factor` is folded into the token's scale instead of the values.
template <typename Load>
__device__ void store_activations(half* x, float* x_scales, int width, float thread_max_abs, float factor, Load load) {
    const float max_abs = block_reduce<Max, FUSED_ROW_THREADS>(thread_max_abs);
    const float exponent = ceilf(log2f(fmaxf(max_abs, 1e-20f))) - 10.0f;
    const float down = exp2f(-exponent);
    for (int column = 4 * threadIdx.x; column < width; column += 4 * FUSED_ROW_THREADS) {
        const float4 v = load(column);
        *reinterpret_cast<uint2*>(x + activation_index(blockIdx.x, column, width)) =
            {pack_halves(v.x * down, v.y * down), pack_halves(v.z * down, v.w * down)};
    }
    if (threadIdx.x == 0) x_scales[blockIdx.x] = factor / down;
}

// Adds the split-K partial sums to the residual stream (`splits` may be 0), then writes x = rms_norm(residual). A block
// takes a row of x. `selected`, if not null, maps each row to its token.
BOUNDED_KERNEL(add_rms_norm, FUSED_ROW_THREADS, 2, half* x, float* x_scales, float* residual, const float* sums,
               const int* row_count, const int* selected, const float* weight, int width, int splits, float epsilon) {
    if (int(blockIdx.x) >= *row_count) return;
    const size_t token = selected ? selected[blockIdx.x] : blockIdx.x;
    residual += token * width;
    const auto weighted = [&](int column, float4 v) { return times(v, *reinterpret_cast<const float4*>(weight + column)); };
    float squares = 0.0f;
    float max_abs = 0.0f;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * FUSED_ROW_THREADS) {
        const float4 v = add_splits(four_at(residual + column), sums + token * splits * width + column, splits, width);
        four_at(residual + column) = v;
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        max_abs = fmaxf(max_abs, absmax_of(weighted(column, v)));
    }
    const float factor = rsqrtf(block_reduce<Sum, FUSED_ROW_THREADS>(squares) / width + epsilon);
    store_activations(x, x_scales, width, max_abs, factor, [&](int column) { return weighted(column, four_at(residual + column)); });
}

// x = silu(gate) * up. A block takes a token, and keeps the f32 result in the gate's memory until the row's absmax is
// known.
BOUNDED_KERNEL(silu_and_mul, FUSED_ROW_THREADS, 2, half* x, float* x_scales, float* sums, const StepCounts* counts,
               const uint2* shards, int sums_width, int splits) {
    if (int(blockIdx.x) >= counts->tokens) return;
    const int width = shards[0].y;
    float* gate = sums + size_t(blockIdx.x) * splits * sums_width + shards[0].x;
    const float* up = sums + size_t(blockIdx.x) * splits * sums_width + shards[1].x;
    const auto silu = [](float value) { return value / (1.0f + expf(-value)); };
    float max_abs = 0.0f;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * FUSED_ROW_THREADS) {
        const float4 a = add_splits({}, gate + column, splits, sums_width);
        const float4 v = times({silu(a.x), silu(a.y), silu(a.z), silu(a.w)}, add_splits({}, up + column, splits, sums_width));
        four_at(gate + column) = v;
        max_abs = fmaxf(max_abs, absmax_of(v));
    }
    store_activations(x, x_scales, width, max_abs, 1.0f, [&](int column) { return four_at(gate + column); });
}

constexpr int ROPE_THREADS = 128;

// The RMS norm of each query and key head, if there are weights for it, then RoPE. Keys and values go into the cache.
// A warp takes a head, and the grid is [tokens, (heads + 2 * kv_heads) / 4]. `angles` are cosines, then sines.
template <int WIDTH>
__device__ void rope_and_cache(half* queries, void* cache, half* scales, const float* sums, const StepCounts* counts,
                               const Token* tokens, const uint2* shards, const float* angles, const float* query_norm,
                               const float* key_norm, int sums_width, int splits, int heads, int kv_heads,
                               int cache_rows, float epsilon) {
    enum { QUERY, KEY, VALUE };
    const int index = blockIdx.y * (ROPE_THREADS / 32) + threadIdx.x / 32;
    if (int(blockIdx.x) >= counts->tokens || index >= heads + 2 * kv_heads) return;
    const int kind = index < heads ? QUERY : index < heads + kv_heads ? KEY : VALUE;
    const int number = kind == QUERY ? index : (index - heads) % kv_heads;
    sums += size_t(blockIdx.x) * splits * sums_width + shards[kind].x + number * WIDTH;
    auto head = Head<WIDTH>::load([&](int column) { return sum_splits(sums + column, splits, sums_width); });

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
            const float* angle = angles + size_t(blockIdx.x) * WIDTH + 32 * i + lane;
            const float a = head.values[i];
            const float b = head.values[i + head.COUNT / 2];
            head.values[i] = a * angle[0] - b * angle[WIDTH / 2];
            head.values[i + head.COUNT / 2] = b * angle[0] + a * angle[WIDTH / 2];
        }
    }
    if (scales) head.hadamard();
    if (kind == QUERY) {
        half* to = queries + (size_t(blockIdx.x) * heads + number) * WIDTH;
        head.store([&](int column, float value) { to[column] = half(value * (1.44269504f * rsqrtf(float(WIDTH)))); });
    } else {
        store_head(cache, scales, (size_t(index - heads) * cache_rows + tokens[blockIdx.x].cache_row) * WIDTH, head);
    }
}

#define ROPE_AND_CACHE(WIDTH)                                                                                          \
    BOUNDED_KERNEL(rope_and_cache_##WIDTH, ROPE_THREADS, 4, half* queries, void* cache, half* scales,                  \
                   const float* sums, const StepCounts* counts, const Token* tokens, const uint2* shards,              \
                   const float* angles, const float* query_norm, const float* key_norm, int sums_width, int splits,    \
                   int heads, int kv_heads, int cache_rows, float epsilon) {                                           \
        rope_and_cache<WIDTH>(queries, cache, scales, sums, counts, tokens, shards, angles, query_norm, key_norm,      \
                              sums_width, splits, heads, kv_heads, cache_rows, epsilon);                               \
    }
ROPE_AND_CACHE(64)
ROPE_AND_CACHE(128)
