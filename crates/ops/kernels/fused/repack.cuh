// Repacks GGUF blocks into the tiles of weight_tiles.cuh, once, as a model loads. A thread block of one warp writes one
// tile. The tiles are [row / 32][column / 256]. Rows past the matrix's end repeat its last row.
#pragma once
#include "weight_tiles.cuh"

template <int BLOCK_BYTES>
__device__ inline const uint8_t* gguf_block(const uint8_t* blocks, int rows, int lane_row) {
    const int row = min(int(blockIdx.x * TILE_ROWS + 8 * lane_row + threadIdx.x / 4), rows - 1);
    return blocks + (size_t(row) * gridDim.y + blockIdx.y) * BLOCK_BYTES;
}

// A Q4_K block is d, dmin, twelve bytes of 6-bit scales and mins for 8 groups of 32 columns, and 128 bytes of nibbles.
KERNEL(repack_q4k, Q4Tile* tiles, const uint8_t* blocks, int rows, float gain) {
    Q4Tile& tile = tiles[size_t(blockIdx.x) * gridDim.y + blockIdx.y];
    const int lane = threadIdx.x;
    uint32_t scales[LANE_ROWS] = {};
    uint32_t factors[LANE_ROWS];
    for (int row = 0; row < LANE_ROWS; row++) {
        const uint8_t* block = gguf_block<144>(blocks, rows, row);
        const uint32_t both = *reinterpret_cast<const uint32_t*>(block);
        factors[row] = pack_halves(low_half(both) * gain, high_half(both) * -gain);
        for (int chunk = 0; chunk < 2; chunk++) {
            const int group = 4 * chunk + lane % 4;
            const uint8_t* six = block + 4 + group;
            const uint32_t scale = chunk == 0 ? six[0] & 63 : (six[4] & 15) | six[-4] >> 6 << 4;
            const uint32_t minimum = chunk == 0 ? six[4] & 63 : six[4] >> 4 | six[0] >> 6 << 4;
            scales[row] |= (scale | minimum << 8) << 16 * chunk;
            uint32_t words[4] = {};
#pragma unroll
            for (int column = 0; column < 32; column++) {
                const uint32_t nibble = block[16 + group / 2 * 32 + column] >> group % 2 * 4 & 15;
                words[column / 8] |= nibble << 4 * (column % 8 / 2 + column % 2 * 4);
            }
            tile.nibbles[chunk][row][lane] = {words[0], words[1], words[2], words[3]};
        }
    }
    for (int word = 0; word < 3; word++) tile.scales[word][lane] = pack_6bit(scales, word);
    if (lane % 4 == 0) tile.factors[lane / 4] = {factors[0], factors[1], factors[2], factors[3]};
}

// A Q6_K block is 128 bytes of low nibbles, 64 bytes of high bit pairs, a signed scale for each 16 columns, and d.
KERNEL(repack_q6k, Q6Tile* tiles, const uint8_t* blocks, int rows, float gain) {
    Q6Tile& tile = tiles[size_t(blockIdx.x) * gridDim.y + blockIdx.y];
    const int lane = threadIdx.x;
    const int t = lane % 4;
    uint32_t scales[LANE_ROWS] = {};
    uint32_t factors[LANE_ROWS];
    for (int row = 0; row < LANE_ROWS; row++) {
        const uint8_t* block = gguf_block<210>(blocks, rows, row);
        factors[row] = pack_halves(low_half(block[208] | block[209] << 8) * gain, 0.0f);
        for (int chunk = 0; chunk < 2; chunk++) {
            const uint8_t* scale = block + 192 + 8 * chunk + 2 * t;
            scales[row] |= (uint32_t(scale[0] | scale[1] << 8) ^ 0x8080) << 16 * chunk;
            uint32_t bytes[8] = {};
#pragma unroll
            for (int column = 0; column < 32; column++) {
                const uint32_t low = block[64 * chunk + t % 2 * 32 + column] >> t / 2 * 4 & 15;
                const uint32_t high = block[128 + 32 * chunk + column] >> 2 * t & 3;
                bytes[column / 4] |= (low | high << 4) << column % 4 * 8;
            }
#pragma unroll
            for (int i = 0; i < 6; i++) {
                const int word = 6 * row + i;
                reinterpret_cast<uint32_t*>(&tile.values[chunk][word / 4][lane])[word % 4] =
                    pack_6bit(bytes + i / 3 * 4, i % 3);
            }
        }
    }
    tile.scales[lane] = {scales[0], scales[1], scales[2], scales[3]};
    if (t == 0) tile.factors[lane / 4] = {factors[0] | factors[1] << 16, factors[2] | factors[3] << 16};
}
