// Whisper's greedy sampler: suppression, argmax and a log-probability. A block takes a row of logits. `src/greedy.rs`
// is the host's implementation.
#pragma once
#include "fused/sampler.cuh"

// A row's request is the token whose log-probability is wanted (NO_TOKEN for the argmax), then a bit set of the allowed
// tokens. Its result is the argmax token and that log-probability.
BOUNDED_KERNEL(greedy, SAMPLER_THREADS, 1, uint2* results, const half* logits, const uint32_t* requests,
               int vocabulary) {
    constexpr float SOFTMAX_CUTOFF = 16.0f;
    logits += size_t(blockIdx.x) * vocabulary;
    const uint32_t* request = requests + blockIdx.x * (1 + (vocabulary + 31) / 32);
    const auto allowed_logit = [&](int token) {
        return request[1 + token / 32] >> token % 32 & 1 ? float(logits[token]) : -INFINITY;
    };

    float max_logit = -INFINITY;
    // Zero times an infinity or a NaN is NaN, so this sum stays zero only if every logit is finite.
    float zero_if_finite = 0.0f;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += SAMPLER_THREADS) {
        max_logit = fmaxf(max_logit, allowed_logit(token));
        zero_if_finite += 0.0f * float(logits[token]);
    }
    max_logit = block_reduce<Max, SAMPLER_THREADS>(max_logit);
    zero_if_finite = block_reduce<Sum, SAMPLER_THREADS>(zero_if_finite);

    float total = 0.0f;
    // The token id is negated, so that a max reduction picks the lowest id among equal logits.
    float negated_best = -float(vocabulary);
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += SAMPLER_THREADS) {
        const float logit = allowed_logit(token);
        if (logit > max_logit - SOFTMAX_CUTOFF) total += expf(logit - max_logit);
        if (logit == max_logit) negated_best = fmaxf(negated_best, -float(token));
    }
    total = block_reduce<Sum, SAMPLER_THREADS>(total);
    const uint32_t best = uint32_t(-block_reduce<Max, SAMPLER_THREADS>(negated_best));
    if (threadIdx.x > 0) return;
    const float probed = request[0] < uint32_t(vocabulary) ? float(logits[request[0]]) : max_logit;
    const bool has_token = zero_if_finite == 0.0f && max_logit > -INFINITY;
    results[blockIdx.x] = {has_token ? best : NO_TOKEN, __float_as_uint(probed - max_logit - logf(total))};
}
