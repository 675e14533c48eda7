// Converts small integers to f16 without a conversion instruction. Putting an integer n below 1024 in the mantissa of
// the f16 value 1024 gives the f16 value 1024 + n.
#pragma once
#include "turing.cuh"

constexpr uint32_t TWO_1024S = 0x64006400;

// Converts bytes 2 * pair and 2 * pair + 1 of `bytes` to two f16 values, and subtracts `zero_point` from each.
__device__ inline uint32_t bytes_to_halves(uint32_t bytes, int pair, uint32_t zero_point) {
    return sub_halves(__byte_perm(bytes, 0x64646464, pair ? 0x4342 : 0x4140), TWO_1024S + zero_point * 0x10001);
}

__device__ inline uint32_t word_of(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}
