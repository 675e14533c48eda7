// Small integers to f16 with no conversion instruction: an integer below 1024 in the low bits of the f16 value 1024
// is that value plus the integer.
#pragma once

constexpr uint32_t TWO_1024S = 0x64006400;

// Bytes 2 * pair and 2 * pair + 1 of `bytes`, each less `zero_point`.
__device__ inline uint32_t bytes_to_halves(uint32_t bytes, int pair, uint32_t zero_point) {
    return sub_halves(__byte_perm(bytes, 0x64646464, pair ? 0x4342 : 0x4140), TWO_1024S + zero_point * 0x10001);
}

__device__ inline uint32_t both_low(uint32_t pair) { return __byte_perm(pair, 0, 0x1010); }
__device__ inline uint32_t both_high(uint32_t pair) { return __byte_perm(pair, 0, 0x3232); }

__device__ inline uint32_t word_of(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}
