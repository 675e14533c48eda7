// Every kernel, as one module.
#include "turing.cuh"

#include "attention.cuh"
#include "rows.cuh"
