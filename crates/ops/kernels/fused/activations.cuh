// A matmul's input.
//
// It is f16, in the order in which tensor cores take it. For each 128 columns and 8 tokens there are four loads of 16
// bytes a lane, and lane (g, t) holds columns 32t to 32t + 31 of token g. `rows` is the step's bucket of tokens.
//
// Qwen3's activations exceed the range of f16, so each 256 columns of a token have a scale, which is a power of two. An
// RMS norm leaves its division to the matmul, and gives it each tile's sum of squares. So nothing that writes
// activations needs to see a whole row, and many blocks can share one.
#pragma once
#include "../reduce.cuh"

constexpr int TILE_TOKENS = 8;
constexpr int TILE_COLUMNS = 256;
constexpr int CHUNK_COLUMNS = 128;
constexpr int CHUNK_VECTORS = TILE_TOKENS * CHUNK_COLUMNS / 8;

__device__ inline int activation_index(int token, int column, int rows) {
    const int chunk = column / CHUNK_COLUMNS * (rows / TILE_TOKENS) + token / TILE_TOKENS;
    const int lane = token % TILE_TOKENS * 4 + column % CHUNK_COLUMNS / 32;
    return (chunk * CHUNK_VECTORS + column % 32 / 8 * 32 + lane) * 8 + column % 8;
}

// Scales and sums of squares are [columns / 256, rows].
__device__ inline int scale_index(int token, int column, int rows) { return column / TILE_COLUMNS * rows + token; }

// A warp writes 256 columns of a token, of which each lane holds the 8 from `column` on. The scale brings their absmax
// near 1024. It is bounded so that a matmul's sums stay finite when they are moved from one scale to another.
__device__ inline void store_activations(half* x, float* scales, int token, int column, int rows, const float (&values)[8]) {
    float max_abs = 0x1p-40f;
#pragma unroll
    for (int i = 0; i < 8; i++) max_abs = fmaxf(max_abs, fabsf(values[i]));
    max_abs = fminf(warp_reduce<Max>(max_abs), 0x1p60f);
    const float scale = __uint_as_float(__float_as_uint(max_abs) & 0x7f800000) * 0x1p-9f;
    const float down = 1.0f / scale;
    const auto pair = [&](int i) { return pack_halves(values[2 * i] * down, values[2 * i + 1] * down); };
    *reinterpret_cast<uint4*>(x + activation_index(token, column, rows)) = {pair(0), pair(1), pair(2), pair(3)};
    if (threadIdx.x % 32 == 0) scales[scale_index(token, column, rows)] = scale;
}

// The reader's side. In an mma's result, lane (g, t) holds tokens 2t and 2t + 1 of a tile of tokens.
struct Activations {
    const uint4* values;
    const float* scales;
    const float* squares;  // Null unless these are a norm's.
    int rows;
    int columns;
    float epsilon;

    __device__ int tiles() const { return columns / TILE_COLUMNS; }

    __device__ const uint4* chunk_at(int token_tile, int chunk) const {
        return values + (chunk * (rows / TILE_TOKENS) + token_tile) * CHUNK_VECTORS;
    }

    // The lane's two scales or sums of squares. Those of the next tile of tokens are 4 pairs further on.
    __device__ const float2* pair_at(const float* all, int token_tile, int tile) const {
        return reinterpret_cast<const float2*>(all + tile * rows + token_tile * TILE_TOKENS) + threadIdx.x % 4;
    }

    // What the norm multiplies the lane's two tokens by. The whole warp must call this.
    __device__ float2 norm_factors(int token_tile) const {
        if (!squares) return {1.0f, 1.0f};
        float2 sum = {};
#pragma unroll 2
        for (int tile = threadIdx.x % 32 / 4; tile < tiles(); tile += 8) {
            const float2 part = __ldg(pair_at(squares, token_tile, tile));
            sum = {sum.x + part.x, sum.y + part.y};
        }
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) {
            sum = {sum.x + __shfl_xor_sync(~0u, sum.x, distance), sum.y + __shfl_xor_sync(~0u, sum.y, distance)};
        }
        return {rsqrtf(__fdividef(sum.x, columns) + epsilon), rsqrtf(__fdividef(sum.y, columns) + epsilon)};
    }
};
