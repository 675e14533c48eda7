// The matmul of an encoder, which is compute-bound. The number of columns must be a multiple of 8.
//
// A block computes a square tile, and each of its four warps a quarter. Operands pass through two buffers of shared
// memory. Turing has no asynchronous copy, so the next stage waits in registers while the tensor cores work on this
// one.
//
// The grid is [row tiles of a group, column tiles, groups], so that blocks which run together share their operands in
// L2.
#pragma once
#include "operands.cuh"

constexpr int TILED_THREADS = 128;
constexpr int STAGE_CHUNKS = 4;

// An XOR swizzle that puts one chunk of eight consecutive rows in different banks, so ldmatrix has no bank conflict.
__device__ inline int swizzle(int row, int chunk) { return row * STAGE_CHUNKS + (chunk ^ (row / 2 % STAGE_CHUNKS)); }

template <typename Accumulator, int TILE>
__device__ void tiled_matmul(const DenseMatmul& matmul) {
    constexpr int LOADS = TILE * STAGE_CHUNKS / TILED_THREADS;
    constexpr int ROW_FRAGMENTS = TILE / 2 / 16;
    constexpr int COLUMN_FRAGMENTS = TILE / 2 / 8;
    __shared__ uint4 x_stages[2][TILE * STAGE_CHUNKS], weight_stages[2][TILE * STAGE_CHUNKS];

    const int first_row = (blockIdx.z * gridDim.x + blockIdx.x) * TILE;
    const int first_column = blockIdx.y * TILE;
    if (first_row >= matmul.rows) return;
    const int lane = threadIdx.x % 32;
    const int warp_row = threadIdx.x / 64 * (TILE / 2);
    const int warp_column = threadIdx.x / 32 % 2 * (TILE / 2);
    const int load_row = threadIdx.x / STAGE_CHUNKS;
    const int load_chunk = threadIdx.x % STAGE_CHUNKS;
    // Each group of 32 columns is permuted as it is loaded, so that a lane ends up with eight adjacent output columns
    // and writes them with one 16-byte store.
    const int load_column = load_row % 8 / 2 * 8 + load_row / 8 * 2 + load_row % 2;

    uint4 next_x[LOADS], next_weights[LOADS];
    float2 moments[LOADS] = {};
    // A row or column past the end repeats the last one, and is not stored.
    const auto load_stage = [&](int first_chunk) {
        const int chunk = first_chunk + load_chunk;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int row = min(first_row + 32 * i + load_row, matmul.rows - 1);
            const int column = min(first_column + 32 * i + load_column, matmul.columns - 1);
            next_x[i] = chunk < matmul.depth ? __ldg(matmul.x + (row * matmul.depth + chunk)) : uint4{};
            next_weights[i] = chunk < matmul.depth ? __ldg(matmul.weights + (column * matmul.depth + chunk)) : uint4{};
        }
    };

    Accumulator sums[ROW_FRAGMENTS][COLUMN_FRAGMENTS][4] = {};
    load_stage(0);
    for (int first_chunk = 0, stage = 0; first_chunk < matmul.depth; first_chunk += STAGE_CHUNKS, stage ^= 1) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            x_stages[stage][swizzle(32 * i + load_row, load_chunk)] = next_x[i];
            weight_stages[stage][swizzle(32 * i + load_row, load_chunk)] = next_weights[i];
            if (matmul.has_folded_norm) add_moments(moments[i], next_x[i]);
        }
        __syncthreads();
        load_stage(first_chunk + STAGE_CHUNKS);

#pragma unroll
        for (int chunk = 0; chunk < STAGE_CHUNKS; chunk += 2) {
            // Loads 16 rows of two chunks. The fragments are rows 0-7 and 8-15 of the first chunk, then those of the
            // second.
            const auto load_fragments = [&](uint32_t (&fragments)[4], const uint4* tile, int row) {
                load_matrices<false>(fragments,
                                     reinterpret_cast<const half*>(tile + swizzle(row + lane % 16, chunk + lane / 16)));
            };
            uint32_t a[ROW_FRAGMENTS][4];
#pragma unroll
            for (int m = 0; m < ROW_FRAGMENTS; m++) load_fragments(a[m], x_stages[stage], warp_row + 16 * m);
#pragma unroll
            for (int n = 0; n < COLUMN_FRAGMENTS; n += 2) {
                uint32_t b[4];
                load_fragments(b, weight_stages[stage], warp_column + 8 * n);
#pragma unroll
                for (int i = 0; i < 4; i++) {
#pragma unroll
                    for (int m = 0; m < ROW_FRAGMENTS; m++) {
                        mma_chunk(sums[m][n + i % 2], {a[m][i / 2 * 2], a[m][i / 2 * 2 + 1]}, b[i]);
                    }
                }
            }
        }
    }

    // Two blocks already fill a T4's shared memory, so the rows' scales reuse the memory of `x_stages`.
    float* row_scales = reinterpret_cast<float*>(x_stages);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const float scale =
            matmul.row_scale(min(first_row + 32 * i + load_row, matmul.rows - 1), row_moments(moments[i]));
        if (load_chunk == 0) row_scales[32 * i + load_row] = scale;
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < COLUMN_FRAGMENTS; n += 4) {
        const int column = first_column + warp_column + 8 * n + 8 * (lane % 4);
        if (column >= matmul.columns) return;
        float column_scales[8], bias[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            column_scales[i] = matmul.column_scale(column + i), bias[i] = matmul.bias[column + i];
#pragma unroll
        for (int half_fragment = 0; half_fragment < 2 * ROW_FRAGMENTS; half_fragment++) {
            const int row = warp_row + 8 * half_fragment + lane / 4;
            if (first_row + row >= matmul.rows) continue;
            const size_t index = size_t(first_row + row) * matmul.columns + column;
            const uint4 residual = matmul.residual ? *reinterpret_cast<const uint4*>(matmul.residual + index) : uint4{};
            const auto value = [&](int i) {
                const float sum = float(sums[half_fragment / 2][n + i / 2][half_fragment % 2 * 2 + i % 2]);
                return matmul.activate(sum * row_scales[row] * column_scales[i] + bias[i]);
            };
            const auto pair = [&](int i) {
                return pack_halves(value(2 * i) + low_half(word_of(residual, i)),
                                   value(2 * i + 1) + high_half(word_of(residual, i)));
            };
            *reinterpret_cast<uint4*>(matmul.output + index) = {pair(0), pair(1), pair(2), pair(3)};
        }
    }
}

DENSE_KERNEL(tiled_matmul_64_f16, TILED_THREADS, 4, tiled_matmul<float, 64>)
DENSE_KERNEL(tiled_matmul_64_int8, TILED_THREADS, 4, tiled_matmul<int, 64>)
DENSE_KERNEL(tiled_matmul_128_f16, TILED_THREADS, 2, tiled_matmul<float, 128>)
DENSE_KERNEL(tiled_matmul_128_int8, TILED_THREADS, 2, tiled_matmul<int, 128>)
