// Q4_K and Q6_K weights times 8 to 64 tokens at a time, on tensor cores with f32 sums.
//
// The weights are the mma's 16-row operand and the tokens its 8-column one. A weight is read and dequantised once for
// all of a block's tokens, so up to about 24 tokens the arithmetic hides under the read.
//
// A block takes 128 rows, 32 for each warp, and one split of the columns. Weights go from global memory straight to
// registers, one chunk ahead of their use. Activations, which the warps share, go through two buffers in shared memory.
// The grid is [blocks of tokens, blocks of rows, splits], so that blocks with the same weights run together.
#pragma once
#include "weight_tiles.cuh"

constexpr int MATMUL_THREADS = 128;
constexpr int MATMUL_ROWS = MATMUL_THREADS / 32 * TILE_ROWS;
static_assert(MATMUL_THREADS == CHUNK_VECTORS, "each thread copies one vector of each chunk of activations");

template <int TOKEN_TILES>
using ActivationChunk = uint4[TOKEN_TILES][CHUNK_VECTORS];

// `tiles` points to the warp's first weight tile, and `x` to the thread's first vector of activations.
template <typename Tile, int TOKEN_TILES>
__device__ inline void multiply_tiles(float (&sums)[2][TOKEN_TILES][4], const Tile* tiles, int count, const uint4* x,
                                      int x_stride, ActivationChunk<TOKEN_TILES>* staged) {
    const int lane = threadIdx.x % 32;
    uint4 next_x[TOKEN_TILES];
    const auto load_x = [&](int chunk) {
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) next_x[n] = __ldg(x + n * x_stride + chunk * CHUNK_VECTORS);
    };
    const auto stage_x = [&](int buffer) {
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) staged[buffer][n][threadIdx.x] = next_x[n];
        __syncthreads();
    };
    load_x(0);
    typename Tile::Scales next_scales = tiles->load_scales(lane);
    typename Tile::Chunk weights[2] = {tiles->load_chunk(0, lane), tiles->load_chunk(1, lane)};
    stage_x(0);
#pragma unroll 1
    for (int tile = 0; tile < count; tile++) {
        const typename Tile::Scales scales = next_scales;
        const bool has_next = tile + 1 < count;
#pragma unroll
        for (int chunk = 0; chunk < 2; chunk++) {
            load_x(min(2 * tile + chunk + 1, 2 * count - 1));
#pragma unroll
            for (int eighth = 0; eighth < 4; eighth++) {
                uint4 a[LANE_ROWS];
#pragma unroll
                for (int row = 0; row < LANE_ROWS; row++) a[row] = Tile::dequantize(weights[chunk], scales, chunk, row, eighth);
#pragma unroll
                for (int n = 0; n < TOKEN_TILES; n++) {
                    const uint4 b = staged[chunk][n][32 * eighth + lane];
#pragma unroll
                    for (int pair = 0; pair < 4; pair++) {
                        mma_16x8x8(sums[0][n], {word_of(a[0], pair), word_of(a[1], pair)}, word_of(b, pair));
                        mma_16x8x8(sums[1][n], {word_of(a[2], pair), word_of(a[3], pair)}, word_of(b, pair));
                    }
                }
            }
            stage_x(1 - chunk);
            if (has_next && chunk == 0) next_scales = tiles[tile + 1].load_scales(lane);
            if (has_next) weights[chunk] = tiles[tile + 1].load_chunk(chunk, lane);
        }
    }
}

// The matrix is `q4_blocks` blocks of Q4_K rows, then blocks of Q6_K rows. `x` has whole blocks of tokens.
template <int TOKEN_TILES>
__device__ void quantized_matmul(float* output, const uint4* x, const float* x_scales, const int* token_count,
                                 const Q4Tile* weights, const float* bias, int q4_blocks, int columns) {
    __shared__ ActivationChunk<TOKEN_TILES> staged[2];
    const int tokens = *token_count;
    const int first_token = blockIdx.x * TOKEN_TILES * TILE_TOKENS;
    if (first_token >= tokens) return;
    const int row_tiles = columns / TILE_COLUMNS;
    const int first = row_tiles * blockIdx.z / gridDim.z;
    const int count = row_tiles * (blockIdx.z + 1) / gridDim.z - first;
    const int x_stride = 2 * row_tiles * CHUNK_VECTORS;
    x += size_t(blockIdx.x) * TOKEN_TILES * x_stride + 2 * first * CHUNK_VECTORS + threadIdx.x;

    const int warp_row = blockIdx.y * MATMUL_ROWS + threadIdx.x / 32 * TILE_ROWS;
    const size_t tile = size_t(warp_row / TILE_ROWS) * row_tiles + first;
    const size_t q4_tiles = size_t(q4_blocks) * (MATMUL_ROWS / TILE_ROWS) * row_tiles;
    float sums[2][TOKEN_TILES][4] = {};
    if (int(blockIdx.y) < q4_blocks) {
        multiply_tiles(sums, weights + tile, count, x, x_stride, staged);
    } else {
        multiply_tiles(sums, reinterpret_cast<const Q6Tile*>(weights + q4_tiles) + (tile - q4_tiles), count, x, x_stride, staged);
    }

    const int width = gridDim.y * MATMUL_ROWS;
    const int lane = threadIdx.x % 32;
    float biases[LANE_ROWS];
#pragma unroll
    for (int row = 0; row < LANE_ROWS; row++) biases[row] = bias && blockIdx.z == 0 ? bias[warp_row + lane / 4 + 8 * row] : 0.0f;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; i++) {
        const int token = first_token + i / 2 * TILE_TOKENS + lane % 4 * 2 + i % 2;
        if (token >= tokens) continue;
        const float scale = x_scales[token];
        float* to = output + (size_t(token) * gridDim.z + blockIdx.z) * width + warp_row + lane / 4;
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) to[8 * row] = sums[row / 2][i / 2][row % 2 * 2 + i % 2] * scale + biases[row];
    }
}

#define QUANTIZED_MATMUL(TOKENS, BLOCKS)                                                                          \
    BOUNDED_KERNEL(quantized_matmul_##TOKENS, MATMUL_THREADS, BLOCKS, float* output, const uint4* x,              \
                   const float* x_scales, const int* token_count, const Q4Tile* weights, const float* bias,       \
                   int q4_blocks, int columns) {                                                                  \
        quantized_matmul<TOKENS / TILE_TOKENS>(output, x, x_scales, token_count, weights, bias, q4_blocks, columns); \
    }
QUANTIZED_MATMUL(8, 4)
QUANTIZED_MATMUL(16, 3)
QUANTIZED_MATMUL(24, 3)
QUANTIZED_MATMUL(32, 3)
QUANTIZED_MATMUL(48, 2)
QUANTIZED_MATMUL(64, 2)
