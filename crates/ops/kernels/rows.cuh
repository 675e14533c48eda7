// Kernels that treat each row by itself. All arithmetic is in f32.
#pragma once

constexpr int ROW_THREADS = 128;

template <bool MAX>
__device__ inline float warp_reduce(float value) {
    for (int distance = 16; distance > 0; distance /= 2) {
        const float other = __shfl_xor_sync(~0u, value, distance);
        value = MAX ? fmaxf(value, other) : value + other;
    }
    return value;
}

// The sum, or the maximum of values that are not negative, over a block of ROW_THREADS.
template <bool MAX>
__device__ inline float block_reduce(float value) {
    __shared__ float parts[ROW_THREADS / 32];
    value = warp_reduce<MAX>(value);
    __syncthreads();  // An earlier reduction may still be reading `parts`.
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0.0f;
    for (int warp = 0; warp < ROW_THREADS / 32; warp++) value = MAX ? fmaxf(value, parts[warp]) : value + parts[warp];
    return value;
}

// A layer norm if there is a shift, else an RMS norm.
template <typename T>
__device__ void norm_row(T* output, const T* input, const float* scale, const float* shift, int width, float epsilon) {
    input += size_t(blockIdx.x) * width;
    output += size_t(blockIdx.x) * width;
    float mean = 0.0f, squares = 0.0f;
    if (shift) {
        for (int i = threadIdx.x; i < width; i += ROW_THREADS) mean += float(input[i]);
        mean = block_reduce<false>(mean) / width;
    }
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) {
        const float centred = float(input[i]) - mean;
        squares += centred * centred;
    }
    const float factor = rsqrtf(block_reduce<false>(squares) / width + epsilon);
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

// Divides a row by the power of two that brings its peak to 8 at most.
template <typename T>
__device__ void shrink_row(T* output, float* scales, const float* input, int width) {
    const size_t first = size_t(blockIdx.x) * width;
    float peak = 0.0f;
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) peak = fmaxf(peak, fabsf(input[first + i]));
    const float scale = exp2f(ceilf(log2f(fmaxf(block_reduce<true>(peak) / 8.0f, 1.0f))));
    for (int i = threadIdx.x; i < width; i += ROW_THREADS) output[first + i] = T(input[first + i] / scale);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

#define SHRINK(name, T) \
    KERNEL(name, T* output, float* scales, const float* input, int width) { shrink_row(output, scales, input, width); }
SHRINK(shrink_f16, half)
SHRINK(shrink_f32, float)

// output = gelu(product * scale + bias) + residual, each part optional. A thread takes four columns.
template <typename In, typename Out>
__device__ void finish_row(Out* output, const In* product, const float* scales, const float* bias, const Out* residual,
                           int width, int gelu) {
    const size_t first = size_t(blockIdx.x) * width;
    const float scale = scales ? scales[blockIdx.x] : 1.0f;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int column = (blockIdx.y * 4 + i) * ROW_THREADS + threadIdx.x;
        values[i] = column < width ? float(product[first + column]) : 0.0f;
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

#define FINISH(name, In, Out)                                                                                 \
    KERNEL(name, Out* output, const In* product, const float* scales, const float* bias, const Out* residual, \
           int width, int gelu) {                                                                             \
        finish_row(output, product, scales, bias, residual, width, gelu);                                     \
    }
FINISH(finish_f16_f16, half, half)
FINISH(finish_f16_f32, half, float)
FINISH(finish_f32_f32, float, float)

KERNEL(swiglu, float* output, const float* gate, const float* up, int count) {
    const int i = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (i < count) output[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
}

// One warp for a head: its RMS norm if there is a scale, then its rotation.
KERNEL(rotate, float* output, const float* input, const float* angles, const float* scale, int width, float epsilon) {
    const size_t first = (size_t(blockIdx.x) * gridDim.y + blockIdx.y) * width;
    angles += size_t(blockIdx.x) * width;
    float squares = 0.0f;
    for (int i = threadIdx.x; i < width; i += 32) squares += input[first + i] * input[first + i];
    const float factor = rsqrtf(warp_reduce<false>(squares) / width + epsilon);
    for (int i = threadIdx.x; i < width / 2; i += 32) {
        const int j = i + width / 2;
        const float a = input[first + i] * (scale ? factor * scale[i] : 1.0f);
        const float b = input[first + j] * (scale ? factor * scale[j] : 1.0f);
        output[first + i] = a * angles[i] - b * angles[j];
        output[first + j] = b * angles[i] + a * angles[j];
    }
}
