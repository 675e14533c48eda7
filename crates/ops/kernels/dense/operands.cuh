// What the dense matmul kernels share: output = gelu(x · weightsᵀ · scales + bias) + residual, each part optional.
//
// x is [rows, depth] and the weights are [columns, depth], with depth counted in chunks of 16 bytes. A chunk has 8
// values of f16 or 16 of int8, and tensor cores take both in the same registers, so the accumulator type alone tells
// them apart.
//
// A layer norm before an f16 matmul costs no pass of its own. `fold_norm` moves its scale, shift and centring into the
// weights and the bias. Only the division by each row's standard deviation remains. The matmul computes that as it
// loads the row, and applies it in the epilogue.
#pragma once
#include "../integers.cuh"
#include "../reduce.cuh"

struct DenseMatmul {
    half* output;
    const uint4* x;
    const uint4* weights;
    // The W8A8 scales of x's rows and of the weights. Both are null for an f16 matmul.
    const float* row_scales;
    const float* column_scales;
    const float* bias;
    const half* residual;
    int rows;
    int columns;
    int depth;
    int gelu;
    int has_folded_norm;
    float epsilon;

    // The epilogue's factor for a row: 1 / standard deviation with a folded norm, or else the W8A8 scale, if any.
    // `moments` holds the row's sum and its sum of squares.
    __device__ float row_scale(int row, float2 moments) const {
        if (!has_folded_norm) return row_scales ? row_scales[row] : 1.0f;
        const float mean = moments.x / (8 * depth);
        return rsqrtf(fmaxf(moments.y / (8 * depth) - mean * mean, 0.0f) + epsilon);
    }

    __device__ float column_scale(int column) const { return column_scales ? column_scales[column] : 1.0f; }
};

// GELU is max(x, 0) - |x| Φ(-|x|), and log2 Φ(-|x|) is nearly a polynomial. This one is a minimax fit that keeps the
// result within 1e-6, in a third of the instructions that `erff` takes.
__device__ inline float gelu(float x) {
    const float a = fabsf(x);
    const float slope = fmaf(fmaf(fmaf(fmaf(-4.88121808e-4f, a, 7.19881849e-3f), a, -5.21467914e-2f), a, -0.459595762f), a, -1.15100055f);
    return fmaf(-a, fast_exp2(fmaf(slope, a, -1.0f)), fmaxf(x, 0.0f));
}

#define DENSE_KERNEL(name, threads, blocks, ...)                                                                       \
    BOUNDED_KERNEL(name, threads, blocks, half* output, const uint4* x, const uint4* weights, const float* row_scales, \
                   const float* column_scales, const float* bias, const half* residual, int rows, int columns,         \
                   int depth, int gelu, int has_folded_norm, float epsilon) {                                          \
        __VA_ARGS__({output, x, weights, row_scales, column_scales, bias, residual, rows, columns, depth, gelu,        \
                     has_folded_norm, epsilon});                                                                       \
    }

// One mma over a 16-byte chunk of depth, for 16 rows of `a` and 8 rows of `b`.
__device__ inline void mma_chunk(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) { mma_16x8x8(sums, a, b); }
__device__ inline void mma_chunk(int (&sums)[4], const uint32_t (&a)[2], uint32_t b) { mma_int8_16x8x16(sums, a, b); }

__device__ inline void add_moments(float2& moments, const uint4& halves) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float low = low_half(word_of(halves, i));
        const float high = high_half(word_of(halves, i));
        moments.x += low + high;
        moments.y += low * low + high * high;
    }
}

// Adds up a row's sum and sum of squares across the four neighbouring lanes that load the row.
__device__ inline float2 row_moments(float2 moments) {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
        moments.x += __shfl_xor_sync(~0u, moments.x, distance);
        moments.y += __shfl_xor_sync(~0u, moments.y, distance);
    }
    return moments;
}
