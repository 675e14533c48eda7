// Prepares the operands of the dense matmuls. A block takes one row.
#pragma once
#include "../rows.cuh"
#include "operands.cuh"

// Folds a layer norm's scale, shift and centring into one output's weights and bias, in place.
KERNEL(fold_norm, half* weights, float* bias, const float* scale, const float* shift, int width) {
    weights += size_t(blockIdx.x) * width;
    float mean = 0.0f;
    float shifted = 0.0f;
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
        mean += float(weights[i]) * scale[i];
        shifted += float(weights[i]) * shift[i];
    }
    mean = block_reduce<Sum, ROW_THREADS>(mean) / width;
    shifted = block_reduce<Sum, ROW_THREADS>(shifted);
    // Weights that sum to zero cancel the input's mean, so the input needs no centring.
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) weights[i] = half(float(weights[i]) * scale[i] - mean);
    if (threadIdx.x == 0) bias[blockIdx.x] += shifted;
}

// These constants must match `src/w8a8.rs`, which describes the scheme.
constexpr int HADAMARD_GROUP = 128;
constexpr int MAX_QUANTIZED_WIDTH = 5120;

// The Hadamard transform of a group, of which each of 16 neighbouring lanes holds 8 neighbouring values.
__device__ inline void rotate_group(float (&values)[8]) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i & distance) continue;
            const float other = values[i + distance];
            values[i + distance] = values[i] - other;
            values[i] += other;
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int distance = 1; distance < HADAMARD_GROUP / 8; distance *= 2) {
            const float other = __shfl_xor_sync(~0u, values[i], distance);
            values[i] = threadIdx.x & distance ? other - values[i] : values[i] + other;
        }
        values[i] *= rsqrtf(float(HADAMARD_GROUP));
    }
}

// Quantises a row for W8A8: a layer norm if `scale` is given, the Hadamard transform, then int8 with one scale for the
// row. The row stays in registers throughout.
BOUNDED_KERNEL(quantize_rows, ROW_THREADS, 4, uint2* output, float* row_scales, const uint4* input, const float* scale,
               const float* shift, int width, float epsilon) {
    constexpr int PASSES = MAX_QUANTIZED_WIDTH / 8 / ROW_THREADS;
    const int chunks = width / 8;
    input += size_t(blockIdx.x) * chunks;
    output += size_t(blockIdx.x) * chunks;

    float values[PASSES][8];
    float2 moments = {};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int chunk = pass * ROW_THREADS + threadIdx.x;
        if (chunk / 32 * 32 >= chunks) break;
        const uint4 halves = chunk < chunks ? input[chunk] : uint4{};
        add_moments(moments, halves);
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[pass][i] = i % 2 ? high_half(word_of(halves, i / 2)) : low_half(word_of(halves, i / 2));
    }
    // A NaN or infinite input makes the sum of squares non-finite, and the row's scale carries that to the output.
    const float mean_square = block_reduce<Sum, ROW_THREADS>(moments.y) / width;
    const float mean = scale ? block_reduce<Sum, ROW_THREADS>(moments.x) / width : 0.0f;
    const float factor = rsqrtf(fmaxf(mean_square - mean * mean, 0.0f) + epsilon);

    float max_abs = 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int chunk = pass * ROW_THREADS + threadIdx.x;
        if (chunk / 32 * 32 >= chunks) break;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (scale && chunk < chunks)
                values[pass][i] = (values[pass][i] - mean) * factor * scale[8 * chunk + i] + shift[8 * chunk + i];
        }
        rotate_group(values[pass]);
#pragma unroll
        for (int i = 0; i < 8; i++) max_abs = fmaxf(max_abs, fabsf(values[pass][i]));
    }
    max_abs = block_reduce<Max, ROW_THREADS>(max_abs);
    if (threadIdx.x == 0) row_scales[blockIdx.x] = max_abs / 127.0f + 0.0f * mean_square;

    const float to_steps = max_abs > 0.0f ? 127.0f / max_abs : 0.0f;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int chunk = pass * ROW_THREADS + threadIdx.x;
        if (chunk >= chunks) break;
        uint32_t words[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) words[i / 4] |= (__float2int_rn(values[pass][i] * to_steps) & 255u) << 8 * (i % 4);
        output[chunk] = {words[0], words[1]};
    }
}
