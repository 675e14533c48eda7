// What the kernels need from the hardware beyond plain CUDA. Nothing here is newer than sm_75.
// emulator.cpp defines the same names for the CPU.
#pragma once
#include <cuda_fp16.h>
#include <stdint.h>

#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)

// sums[16][8] += a[16][8] · b[8][8] across a warp. With g = lane / 4 and t = lane % 4, a lane holds
// columns 2t and 2t + 1 of rows g and g + 8 in `a` and `sums`, and rows 2t and 2t + 1 of column g in `b`.
__device__ inline void mma_16x8x8(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Loads four 8 × 8 matrices from shared memory. Lane i names row i % 8 of matrix i / 8, and gets
// columns 2t and 2t + 1 of row g of each matrix, or of its transpose.
template <bool TRANSPOSE>
__device__ inline void load_matrices(uint32_t (&out)[4], const half* row) {
    const uint32_t address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
    if (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    }
}

__device__ inline uint32_t pack_halves(float low, float high) {
    const half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
}
