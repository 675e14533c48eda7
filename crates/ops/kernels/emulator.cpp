// Runs the CUDA kernels on the CPU, so that their indexing and their launch code can be tested with no GPU.
// Each CUDA thread is a fibre. It shows nothing about speed or about the instructions in turing.cuh.
//
// A warp runs until it reaches a block-wide barrier, and only then does the next one start, so a barrier that is
// missing between warps usually shows. A misaligned access traps, as it does on a card.
//
//     c++ -std=c++17 -O2 -march=native -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error \
//         -shared -fPIC emulator.cpp -o emulator.so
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

#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
using half = _Float16;
using std::min;
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned MAX_THREADS = 512;

[[noreturn]] static void fail(const char* reason) {
    fprintf(stderr, "emulator: %s\n", reason);
    abort();
}

// The compiler's own jump buffer. Switching through it takes nanoseconds, where swapcontext makes a system call.
using Context = void* [5];
static Context scheduler;
static Context fibres[MAX_THREADS];

// `noipa` keeps the compiler from concluding that these return, or that they change nothing.
__attribute__((noipa)) static void resume(Context context) { __builtin_longjmp(context, 1); }

__attribute__((noipa)) static void enter(const ucontext_t* start) { setcontext(start); }

__attribute__((noipa)) static void switch_to(Context from, Context to) {
    if (!__builtin_setjmp(from)) resume(to);
}

__attribute__((noipa)) static void start_fibre(const ucontext_t* start) {
    if (!__builtin_setjmp(scheduler)) enter(start);
}

enum class Stop { WARP_EXCHANGE, BLOCK_BARRIER, FINISHED };
static Stop warp_stop;
static std::function<void()> body;

// The lanes of a warp run in order up to their next stop, which must be the same one.
static void stop(Stop reason) {
    const unsigned thread = threadIdx.x;
    if (thread % 32 == 0) warp_stop = reason;
    if (warp_stop != reason) fail("the lanes of a warp do not reach the same shuffle, mma or barrier");
    if (thread % 32 < 31) {
        switch_to(fibres[thread], fibres[++threadIdx.x]);
    } else if (reason == Stop::WARP_EXCHANGE) {
        switch_to(fibres[thread], fibres[threadIdx.x -= 31]);
    } else {
        switch_to(fibres[thread], scheduler);
    }
}

static void make_fibres() {
    static char stacks[MAX_THREADS][(1 << 15) + 320];
    static ucontext_t start;
    for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++) {
        getcontext(&start);
        start.uc_stack.ss_sp = stacks[threadIdx.x];
        start.uc_stack.ss_size = sizeof stacks[0];
        makecontext(&start, [] {
            switch_to(fibres[threadIdx.x], scheduler);
            for (;;) body(), stop(Stop::FINISHED);
        }, 0);
        start_fibre(&start);
    }
}

static void run_block(unsigned threads) {
    for (unsigned finished = 0; finished < threads;) {
        for (unsigned first = 0; first < threads; first += 32) {
            switch_to(scheduler, fibres[threadIdx.x = first]);
            finished += warp_stop == Stop::FINISHED ? 32 : 0;
        }
        if (finished % threads) fail("threads wait at a barrier that others never reach");
    }
}

// Returns the value that each lane of the warp passed in. It is double-buffered, so the first lanes can start the next
// exchange while the last ones still read this one.
template <typename T>
const T* exchange(T mine) {
    static T offers[2][32];
    static unsigned turn;
    T* buffer = offers[turn % 2];
    buffer[threadIdx.x % 32] = mine;
    turn += threadIdx.x % 32 == 31;
    stop(Stop::WARP_EXCHANGE);
    return buffer;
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

// Tests break a kernel on purpose by naming it in a variable.
static bool is_named(const char* variable, const char* kernel) {
    return getenv(variable) && !strcmp(getenv(variable), kernel);
}

static void run_grid(const char* kernel, const unsigned* grid, unsigned threads, std::function<void()> thread) {
    static std::mutex one_at_a_time;
    static std::once_flag made;
    const std::lock_guard lock(one_at_a_time);
    std::call_once(made, make_fibres);
    if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535 || threads % 32 || threads > MAX_THREADS) {
        fail("a launch has a shape that is not allowed");
    }
    if (is_named("VIVAD_EMULATOR_CRASH", kernel)) _Exit(70);
    if (is_named("VIVAD_EMULATOR_SKIP", kernel)) return;
    body = thread;
    gridDim = {grid[0], grid[1], grid[2]};
    for (blockIdx.z = 0; blockIdx.z < grid[2]; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid[1]; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < grid[0]; blockIdx.x++) run_block(threads);
}

template <typename... P>
size_t launch(const char* name, void (*kernel)(P...), const unsigned* grid, unsigned threads, const uint64_t* arguments,
              size_t count) {
    if (count == sizeof...(P)) run_grid(name, grid, threads, [&] { call(kernel, arguments, std::index_sequence_for<P...>()); });
    return sizeof...(P);
}

struct Pair { half low, high; };

static uint32_t to_bits(Pair pair) { return *reinterpret_cast<const uint32_t*>(&pair); }

}  // namespace emulator

#define KERNEL(name, ...)                                                                                           \
    static void name(__VA_ARGS__);                                                                                  \
    extern "C" size_t emulate_##name(const unsigned* grid, unsigned threads, const uint64_t* slots, size_t count) { \
        return emulator::launch(#name, name, grid, threads, slots, count);                                          \
    }                                                                                                               \
    static void name(__VA_ARGS__)
#define BOUNDED_KERNEL(name, threads, blocks, ...) KERNEL(name, __VA_ARGS__)

static void __syncthreads() { emulator::stop(emulator::Stop::BLOCK_BARRIER); }
static float rsqrtf(float value) { return 1.0f / sqrtf(value); }
static float __uint_as_float(uint32_t bits) { return emulator::read<float>(bits); }
static uint32_t __float_as_uint(float value) { return *reinterpret_cast<const uint32_t*>(&value); }
static uint4 load_streaming(const uint4* from) { return *from; }
static uint32_t and_or(uint32_t bits, uint32_t mask, uint32_t set) { return (bits & mask) | set; }

template <typename T>
T __ldg(const T* from) { return *from; }

static float __shfl_xor_sync(unsigned, float value, int distance) {
    return emulator::exchange(value)[threadIdx.x % 32 ^ distance];
}

static uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    const auto byte = [&](int i) { return uint32_t((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

static uint32_t pack_halves(float low, float high) { return emulator::to_bits({half(low), half(high)}); }
static float low_half(uint32_t pair) { return emulator::read<half>(pair); }
static float high_half(uint32_t pair) { return emulator::read<half>(pair >> 16); }

__attribute__((noinline)) static uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    return pack_halves(low_half(a) * low_half(b) + low_half(c), high_half(a) * high_half(b) + high_half(c));
}
static uint32_t mul_halves(uint32_t a, uint32_t b) { return fma_halves(a, b, 0x80008000); }
static uint32_t sub_halves(uint32_t a, uint32_t b) { return fma_halves(b, 0xbc00bc00, a); }

// Each lane stores its fragments of both operands, and the last lane computes the matmul for the whole warp.
__attribute__((noinline, no_sanitize("alignment")))
static void mma_16x8x8(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
    using Row = float __attribute__((vector_size(32)));
    static float left[16][8];
    static Row right[8];
    static Row product[16];
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    for (int h = 0; h < 2; h++) left[g + 8 * h][2 * t] = low_half(a[h]), left[g + 8 * h][2 * t + 1] = high_half(a[h]);
    right[2 * t][g] = low_half(b);
    right[2 * t + 1][g] = high_half(b);
    if (threadIdx.x % 32 == 31) {
        for (int row = 0; row < 16; row++) {
            Row sum = {};
            for (int k = 0; k < 8; k++) sum += left[row][k] * right[k];
            product[row] = sum;
        }
    }
    emulator::stop(emulator::Stop::WARP_EXCHANGE);
    for (int i = 0; i < 4; i++) sums[i] += product[g + i / 2 * 8][2 * t + i % 2];
}

__attribute__((noinline, no_sanitize("alignment")))
static void mma_int8_16x8x16(int (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
    struct Offer { int8_t a[2][4], b[4]; } mine;
    memcpy(mine.a, a, sizeof mine.a);
    memcpy(mine.b, &b, sizeof mine.b);
    const Offer* lanes = emulator::exchange(mine);
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++) sums[i] += lanes[4 * g + k / 4].a[i / 2][k % 4] * lanes[4 * (2 * t + i % 2) + k / 4].b[k % 4];
    }
}

template <bool TRANSPOSE>
void load_matrices(uint32_t (&out)[4], const half* row) {
    if (reinterpret_cast<uintptr_t>(row) % 16) emulator::fail("ldmatrix was given a row that is not aligned");
    const half* const* rows = emulator::exchange(row);
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    for (int m = 0; m < 4; m++, rows += 8) {
        out[m] = TRANSPOSE ? emulator::to_bits({rows[2 * t][g], rows[2 * t + 1][g]})
                           : emulator::to_bits({rows[g][2 * t], rows[g][2 * t + 1]});
    }
}

#include "kernels.cuh"
