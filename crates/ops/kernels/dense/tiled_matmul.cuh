// The matmul of an encoder, which is compute-bound. The number of columns must be a multiple of 8.
//
// A block computes a square tile, and each of its four warps a quarter. Operands pass through two buffers of shared
// memory. Turing has no asynchronous copy, so the next stage waits in registers while the tensor cores work on this
// one. Fragments are read from shared memory one chunk ahead, and the barrier comes before a stage's last chunk. So the
// tensor cores have work while a warp waits there, and while the next stage's first fragments load.
//
// The grid is [row tiles of a group, column tiles, groups], so that blocks which run together share their operands in
// L2.
#pragma once
#include <type_traits>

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

    // A row or column past the end repeats the last one, and is not stored.
    unsigned x_offsets[LOADS], weight_offsets[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        x_offsets[i] = min(first_row + 32 * i + load_row, matmul.rows - 1) * matmul.depth;
        weight_offsets[i] = min(first_column + 32 * i + load_column, matmul.columns - 1) * matmul.depth;
    }
    // An int8 matmul has a depth of whole turns and no folded norm, so it is spared the code for both.
    constexpr bool IS_F16 = std::is_same_v<Accumulator, float>;
    uint4 next_x[LOADS], next_weights[LOADS];
    float2 moments[LOADS] = {};
    const auto load_stage = [&](int first_chunk) {
        const int chunk = first_chunk + load_chunk;
        const uint4* x = matmul.x + chunk;
        const uint4* weights = matmul.weights + chunk;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (chunk < matmul.depth) {
                next_x[i] = __ldg(x + x_offsets[i]);
                next_weights[i] = __ldg(weights + weight_offsets[i]);
            } else if (IS_F16) {
                next_x[i] = next_weights[i] = {};
            }
        }
    };
    const auto store_stage = [&](int stage) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            x_stages[stage][swizzle(load_row, load_chunk) + 32 * i * STAGE_CHUNKS] = next_x[i];
            weight_stages[stage][swizzle(load_row, load_chunk) + 32 * i * STAGE_CHUNKS] = next_weights[i];
        }
        if (IS_F16 && matmul.has_folded_norm) {
#pragma unroll
            for (int i = 0; i < LOADS; i++) add_moments(moments[i], next_x[i]);
        }
        __syncthreads();
    };
    // One chunk of the warp's rows and columns, 8 of them in each register.
    uint32_t a[2][TILE / 64][4], b[2][TILE / 64][4];
    const auto load_fragments = [&](int stage, int chunk) {
#pragma unroll
        for (int i = 0; i < TILE / 64; i++) {
            const int place = swizzle(lane, chunk) + 32 * i * STAGE_CHUNKS;
            load_matrices<false>(a[chunk % 2][i], reinterpret_cast<const half*>(x_stages[stage] + warp_row * STAGE_CHUNKS + place));
            load_matrices<false>(b[chunk % 2][i], reinterpret_cast<const half*>(weight_stages[stage] + warp_column * STAGE_CHUNKS + place));
        }
    };

    Accumulator sums[ROW_FRAGMENTS][COLUMN_FRAGMENTS][4] = {};
    load_stage(0);
    store_stage(0);
    load_stage(STAGE_CHUNKS);
    load_fragments(0, 0);
    // A turn over both buffers makes every address in shared memory a constant. In f16 there are no registers for that.
    constexpr int TURN_CHUNKS = (IS_F16 ? 1 : 2) * STAGE_CHUNKS;
#pragma unroll 1
    for (int first_chunk = 0, stage = 0; first_chunk < matmul.depth; first_chunk += TURN_CHUNKS) {
#pragma unroll
        for (int chunk = 0; chunk < TURN_CHUNKS; chunk++) {
            if ((chunk + 1) % STAGE_CHUNKS == 0) {
                stage ^= 1;
                store_stage(stage);
                load_stage(first_chunk + chunk + 1 + STAGE_CHUNKS);
            }
            load_fragments(stage, (chunk + 1) % STAGE_CHUNKS);
#pragma unroll
            for (int n = 0; n < COLUMN_FRAGMENTS; n++) {
#pragma unroll
                for (int m = 0; m < ROW_FRAGMENTS; m++) {
                    const uint32_t (&rows)[4] = a[chunk % 2][m / 2];
                    mma_chunk(sums[m][n], {rows[m % 2 * 2], rows[m % 2 * 2 + 1]}, b[chunk % 2][n / 4][n % 4]);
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
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float sum = float(sums[half_fragment / 2][n + i / 2][half_fragment % 2 * 2 + i % 2]);
                values[i] = (IS_F16 ? sum : sum * column_scales[i]) * row_scales[row] + bias[i];
            }
            if (matmul.gelu) {
#pragma unroll
                for (int i = 0; i < 8; i++) values[i] = gelu(values[i]);
            }
            const auto pair = [&](int i) {
                return pack_halves(values[2 * i] + low_half(word_of(residual, i)),
                                   values[2 * i + 1] + high_half(word_of(residual, i)));
            };
            *reinterpret_cast<uint4*>(matmul.output + index) = {pair(0), pair(1), pair(2), pair(3)};
        }
    }
}

DENSE_KERNEL(tiled_matmul_64_f16, TILED_THREADS, 4, tiled_matmul<float, 64>)
DENSE_KERNEL(tiled_matmul_64_int8, TILED_THREADS, 4, tiled_matmul<int, 64>)
DENSE_KERNEL(tiled_matmul_128_f16, TILED_THREADS, 2, tiled_matmul<float, 128>)
DENSE_KERNEL(tiled_matmul_128_int8, TILED_THREADS, 2, tiled_matmul<int, 128>)
