// LoRA on the plain path, for a batch in which each token has its own adapter, or none.
#pragma once
#include "rows.cuh"

struct TokenAdapter {
    const half* values;
    const uint32_t* index;  // An offset into `values` and a rank, for each projection.
};

// LoRA shrink, x · Aᵀ. A block takes one token and one row of its adapter's A matrix (`down`).
KERNEL(lora_shrink_token, float* middle, const float* input, const TokenAdapter* table, int projection, int inputs) {
    const TokenAdapter adapter = table[blockIdx.x];
    if (!adapter.values || blockIdx.y >= adapter.index[2 * projection + 1]) return;
    const half* down = adapter.values + adapter.index[2 * projection] + size_t(blockIdx.y) * inputs;
    input += size_t(blockIdx.x) * inputs;
    float sum = 0.0f;
    for (int i = threadIdx.x; i < inputs; i += ROW_THREADS) sum += float(down[i]) * input[i];
    sum = block_reduce<Sum, ROW_THREADS>(sum);
    if (threadIdx.x == 0) middle[blockIdx.x * gridDim.y + blockIdx.y] = sum;
}

// LoRA expand, base + middle · B. A thread takes one element of the output.
KERNEL(lora_expand_token, float* output, const float* base, const float* middle, const TokenAdapter* table, int projection,
       int inputs, int outputs, int max_rank) {
    const int column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= outputs) return;
    const TokenAdapter adapter = table[blockIdx.x];
    float sum = 0.0f;
    if (adapter.values) {
        const int rank = adapter.index[2 * projection + 1];
        const half* up = adapter.values + adapter.index[2 * projection] + size_t(rank) * inputs + column;
        for (int r = 0; r < rank; r++) sum += middle[blockIdx.x * max_rank + r] * float(up[size_t(r) * outputs]);
    }
    const size_t at = size_t(blockIdx.x) * outputs + column;
    output[at] = base[at] + sum;
}
