// Sums and maxima across a warp or a block. Every thread gets the result, and the order of the terms is fixed.
#pragma once
#include "turing.cuh"

struct Sum {
    __device__ static float of(float a, float b) { return a + b; }
};

struct Max {
    __device__ static float of(float a, float b) { return fmaxf(a, b); }
};

template <typename Operation>
__device__ inline float warp_reduce(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
        value = Operation::of(value, __shfl_xor_sync(~0u, value, distance));
    }
    return value;
}

template <typename Operation, int THREADS>
__device__ inline float block_reduce(float value) {
    __shared__ float warps[THREADS / 32];
    value = warp_reduce<Operation>(value);
    __syncthreads();  // An earlier reduction may still be reading `warps`.
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warps[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / 32; warp++) value = Operation::of(value, warps[warp]);
    return value;
}
