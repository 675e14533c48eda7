// The description of a fused LLM step.
//
// All that differs from one step to the next is read from device memory, so a CUDA graph can replay the step. A grid
// covers the graph's bucket of tokens, and the warps past the step's own count return at once.
// `src/gpu/fused/inputs.rs` has the same structs.
#pragma once
#include "../turing.cuh"

struct StepCounts {
    int tokens;
    int logit_rows;
    // The first `prefill_tiles` of the attention tiles are `prefill_attention`'s, and the rest `paged_attention`'s.
    int prefill_tiles;
    int attention_tiles;
    int lora_tiles;
};

struct Adapter {
    const half* factors;    // Null for no adapter.
    const uint32_t* index;  // An offset into `factors` and a rank, for each projection of the model.
};

struct Token {
    int position;
    int cache_row;
    // The range of the token's split-KV attention states, which `merge_attention_states` merges.
    int first_state;
    int states;
    Adapter adapter;
};
