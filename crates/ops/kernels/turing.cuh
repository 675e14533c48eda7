// What the kernels need from the hardware beyond plain CUDA. Nothing here is newer than sm_75.
#pragma once
#include <cuda_fp16.h>
#include <stdint.h>

#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)
// Sets launch bounds: the compiler limits registers so that `blocks` blocks of `threads` threads fit on a
// multiprocessor.
#define BOUNDED_KERNEL(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(__VA_ARGS__)

// sums[16][8] += a[16][8] · b[8][8] across a warp. With g = lane / 4 and t = lane % 4, a lane holds
// columns 2t and 2t + 1 of rows g and g + 8 in `a` and `sums`, and rows 2t and 2t + 1 of column g in `b`.
__device__ inline void mma_16x8x8(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(b));
}

// sums[16][8] += a[16][16] · b[16][8] in int8, across a warp. A lane holds values 4t to 4t + 3 of the depth, and `sums`
// has the layout that it has in `mma_16x8x8`.
__device__ inline void mma_int8_16x8x16(int (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(sums[2 * h]), "+r"(sums[2 * h + 1])
                     : "r"(a[h]), "r"(b));
    }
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

// A load of data that the kernel reads once, which should not push anything out of the L1 cache.
__device__ inline uint4 load_streaming(const uint4* from) {
    uint4 value;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
    return value;
}

// 2 to the power of x, as one instruction. `exp2f` takes three more to give results below 1e-38, and this gives 0.
__device__ inline float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// Arithmetic on two f16 values in one register, the first in its low bits.
__device__ inline half2 as_half2(uint32_t bits) { return *reinterpret_cast<const half2*>(&bits); }
__device__ inline uint32_t as_bits(half2 pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ inline uint32_t pack_halves(float low, float high) { return as_bits(__floats2half2_rn(low, high)); }
__device__ inline float low_half(uint32_t pair) { return __low2float(as_half2(pair)); }
__device__ inline float high_half(uint32_t pair) { return __high2float(as_half2(pair)); }
__device__ inline uint32_t both_low(uint32_t pair) { return as_bits(__low2half2(as_half2(pair))); }
__device__ inline uint32_t both_high(uint32_t pair) { return as_bits(__high2half2(as_half2(pair))); }
__device__ inline uint32_t sub_halves(uint32_t a, uint32_t b) { return as_bits(__hsub2_rn(as_half2(a), as_half2(b))); }
__device__ inline uint32_t mul_halves(uint32_t a, uint32_t b) { return as_bits(__hmul2_rn(as_half2(a), as_half2(b))); }
__device__ inline uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    return as_bits(__hfma2(as_half2(a), as_half2(b), as_half2(c)));
}
