// Every kernel, as one module.
#include "turing.cuh"

#include "attention.cuh"
#include "low_rank.cuh"
#include "rows.cuh"
