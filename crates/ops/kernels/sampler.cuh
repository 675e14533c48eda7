// The sampler: mask, penalties, temperature, top-k, top-p and the draw. A block turns a row of logits into a token and
// its log-probability. `src/gpu/sampler.rs` writes its requests.
// `src/sampler.rs` is the host's implementation, and explains the Gumbel-max draw.
//
// Top-k and top-p each keep the logits at or above a threshold, which is found by bisection. A thread first copies the
// few of its logits that could pass to the front of its own share of the row, so the bisection reads almost nothing.
#pragma once
#include "reduce.cuh"

struct Penalty {
    uint32_t token;
    float factor;
    float offset;
};

struct SamplerRow {
    // `allowed` (the token mask, a bit set) and `penalties` (a list) are offsets in words from the start of the
    // requests. With `allowed` at 0, every token is.
    int allowed;
    int penalties;
    int penalty_count;
    float temperature;
    int top_k;  // 0 keeps all.
    float top_p;
    uint32_t noise_key[2];
    uint32_t probe;  // The token whose log-probability is wanted: NO_TOKEN for none, SAMPLED_TOKEN for the result's.
};

constexpr int SAMPLER_THREADS = 512;
constexpr uint32_t NO_TOKEN = 0xffffffff;
constexpr uint32_t SAMPLED_TOKEN = 0xfffffffe;
constexpr float SOFTMAX_CUTOFF = 20.0f;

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
template <typename Logit>
struct Candidates {
    Logit* logits;
    uint16_t* places;
    int count;

    template <typename Weight>
    __device__ float total(float threshold, Weight weight) const {
        float sum = 0.0f;
        for (int i = 0; i < count; i++) {
            const float logit = float(logits[i * SAMPLER_THREADS]);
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

// `results` gets every row's token, and then every row's log-probability. A row with a logit that is not finite, or
// with no token allowed, gives NO_TOKEN. Penalties and a temperature overwrite the logits, and a temperature needs
// `places`.
template <typename Logit>
__device__ inline void sample_row(uint32_t* results, Logit* logits, uint16_t* places, const uint32_t* words,
                                  int vocabulary, int row_stride) {
    const SamplerRow row = reinterpret_cast<const SamplerRow*>(words)[blockIdx.x];
    const size_t row_start = size_t(blockIdx.x) * row_stride;
    logits += row_start;
    Candidates<Logit> candidates{logits + threadIdx.x, places + row_start + threadIdx.x, 0};
    const auto give = [&](uint32_t token, float logprob) {
        results[blockIdx.x] = token;
        results[gridDim.x + blockIdx.x] = __float_as_uint(logprob);
    };
    const int share = (vocabulary - int(threadIdx.x) + SAMPLER_THREADS - 1) / SAMPLER_THREADS;

    const Penalty* penalties = reinterpret_cast<const Penalty*>(words + row.penalties);
    for (int i = threadIdx.x; i < row.penalty_count; i += SAMPLER_THREADS) {
        const Penalty penalty = penalties[i];
        const float logit = float(logits[penalty.token]);
        logits[penalty.token] = Logit((logit > 0.0f ? logit / penalty.factor : logit * penalty.factor) - penalty.offset);
    }
    __syncthreads();
    const bool has_probe = row.probe < uint32_t(vocabulary);
    const float probed = has_probe ? float(logits[row.probe]) : 0.0f;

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
                loaded[i] = float(candidates.logits[offset]);
                allowed[i] = row.allowed ? words[row.allowed + word] : ~0u;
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
    float best_logit = 0.0f;
    int best_place = 0;
    const auto keep_best = [&](int place, float logit, float score) {
        if (score > best) best = score, best_logit = logit, best_place = place;
    };
    for_each_allowed([&](int place, float logit) { keep_best(place, logit, logit); });
    const float max_logit = block_reduce<Max, SAMPLER_THREADS>(finite ? best : INFINITY);
    if (fabsf(max_logit) == INFINITY) {
        if (threadIdx.x == 0) give(NO_TOKEN, 0.0f);
        return;
    }

    float total = 0.0f;
    if (row.probe != NO_TOKEN) {
        for_each_allowed([&](int, float logit) {
            if (logit > max_logit - SOFTMAX_CUTOFF) total += expf(logit - max_logit);
        });
        total = block_reduce<Sum, SAMPLER_THREADS>(total);
    }

    if (row.temperature > 0.0f) {
        const auto probability = [&](float logit) { return expf((logit - max_logit) / row.temperature); };
        float threshold = row.top_k ? top_k_bound(best, row.top_k) : -INFINITY;
        for_each_allowed([&](int place, float logit) {
            if (logit < threshold) return;
            candidates.logits[candidates.count * SAMPLER_THREADS] = Logit(logit);
            candidates.places[candidates.count++ * SAMPLER_THREADS] = place;
        });
        if (row.top_k) threshold = candidates.bisect(threshold, max_logit, row.top_k, [](float) { return 1.0f; });
        if (row.top_p < 1.0f) {
            threshold = candidates.bisect(threshold, max_logit, row.top_p * candidates.total(threshold, probability), probability);
        }
        best = -INFINITY;
        for (int i = 0; i < candidates.count; i++) {
            const float logit = float(candidates.logits[i * SAMPLER_THREADS]);
            if (logit < threshold) continue;
            const int place = candidates.places[i * SAMPLER_THREADS];
            const float noise = gumbel_noise(row, place * SAMPLER_THREADS + threadIdx.x);
            keep_best(place, logit, (logit - max_logit) / row.temperature + noise);
        }
    }
    // Of equal scores, the lowest token wins. A float holds every token's number exactly.
    const bool wins = best == block_reduce<Max, SAMPLER_THREADS>(best);
    const float own = float(best_place * SAMPLER_THREADS + threadIdx.x);
    if (own != -block_reduce<Max, SAMPLER_THREADS>(wins ? -own : -INFINITY)) return;
    give(uint32_t(own), row.probe == NO_TOKEN ? 0.0f : (has_probe ? probed : best_logit) - max_logit - logf(total));
}

BOUNDED_KERNEL(sample, SAMPLER_THREADS, 1, uint32_t* results, float* logits, uint16_t* places, const uint32_t* requests,
               int vocabulary, int row_stride) {
    sample_row(results, logits, places, requests, vocabulary, row_stride);
}

BOUNDED_KERNEL(sample_f16, SAMPLER_THREADS, 1, uint32_t* results, half* logits, uint16_t* places,
               const uint32_t* requests, int vocabulary, int row_stride) {
    sample_row(results, logits, places, requests, vocabulary, row_stride);
}
