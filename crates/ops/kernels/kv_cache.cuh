// Reading and writing one layer's cache of keys and values, which is f16 or int8. `src/kv_cache.rs` has its layout.
#pragma once
#include "integers.cuh"
#include "reduce.cuh"

constexpr int BLOCK_TOKENS = 16;
constexpr int SCALE_GROUP = 32;

// One attention head across a warp: a lane holds values lane, lane + 32 and so on.
template <int WIDTH>
struct Head {
    static constexpr int COUNT = WIDTH / 32;
    float values[COUNT];

    template <typename Load>
    __device__ static Head load(Load value) {
        Head head;
#pragma unroll
        for (int i = 0; i < COUNT; i++) head.values[i] = value(32 * i + threadIdx.x % 32);
        return head;
    }

    template <typename Store>
    __device__ void store(Store put) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) put(32 * i + threadIdx.x % 32, values[i]);
    }

    // The orthonormal Walsh-Hadamard transform, which is its own inverse.
    __device__ void hadamard() {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const float other = __shfl_xor_sync(~0u, values[i], distance);
                values[i] = threadIdx.x & distance ? other - values[i] : values[i] + other;
            }
            values[i] *= rsqrtf(float(WIDTH));
        }
#pragma unroll
        for (int distance = 1; distance < COUNT; distance *= 2) {
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (i & distance) continue;
                const float other = values[i + distance];
                values[i + distance] = values[i] - other;
                values[i] += other;
            }
        }
    }
};

// Stores one head in the KV cache at `index`, counted in values. An int8 cache stores each value + 128 as a byte, with
// its scales in `scales`. For an f16 cache, `scales` is null.
template <int WIDTH>
__device__ inline void store_head(void* cache, half* scales, size_t index, const Head<WIDTH>& head) {
    head.store([&](int column, float value) {
        if (!scales) {
            static_cast<half*>(cache)[index + column] = half(value);
            return;
        }
        const half scale = half(warp_reduce<Max>(fabsf(value)) / 127.0f);
        const float steps = float(scale) > 0.0f ? rintf(value / float(scale)) : 0.0f;
        static_cast<uint8_t*>(cache)[index + column] = uint8_t(fminf(fmaxf(steps, -127.0f), 127.0f) + 128.0f);
        if (column % SCALE_GROUP == 0) scales[(index + column) / SCALE_GROUP] = scale;
    });
}

// Eight neighbouring values as they are stored. Loading is separate from converting, so that many loads can be in
// flight. Their index comes in three parts, of which a loop hoists `start` and folds `column` into the instruction. `row`
// and `column` are multiples of SCALE_GROUP.
struct F16Values {
    uint4 halves;

    __device__ static F16Values load(const void* cache, const half*, size_t start, unsigned row, int column) {
        return {*reinterpret_cast<const uint4*>(static_cast<const half*>(cache) + start + row + column)};
    }

    __device__ uint4 to_halves() const { return halves; }
};

struct Int8Values {
    uint2 bytes;
    uint32_t scale;

    __device__ static Int8Values load(const void* cache, const half* scales, size_t start, unsigned row, int column) {
        return {*reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(cache) + start + row + column),
                (reinterpret_cast<const uint16_t*>(scales) + start / SCALE_GROUP + row / SCALE_GROUP)[column / SCALE_GROUP]};
    }

    __device__ uint4 to_halves() const {
        const auto pair = [&](uint32_t four, int index) { return mul_halves(bytes_to_halves(four, index, 128), both_low(scale)); };
        return {pair(bytes.x, 0), pair(bytes.x, 1), pair(bytes.y, 0), pair(bytes.y, 1)};
    }
};
