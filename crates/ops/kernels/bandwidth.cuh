// Reads a buffer once, as a step reads its weights, for `vivad bench` to time.
#pragma once
#include "turing.cuh"

constexpr int BANDWIDTH_LOADS = 8;

// A thread reads BANDWIDTH_LOADS vectors. The buffer holds zeros, so nothing is written, but the compiler cannot know.
KERNEL(read_buffer, uint4* buffer) {
    uint4* first = buffer + size_t(blockIdx.x) * blockDim.x * BANDWIDTH_LOADS + threadIdx.x;
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < BANDWIDTH_LOADS; i++) {
        const uint4 vector = load_streaming(first + i * blockDim.x);
        bits |= vector.x | vector.y | vector.z | vector.w;
    }
    if (bits) first->x = bits;
}
