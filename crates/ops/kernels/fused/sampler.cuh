// The sampler: mask, penalties, temperature, top-k, top-p and the draw. A block turns a row of logits into a token.
// `src/sampler.rs` is the host's implementation, and explains the Gumbel-max draw.
//
// Top-k and top-p each keep the logits at or above a threshold, which is found by bisection. A thread first copies the
// few of its logits that could pass to the front of its own share of the row, so the bisection reads almost nothing.
#pragma once
#include "../reduce.cuh"
#include "step.cuh"

struct Penalty {
    uint32_t token;
    float factor;
    float offset;
};

struct SamplerRow {
    // `allowed` (the token mask, a bit set) and `penalties` (a list) are offsets in words from the start of the step's
    // inputs.
    int allowed;
    int penalties;
    int penalty_count;
    float temperature;
    int top_k;  // 0 keeps all.
    float top_p;
    uint32_t noise_key[2];
};

constexpr int SAMPLER_THREADS = 512;
constexpr uint32_t NO_TOKEN = 0xffffffff;

__device__ inline uint32_t mix_bits(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

__device__ inline float gumbel_noise(const SamplerRow& row, uint32_t token) {
    const uint32_t bits = mix_bits(mix_bits(token ^ row.noise_key[0]) + row.noise_key[1]);
    const float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
    return -logf(-log1pf(-uniform));
}

// Maps floats to unsigned integers of the same order, so that bisection can run on integers. `from_rank` is the
// inverse.
__device__ inline uint32_t to_rank(float value) {
    const uint32_t bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits ^ 0x80000000;
}
__device__ inline float from_rank(uint32_t rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000 : ~rank); }

// A thread owns every SAMPLER_THREADS-th logit of the row, and compacts its candidates to the front of that share.
// `places` holds each candidate's index in the share before compaction.
struct Candidates {
    float* logits;
    uint16_t* places;
    int count;

    template <typename Weight>
    __device__ float total(float threshold, Weight weight) const {
        float sum = 0.0f;
        for (int i = 0; i < count; i++) {
            const float logit = logits[i * SAMPLER_THREADS];
            if (logit >= threshold) sum += weight(logit);
        }
        return block_reduce<Sum, SAMPLER_THREADS>(sum);
    }

    // The highest threshold from `lowest` to `max_logit` at which the candidates' weights still add up to `target`.
    template <typename Weight>
    __device__ float bisect(float lowest, float max_logit, float target, Weight weight) const {
        uint32_t low = to_rank(lowest);
        uint32_t high = to_rank(max_logit);
        while (low < high) {
            const uint32_t middle = high - (high - low) / 2;
            if (total(from_rank(middle), weight) >= target) {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        return from_rank(low);
    }
};

// A lower bound for the top-k threshold: the k-th highest of the threads' own maxima, which at least k logits reach.
__device__ inline float top_k_bound(float own_peak, int k) {
    __shared__ float peaks[SAMPLER_THREADS];
    peaks[threadIdx.x] = own_peak;
    __syncthreads();
    int reaching = 0;
    for (int other = 0; other < SAMPLER_THREADS; other++) reaching += peaks[other] >= own_peak;
    return block_reduce<Max, SAMPLER_THREADS>(reaching >= k ? own_peak : -INFINITY);
}

// A row with a logit that is not finite, or with no token allowed, gives NO_TOKEN. The logits are overwritten.
BOUNDED_KERNEL(sample, SAMPLER_THREADS, 1, uint32_t* tokens, float* logits, uint16_t* places, const StepCounts* counts,
               const SamplerRow* rows, int vocabulary, int row_stride) {
    if (int(blockIdx.x) >= counts->logit_rows) return;
    const SamplerRow row = rows[blockIdx.x];
    const uint32_t* words = reinterpret_cast<const uint32_t*>(counts);
    const size_t first = size_t(blockIdx.x) * row_stride + threadIdx.x;
    Candidates candidates{logits + first, places + first, 0};
    const int share = (vocabulary - int(threadIdx.x) + SAMPLER_THREADS - 1) / SAMPLER_THREADS;

    const Penalty* penalties = reinterpret_cast<const Penalty*>(words + row.penalties);
    for (int i = threadIdx.x; i < row.penalty_count; i += SAMPLER_THREADS) {
        float& logit = logits[size_t(blockIdx.x) * row_stride + penalties[i].token];
        logit = (logit > 0.0f ? logit / penalties[i].factor : logit * penalties[i].factor) - penalties[i].offset;
    }
    __syncthreads();

    bool finite = true;
    // Loads come in batches, so that their latencies overlap although `visit` may write.
    const auto for_each_allowed = [&](auto visit) {
        constexpr int BATCH = 8;
        for (int start = 0; start < share; start += BATCH) {
            float loaded[BATCH];
            uint32_t allowed[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const int offset = min(start + i, share - 1) * SAMPLER_THREADS;
                const int word = (offset + threadIdx.x) / 32;
                loaded[i] = candidates.logits[offset];
                allowed[i] = words[row.allowed + word];
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                finite &= fabsf(loaded[i]) < INFINITY;
                if (start + i >= share || !(allowed[i] >> threadIdx.x % 32 & 1)) continue;
                visit(start + i, loaded[i]);
            }
        }
    };
    float best = -INFINITY;
    int best_place = 0;
    const auto keep_best = [&](int place, float score) {
        if (score > best) best = score, best_place = place;
    };
    for_each_allowed(keep_best);
    const float max_logit = block_reduce<Max, SAMPLER_THREADS>(finite ? best : INFINITY);
    if (fabsf(max_logit) == INFINITY) {
        if (threadIdx.x == 0) tokens[blockIdx.x] = NO_TOKEN;
        return;
    }

    if (row.temperature > 0.0f) {
        const auto probability = [&](float logit) { return expf((logit - max_logit) / row.temperature); };
        float threshold = row.top_k ? top_k_bound(best, row.top_k) : -INFINITY;
        for_each_allowed([&](int place, float logit) {
            if (logit < threshold) return;
            candidates.logits[candidates.count * SAMPLER_THREADS] = logit;
            candidates.places[candidates.count++ * SAMPLER_THREADS] = place;
        });
        if (row.top_k) threshold = candidates.bisect(threshold, max_logit, row.top_k, [](float) { return 1.0f; });
        if (row.top_p < 1.0f) {
            threshold = candidates.bisect(threshold, max_logit, row.top_p * candidates.total(threshold, probability), probability);
        }
        best = -INFINITY;
        for (int i = 0; i < candidates.count; i++) {
            const float logit = candidates.logits[i * SAMPLER_THREADS];
            if (logit < threshold) continue;
            const int place = candidates.places[i * SAMPLER_THREADS];
            keep_best(place, (logit - max_logit) / row.temperature + gumbel_noise(row, place * SAMPLER_THREADS + threadIdx.x));
        }
    }
    // Of equal scores, the lowest token wins. A float holds every token's number exactly.
    const bool wins = best == block_reduce<Max, SAMPLER_THREADS>(best);
    const float token = -block_reduce<Max, SAMPLER_THREADS>(wins ? -float(best_place * SAMPLER_THREADS + threadIdx.x) : -INFINITY);
    if (threadIdx.x == 0) tokens[blockIdx.x] = uint32_t(token);
}
