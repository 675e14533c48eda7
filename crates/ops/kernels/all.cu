// Every kernel, as one module.
#include "turing.cuh"

#include "kernels.cuh"
