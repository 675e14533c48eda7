// The kernels, for nvcc and for the emulator. Each has defined the names in turing.cuh before this.
#pragma once
#include "attention.cuh"
#include "fused/lora.cuh"
#include "fused/paged_attention.cuh"
#include "fused/quantized_matmul.cuh"
#include "fused/repack.cuh"
#include "fused/rows.cuh"
#include "fused/sampler.cuh"
#include "lora.cuh"
#include "rows.cuh"
