// Q4_K and Q6_K weights times 8 to 64 tokens at a time, on tensor cores with f32 sums.
//
// The weights are the mma's 16-row operand and the tokens its 8-column one. A weight is read and dequantised once for
// all of a block's tokens, so up to about 24 tokens the arithmetic hides under the read.
//
// A block takes 128 rows, 32 for each warp, and one split of the columns. Weights go from global memory straight to
// registers, one chunk ahead of their use. Activations, which the warps share, go through two buffers in shared memory.
// The grid is [blocks of tokens, blocks of rows, splits], so that blocks with the same weights run together.
// In a step with adapters, `lora_blocks` more blocks come before those of the rows, and do the LoRA shrink.
#pragma once
#include "lora.cuh"
#include "weight_tiles.cuh"

constexpr int MATMUL_THREADS = 128;
constexpr int MATMUL_ROWS = MATMUL_THREADS / 32 * TILE_ROWS;
static_assert(MATMUL_THREADS == CHUNK_VECTORS, "each thread copies one vector of each chunk of activations");

template <int TOKEN_TILES>
using ActivationChunk = uint4[TOKEN_TILES][CHUNK_VECTORS];

__device__ inline float ratio_of_powers(float a, float b) {
    return __uint_as_float(__float_as_uint(a) - __float_as_uint(b) + __float_as_uint(1.0f));
}

// Multiplies `count` tiles of columns, from tile `first` on. `tiles` points to the warp's weights for that one.
template <typename Tile, int TOKEN_TILES>
__device__ inline void multiply_tiles(float (&sums)[2][TOKEN_TILES][4], const Tile* tiles, int first, int count,
                                      const Activations& x, ActivationChunk<TOKEN_TILES>* staged) {
    const int lane = threadIdx.x % 32;
    const int first_token_tile = blockIdx.x * TOKEN_TILES;
    uint4 next_x[TOKEN_TILES];
    const auto load_x = [&](int chunk) {
        const uint4* own = x.chunk_at(first_token_tile, 2 * first + chunk) + threadIdx.x;
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) next_x[n] = __ldg(own + n * CHUNK_VECTORS);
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
        // The sums are kept in the scale of the activations that are being added, and end in a scale of 1.
        const float2* own_scales = x.pair_at(x.scales, first_token_tile, first + tile);
        const float2* next_x_scales = x.pair_at(x.scales, first_token_tile, first + tile + 1);
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) {
            const float2 from = __ldg(own_scales + 4 * n);
            const float2 to = has_next ? __ldg(next_x_scales + 4 * n) : float2{1.0f, 1.0f};
            const float ratios[2] = {ratio_of_powers(from.x, to.x), ratio_of_powers(from.y, to.y)};
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i / 4][n][i % 4] *= ratios[i % 2];
        }
    }
}

// The matrix is `q4_blocks` blocks of Q4_K rows, then blocks of Q6_K rows.
struct Weights {
    const Q4Tile* tiles;
    const float* bias;
    int q4_blocks;
    float scale;  // It undoes the gain.
};

// `x` has whole blocks of tokens. The output is [token, split, width].
template <int TOKEN_TILES>
__device__ void quantized_matmul(float* output, const Activations& x, int tokens, const Weights& weights, int row_block, int width) {
    __shared__ ActivationChunk<TOKEN_TILES> staged[2];
    const int first_token = blockIdx.x * TOKEN_TILES * TILE_TOKENS;
    if (first_token >= tokens) return;
    const int first = x.tiles() * blockIdx.z / gridDim.z;
    const int count = x.tiles() * (blockIdx.z + 1) / gridDim.z - first;
    const int warp_row = row_block * MATMUL_ROWS + threadIdx.x / 32 * TILE_ROWS;
    const size_t tile = size_t(warp_row / TILE_ROWS) * x.tiles() + first;
    const size_t q4_tiles = size_t(weights.q4_blocks) * (MATMUL_ROWS / TILE_ROWS) * x.tiles();
    float sums[2][TOKEN_TILES][4] = {};
    if (row_block < weights.q4_blocks) {
        multiply_tiles(sums, weights.tiles + tile, first, count, x, staged);
    } else {
        multiply_tiles(sums, reinterpret_cast<const Q6Tile*>(weights.tiles + q4_tiles) + (tile - q4_tiles), first, count, x, staged);
    }

    const int lane = threadIdx.x % 32;
    float biases[LANE_ROWS];
#pragma unroll
    for (int row = 0; row < LANE_ROWS; row++) {
        biases[row] = weights.bias && blockIdx.z == 0 ? weights.bias[warp_row + lane / 4 + 8 * row] : 0.0f;
    }
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++) {
        const float2 norm = x.norm_factors(blockIdx.x * TOKEN_TILES + n);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int token = first_token + n * TILE_TOKENS + lane % 4 * 2 + i;
            if (token >= tokens) continue;
            const float scale = weights.scale * (i ? norm.y : norm.x);
            float* to = output + (size_t(token) * gridDim.z + blockIdx.z) * width + warp_row + lane / 4;
#pragma unroll
            for (int row = 0; row < LANE_ROWS; row++) to[8 * row] = sums[row / 2][n][row % 2 * 2 + i] * scale + biases[row];
        }
    }
}

// The warps of all the extra blocks divide the shrinks among them.
__device__ inline void shrink_all(const Shrunk& shrunk, const Activations& x, const LoraTile* tiles, int tile_count,
                                  int projections, int lora_blocks) {
    constexpr int WARPS = MATMUL_THREADS / 32;
    const int block = (blockIdx.z * lora_blocks + blockIdx.y) * gridDim.x + blockIdx.x;
    const int warps = gridDim.z * lora_blocks * gridDim.x * WARPS;
#pragma unroll 1
    for (int i = block * WARPS + threadIdx.x / 32; i < tile_count * projections * LORA_SPLITS; i += warps) {
        lora_shrink(shrunk, x, tiles[i / LORA_SPLITS / projections], i / LORA_SPLITS % projections, i % LORA_SPLITS);
    }
}

#define QUANTIZED_MATMUL(TOKENS, BLOCKS)                                                                               \
    BOUNDED_KERNEL(quantized_matmul_##TOKENS, MATMUL_THREADS, BLOCKS, float* output, const uint4* values,              \
                   const float* scales, const float* squares, int columns, float epsilon, const int* token_count,      \
                   const Q4Tile* tiles, const float* bias, int q4_blocks, float weight_scale, const StepCounts* counts, \
                   const LoraTile* lora_tiles, int projections, int lora_blocks, float* shrunk, int first_projection,  \
                   int max_rank) {                                                                                     \
        const Activations x{values, scales, squares, int(gridDim.x) * TOKENS, columns, epsilon};                        \
        if (int(blockIdx.y) < lora_blocks) {                                                                           \
            shrink_all({shrunk, first_projection, max_rank}, x, lora_tiles, counts->lora_tiles, projections, lora_blocks); \
        } else {                                                                                                       \
            quantized_matmul<TOKENS / TILE_TOKENS>(output, x, *token_count, {tiles, bias, q4_blocks, weight_scale},    \
                                                   blockIdx.y - lora_blocks, (gridDim.y - lora_blocks) * MATMUL_ROWS); \
        }                                                                                                              \
    }
QUANTIZED_MATMUL(8, 4)
QUANTIZED_MATMUL(16, 3)
QUANTIZED_MATMUL(24, 3)
QUANTIZED_MATMUL(32, 3)
QUANTIZED_MATMUL(40, 2)
QUANTIZED_MATMUL(48, 2)
QUANTIZED_MATMUL(56, 2)
QUANTIZED_MATMUL(64, 2)
