// Q4_K and Q6_K weights in the order in which a warp reads them. A tile is 32 rows by 256 columns, and has exactly the
// bytes that those 32 blocks have in a GGUF file.
//
// A dot product may take its terms in any order. So in each chunk of 128 columns, lane (g, t) takes columns 32t to
// 32t + 31 of rows g, g + 8, g + 16 and g + 24. In Q4_K that is one 16-byte load and one scale for each row.
//
// An integer n in the low bits of an f16 is already the subnormal n · 2⁻²⁴, so two weights take one multiply-add and no
// conversion. Repacking multiplies every block's d by a power of two, the gain, which brings the matrix's largest scale
// near the top of f16. The weights then come out times gain · 2⁻²⁴, which the matmul's epilogue undoes.
#pragma once
#include "../integers.cuh"
#include "activations.cuh"

constexpr int TILE_ROWS = 32;
constexpr int LANE_ROWS = TILE_ROWS / 8;

// Three words hold sixteen 6-bit values: twelve in the low bits of their bytes, and four in the bits that are left.
__device__ inline uint4 unpack_6bit(uint32_t a, uint32_t b, uint32_t c) {
    const uint32_t rest = (a >> 6 & 0x03030303) | (b >> 4 & 0x0c0c0c0c) | (c >> 2 & 0x30303030);
    return {a & 0x3f3f3f3f, b & 0x3f3f3f3f, c & 0x3f3f3f3f, rest};
}

// The inverse of `unpack_6bit`: returns word `index` of the three packed words.
__device__ inline uint32_t pack_6bit(const uint32_t* bytes, int index) {
    return bytes[index] | (bytes[3] >> 2 * index & 0x03030303) << 6;
}

// weight = d * scale * nibble - dmin * min
struct Q4Tile {
    // [chunk][row][lane]. A word has 8 columns, and column j is its nibble j / 2 + j % 2 * 4.
    uint4 nibbles[2][LANE_ROWS][32];
    // [word][lane]. Unpacked, there is a word for each row, whose bytes are the scale and min of each chunk.
    uint32_t scales[3][32];
    // [g]. A word for each row: d and -dmin, times the gain.
    uint4 factors[8];

    struct Chunk {
        uint4 nibbles[LANE_ROWS];
    };

    struct Scales {
        uint32_t packed[3];
        uint4 factors;
    };

    __device__ Chunk load_chunk(int chunk, int lane) const {
        Chunk loaded;
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) loaded.nibbles[row] = load_streaming(&nibbles[chunk][row][lane]);
        return loaded;
    }

    __device__ Scales load_scales(int lane) const {
        return {{scales[0][lane], scales[1][lane], scales[2][lane]}, factors[lane / 4]};
    }

    // Columns 8 * eighth to 8 * eighth + 7 of the lane's 32, for one of its rows, as four pairs of f16.
    __device__ static uint4 dequantize(const Chunk& loaded, const Scales& scales, int chunk, int row, int eighth) {
        const uint4 bytes = unpack_6bit(scales.packed[0], scales.packed[1], scales.packed[2]);
        // The scale as a whole number, and the min as a subnormal like the nibbles.
        const uint32_t pair = sub_halves(__byte_perm(word_of(bytes, row), 0x64, chunk ? 0x5342 : 0x5140), 0x6400);
        const uint32_t both = mul_halves(pair, word_of(scales.factors, row));
        const uint32_t sixteenth = mul_halves(both_low(both), 0x2c002c00);
        const auto low = [&](uint32_t bits) { return fma_halves(bits & 0x000f000f, both_low(both), both_high(both)); };
        const auto high = [&](uint32_t bits) { return fma_halves(bits & 0x00f000f0, sixteenth, both_high(both)); };
        const uint32_t bits = word_of(loaded.nibbles[row], eighth);
        return {low(bits), high(bits), low(bits >> 8), high(bits >> 8)};
    }
};
static_assert(sizeof(Q4Tile) == TILE_ROWS * 144);

// weight = d * scale * (value - 32)
struct Q6Tile {
    static constexpr int VECTORS = LANE_ROWS * 6 / 4;

    // [chunk][vector][lane]. A lane's 24 words are three for each 16 columns of each of its rows.
    uint4 values[2][VECTORS][32];
    // [lane]. A word for each row, whose bytes are the scale + 128 of each 16 columns of each chunk.
    uint4 scales[32];
    // [g]. The f16 d of each row, times the gain.
    uint2 factors[8];

    struct Chunk {
        uint4 values[VECTORS];
    };

    struct Scales {
        uint4 bytes;
        uint2 factors;
    };

    __device__ Chunk load_chunk(int chunk, int lane) const {
        Chunk loaded;
#pragma unroll
        for (int i = 0; i < VECTORS; i++) loaded.values[i] = load_streaming(&values[chunk][i][lane]);
        return loaded;
    }

    __device__ Scales load_scales(int lane) const { return {scales[lane], factors[lane / 4]}; }

    __device__ static uint4 dequantize(const Chunk& loaded, const Scales& scales, int chunk, int row, int eighth) {
        const uint32_t factors = row < 2 ? scales.factors.x : scales.factors.y;
        const uint32_t d = row % 2 ? both_high(factors) : both_low(factors);
        const uint32_t both = mul_halves(bytes_to_halves(word_of(scales.bytes, row), chunk, 128), d);
        const uint32_t offsets = mul_halves(both, 0x80208020);  // Times -32 · 2⁻²⁴.
        const uint32_t scale = eighth < 2 ? both_low(both) : both_high(both);
        const uint32_t offset = eighth < 2 ? both_low(offsets) : both_high(offsets);
        const auto word = [&](int index) {
            index += 6 * row + eighth / 2 * 3;
            return word_of(loaded.values[index / 4], index % 4);
        };
        const uint4 bytes = unpack_6bit(word(0), word(1), word(2));
        const auto pair = [&](int index) {
            return fma_halves(__byte_perm(word_of(bytes, eighth % 2 * 2 + index / 2), 0, index % 2 ? 0x4342 : 0x4140), scale, offset);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};
static_assert(sizeof(Q6Tile) == TILE_ROWS * 210);
