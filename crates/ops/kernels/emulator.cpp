// Runs the CUDA kernels on the CPU, so that their indexing and their launch code can be tested with no GPU.
// Each CUDA thread is a fibre. It shows nothing about speed, races, or the instructions in turing.cuh.
//
//     c++ -std=c++17 -O2 -fno-strict-aliasing -shared -fPIC emulator.cpp -o emulator.so
#include <math.h>
#include <stdint.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
using half = _Float16;
using std::min;
struct alignas(16) uint4 { uint32_t x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned MAX_THREADS = 256;
static ucontext_t scheduler, fibres[MAX_THREADS];
static char stacks[MAX_THREADS][1 << 15];
static bool finished[MAX_THREADS];
static unsigned threads, progress;
static std::function<void()> body;

struct Barrier {
    unsigned arrived = 0, round = 0;

    void wait(unsigned members) {
        const unsigned mine = round;
        progress++;
        if (++arrived == members) arrived = 0, round++;
        while (round == mine) swapcontext(&fibres[threadIdx.x], &scheduler);
    }
};
static Barrier block, warps[MAX_THREADS / 32];

// Returns what each lane of the warp offered. Two buffers let a lane run ahead by one exchange.
template <typename T>
const T* exchange(T mine) {
    static T offers[2][MAX_THREADS];
    Barrier& warp = warps[threadIdx.x / 32];
    T* buffer = offers[warp.round % 2];
    buffer[threadIdx.x] = mine;
    warp.wait(32);
    return buffer + threadIdx.x / 32 * 32;
}

static void run_block() {
    for (unsigned i = 0; i < threads; i++) {
        finished[i] = false;
        getcontext(&fibres[i]);
        fibres[i].uc_stack.ss_sp = stacks[i];
        fibres[i].uc_stack.ss_size = sizeof stacks[i];
        fibres[i].uc_link = &scheduler;
        makecontext(&fibres[i], [] { body(), finished[threadIdx.x] = true, progress++; }, 0);
    }
    while (!std::all_of(finished, finished + threads, [](bool done) { return done; })) {
        const unsigned before = progress;
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibres[threadIdx.x]);
        }
        if (progress == before) fputs("threads wait at a barrier that others never reach\n", stderr), abort();
    }
}

template <typename T>
T read(uint64_t slot) {
    T value;
    memcpy(&value, &slot, sizeof value);
    return value;
}

template <typename... P, size_t... I>
void call(void (*kernel)(P...), const uint64_t* arguments, std::index_sequence<I...>) {
    kernel(read<P>(arguments[I])...);
}

static std::mutex one_at_a_time;

template <typename... P>
size_t launch(void (*kernel)(P...), const unsigned* grid, unsigned block_threads, const uint64_t* arguments, size_t count) {
    if (count != sizeof...(P)) return sizeof...(P);
    const std::lock_guard lock(one_at_a_time);
    body = [&] { call(kernel, arguments, std::index_sequence_for<P...>()); };
    gridDim = {grid[0], grid[1], grid[2]};
    threads = block_threads;
    for (blockIdx.z = 0; blockIdx.z < grid[2]; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++) run_block();
    return count;
}

struct Pair { half low, high; };

}  // namespace emulator

#define KERNEL(name, ...)                                                                                       \
    static void name(__VA_ARGS__);                                                                              \
    extern "C" size_t emulate_##name(const unsigned* grid, unsigned threads, const uint64_t* slots, size_t count) { \
        return emulator::launch(name, grid, threads, slots, count);                                             \
    }                                                                                                           \
    static void name(__VA_ARGS__)

static void __syncthreads() { emulator::block.wait(emulator::threads); }
static float rsqrtf(float value) { return 1.0f / sqrtf(value); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
    return emulator::exchange(value)[threadIdx.x % 32 ^ distance];
}

static uint32_t pack_halves(float low, float high) {
    const emulator::Pair pair{half(low), half(high)};
    return *reinterpret_cast<const uint32_t*>(&pair);
}

static void mma_16x8x8(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
    struct Operands { float a[2][2], b[2]; };
    const auto value = [](uint32_t pair, int i) { return float(reinterpret_cast<const half*>(&pair)[i]); };
    const Operands* lanes = emulator::exchange(
        Operands{{{value(a[0], 0), value(a[0], 1)}, {value(a[1], 0), value(a[1], 1)}}, {value(b, 0), value(b, 1)}});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] += lanes[4 * g + k / 2].a[i / 2][k % 2] * lanes[4 * (2 * t + i % 2) + k / 2].b[k % 2];
}

template <bool TRANSPOSE>
void load_matrices(uint32_t (&out)[4], const half* row) {
    if (reinterpret_cast<uintptr_t>(row) % 16) fputs("ldmatrix was given a row that is not aligned\n", stderr), abort();
    const half* const* rows = emulator::exchange(row);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int m = 0; m < 4; m++, rows += 8) {
        const emulator::Pair pair = TRANSPOSE ? emulator::Pair{rows[2 * t][g], rows[2 * t + 1][g]}
                                              : emulator::Pair{rows[g][2 * t], rows[g][2 * t + 1]};
        memcpy(&out[m], &pair, sizeof pair);
    }
}

#include "attention.cuh"
#include "low_rank.cuh"
#include "rows.cuh"
