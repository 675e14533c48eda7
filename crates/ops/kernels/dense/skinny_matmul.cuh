// The matmul of a decode step, which has few rows and is bound by reading the weights.
//
// A block takes 16 columns, and its warps divide the depth. Operands go straight from global memory to the tensor
// cores: a lane loads the same chunk of both, and the order of a dot product's terms does not matter. The grid is
// [groups of ROWS rows, blocks of columns].
#pragma once
#include "operands.cuh"

constexpr int SKINNY_WARPS = 8;
constexpr int SKINNY_COLUMNS = 16;
// How many loads a lane has in flight for each of its two columns. Five cover a depth of 1,280 in f16.
constexpr int SKINNY_LOADS = 5;

template <typename Accumulator, int ROWS>
__device__ void skinny_matmul(const DenseMatmul& matmul) {
    constexpr int FRAGMENTS = ROWS / 8;
    constexpr int BLOCK_CHUNKS = 4 * SKINNY_WARPS;
    __shared__ Accumulator warp_sums[SKINNY_WARPS][ROWS][SKINNY_COLUMNS];
    __shared__ float2 warp_moments[SKINNY_WARPS][ROWS];

    const int warp = threadIdx.x / 32;
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const int first_row = blockIdx.x * ROWS;
    const int first_column = blockIdx.y * SKINNY_COLUMNS;

    Accumulator sums[FRAGMENTS][4] = {};
    float2 moments[FRAGMENTS] = {};
    for (int first_chunk = 4 * warp; first_chunk < matmul.depth; first_chunk += SKINNY_LOADS * BLOCK_CHUNKS) {
        uint4 weights[SKINNY_LOADS][2];
#pragma unroll
        for (int i = 0; i < 2 * SKINNY_LOADS; i++) {
            const int chunk = first_chunk + i / 2 * BLOCK_CHUNKS + t;
            const int column = min(first_column + g + 8 * (i % 2), matmul.columns - 1);
            weights[i / 2][i % 2] =
                chunk < matmul.depth ? load_streaming(matmul.weights + (column * matmul.depth + chunk)) : uint4{};
        }
#pragma unroll
        for (int i = 0; i < SKINNY_LOADS; i++) {
            const int chunk = first_chunk + i * BLOCK_CHUNKS + t;
            if (chunk - t >= matmul.depth) continue;
#pragma unroll
            for (int n = 0; n < FRAGMENTS; n++) {
                const int row = min(first_row + 8 * n + g, matmul.rows - 1);
                const uint4 x = chunk < matmul.depth ? __ldg(matmul.x + (row * matmul.depth + chunk)) : uint4{};
                if (matmul.has_folded_norm) add_moments(moments[n], x);
#pragma unroll
                for (int word = 0; word < 4; word++) {
                    mma_chunk(sums[n], {word_of(weights[i][0], word), word_of(weights[i][1], word)}, word_of(x, word));
                }
            }
        }
    }

#pragma unroll
    for (int n = 0; n < FRAGMENTS; n++) {
#pragma unroll
        for (int i = 0; i < 4; i++) warp_sums[warp][8 * n + 2 * t + i % 2][g + i / 2 * 8] = sums[n][i];
        if (!matmul.has_folded_norm) continue;
        const float2 of_row = row_moments(moments[n]);
        if (t == 0) warp_moments[warp][8 * n + g] = of_row;
    }
    __syncthreads();

    for (int element = threadIdx.x; element < ROWS * SKINNY_COLUMNS; element += 32 * SKINNY_WARPS) {
        const int own_row = element / SKINNY_COLUMNS;
        const int row = first_row + own_row;
        const int column = first_column + element % SKINNY_COLUMNS;
        if (row >= matmul.rows || column >= matmul.columns) continue;
        Accumulator sum = 0;
        float2 of_row = {};
#pragma unroll
        for (int part = 0; part < SKINNY_WARPS; part++) {
            sum += warp_sums[part][own_row][element % SKINNY_COLUMNS];
            if (matmul.has_folded_norm)
                of_row.x += warp_moments[part][own_row].x, of_row.y += warp_moments[part][own_row].y;
        }
        const size_t index = size_t(row) * matmul.columns + column;
        const float scale = matmul.row_scale(row, of_row) * matmul.column_scale(column);
        float value = float(sum) * scale + matmul.bias[column];
        if (matmul.gelu) value = gelu(value);
        matmul.output[index] = half(matmul.residual ? value + float(matmul.residual[index]) : value);
    }
}

DENSE_KERNEL(skinny_matmul_8_f16, 32 * SKINNY_WARPS, 2, skinny_matmul<float, 8>)
DENSE_KERNEL(skinny_matmul_8_int8, 32 * SKINNY_WARPS, 2, skinny_matmul<int, 8>)
DENSE_KERNEL(skinny_matmul_32_f16, 32 * SKINNY_WARPS, 2, skinny_matmul<float, 32>)
DENSE_KERNEL(skinny_matmul_32_int8, 32 * SKINNY_WARPS, 2, skinny_matmul<int, 32>)
