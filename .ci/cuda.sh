# Sourced by the scripts beside it: the CUDA toolkit in their cache, and the one build of the `cuda` feature.

install_cuda_toolkit() {
    [ -x "$cache/cuda/bin/nvdisasm" ] || micromamba create --quiet --yes --prefix "$cache/cuda" --channel conda-forge \
        cuda-version=13.0 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-driver-dev \
        libcublas-dev libcurand-dev cuda-nvrtc-dev cuda-cccl cuda-cuobjdump cuda-nvdisasm
}

use_cuda_toolkit() {
    export PATH="$PATH:$cache/cuda/bin" CUDA_HOME="$cache/cuda/targets/x86_64-linux"
    export CUDA_PATH="$CUDA_HOME" CUDA_ROOT="$CUDA_HOME" LIBRARY_PATH="$CUDA_HOME/lib:$CUDA_HOME/lib/stubs"
    NVCC_CCBIN="$(command -v g++)"
    # candle's kernels take a quarter of an hour to optimise, so the tests run them unoptimised. vivad's own ignore this.
    export NVCC_CCBIN NVCC_PREPEND_FLAGS=--Ofast-compile=max CUDAFORGE_THREADS=2
}

# `cargo test` on the test program of the `cuda` build. The crates that do no arithmetic are left unoptimised.
cargo_test_cuda() {
    local quick=() package
    for package in vivad vivad-{engine,server,checks,eval,cli}; do
        quick+=(--config "profile.release.package.$package.opt-level=0")
    done
    cargo test --release --workspace --locked --features cuda --test vivad "${quick[@]}" "$@"
}
