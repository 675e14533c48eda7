// Kernels that treat each row by itself. All arithmetic is in f32.
#pragma once
#include "kv_cache.cuh"
#include "reduce.cuh"

constexpr int ROW_THREADS = 128;

// A layer norm if there is a shift, else an RMS norm.
template <typename T>
__device__ void norm_row(T* output, const T* input, const float* scale, const float* shift, int width, float epsilon) {
    input += size_t(blockIdx.x) * width;
    output += size_t(blockIdx.x) * width;
    float mean = 0.0f, squares = 0.0f;
    if (shift) {
        for (int i = threadIdx.x; i < width; i += ROW_THREADS) mean += float(input[i]);
        mean = block_reduce<Sum, ROW_THREADS>(mean) / width;
    }
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
        const float centred = float(input[i]) - mean;
        squares += centred * centred;
    }
    const float factor = rsqrtf(block_reduce<Sum, ROW_THREADS>(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
        output[i] = T((float(input[i]) - mean) * factor * scale[i] + (shift ? shift[i] : 0.0f));
    }
}

#define NORM(name, T)                                                                                           \
    KERNEL(name, T* output, const T* input, const float* scale, const float* shift, int width, float epsilon) { \
        norm_row(output, input, scale, shift, width, epsilon);                                                  \
    }
NORM(norm_f16, half)
NORM(norm_f32, float)

// Divides a row by the power of two that brings its absmax to 8 at most.
template <typename T>
__device__ void scale_row(T* output, float* scales, const float* input, int width) {
    const size_t first = size_t(blockIdx.x) * width;
    float max_abs = 0.0f;
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) max_abs = fmaxf(max_abs, fabsf(input[first + i]));
    const float scale = exp2f(ceilf(log2f(fmaxf(block_reduce<Max, ROW_THREADS>(max_abs) / 8.0f, 1.0f))));
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) output[first + i] = T(input[first + i] / scale);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

#define SCALE_ROWS(name, T) \
    KERNEL(name, T* output, float* scales, const float* input, int width) { scale_row(output, scales, input, width); }
SCALE_ROWS(scale_rows_f16, half)
SCALE_ROWS(scale_rows_f32, float)

// Rounds each 32 values to 8 bits, as candle's quantised matmuls are about to. They take a weight block's offset times
// the sum of the values as given, and the rest from the rounded values. If the two differ, every output of the token
// gets nearly the same error, which is larger than that of the rounding itself. The grid is [values / 128].
KERNEL(round_blocks, float* output, const float* input, int count) {
    const int i = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (i >= count) return;
    const float step = warp_reduce<Max>(fabsf(input[i])) / 127.0f;
    output[i] = step > 0.0f ? rintf(input[i] / step) * step : input[i];
}

// output = gelu(matmul * scale + bias) + residual, each part optional. A thread takes four columns.
template <typename In, typename Out>
__device__ void epilogue_row(Out* output, const In* matmul, const float* scales, const float* bias, const Out* residual,
                             int width, int gelu) {
    const size_t first = size_t(blockIdx.x) * width;
    const float scale = scales ? scales[blockIdx.x] : 1.0f;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int column = (blockIdx.y * 4 + i) * ROW_THREADS + threadIdx.x;
        values[i] = column < width ? float(matmul[first + column]) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int column = (blockIdx.y * 4 + i) * ROW_THREADS + threadIdx.x;
        if (column >= width) return;
        float value = values[i] * scale + (bias ? bias[column] : 0.0f);
        if (gelu) value *= 0.5f + 0.5f * erff(value * 0.70710678f);
        output[first + column] = Out(residual ? value + float(residual[first + column]) : value);
    }
}

#define EPILOGUE(name, In, Out)                                                                              \
    KERNEL(name, Out* output, const In* matmul, const float* scales, const float* bias, const Out* residual, \
           int width, int gelu) {                                                                            \
        epilogue_row(output, matmul, scales, bias, residual, width, gelu);                                   \
    }
EPILOGUE(epilogue_f16_f16, half, half)
EPILOGUE(epilogue_f16_f32, half, float)
EPILOGUE(epilogue_f32_f32, float, float)

KERNEL(gather_rows, half* output, const half* input, const uint32_t* rows, int width) {
    input += size_t(rows[blockIdx.x]) * width;
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) output[size_t(blockIdx.x) * width + i] = input[i];
}

// A thread reduces one column of one sequence's rows, which `batch` gives as `Spans::words` writes it. `pooling`
// numbers the variants of `Pooling` in `src/pooling.rs`.
KERNEL(pool_rows, float* output, const half* input, const int* batch, int width, int pooling) {
    enum { MEAN, FIRST, MAX };
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= width) return;
    const int rows = pooling == FIRST ? 1 : batch[5 * blockIdx.x + 1];
    input += size_t(batch[5 * blockIdx.x]) * width + column;
    float result = input[0];
    for (int row = 1; row < rows; row++) {
        const float value = input[size_t(row) * width];
        result = pooling == MEAN ? result + value : value > result || isnan(value) ? value : result;
    }
    output[size_t(blockIdx.x) * width + column] = pooling == MEAN ? result / rows : result;
}

KERNEL(swiglu, float* output, const float* gate, const float* up, int count) {
    const int i = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (i < count) output[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
}

// A warp takes one head, applies its RMS norm if `scale` is given, and then RoPE.
KERNEL(rope, float* output, const float* input, const float* angles, const float* scale, int width, float epsilon) {
    const size_t first = (size_t(blockIdx.x) * gridDim.y + blockIdx.y) * width;
    angles += size_t(blockIdx.x) * width;
    float squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += 32) squares += input[first + i] * input[first + i];
    const float factor = rsqrtf(warp_reduce<Sum>(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width / 2; i += 32) {
        const int j = i + width / 2;
        const float a = input[first + i] * (scale ? factor * scale[i] : 1.0f);
        const float b = input[first + j] * (scale ? factor * scale[j] : 1.0f);
        output[first + i] = a * angles[i] - b * angles[j];
        output[first + j] = b * angles[i] + a * angles[j];
    }
}

// The Hadamard transform, with a warp for each head. The grid is [tokens, heads], and the input's tokens are `stride`
// apart.
#define HADAMARD(WIDTH)                                                           \
    KERNEL(hadamard_##WIDTH, float* output, const float* input, int stride) {     \
        input += size_t(blockIdx.x) * stride + blockIdx.y * WIDTH;                \
        output += (size_t(blockIdx.x) * gridDim.y + blockIdx.y) * WIDTH;          \
        auto head = Head<WIDTH>::load([&](int column) { return input[column]; }); \
        head.hadamard();                                                          \
        head.store([&](int column, float value) { output[column] = value; });     \
    }
HADAMARD(32)
HADAMARD(64)
HADAMARD(128)
