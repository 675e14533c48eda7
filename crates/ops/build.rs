//! Compiles the CUDA kernels to PTX for sm_75. The driver translates that for any later card.

use std::{env, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()))
        // A check-only build may set these variables to skip optimising candle's kernels. Ours are always optimised.
        .env_remove("NVCC_PREPEND_FLAGS")
        .env_remove("NVCC_APPEND_FLAGS")
        .args(["--ptx", "-arch=compute_75", "-O3", "-std=c++17", "kernels/all.cu", "-o"])
        .arg(out.join("kernels.ptx"))
        .status()
        .expect("the cuda feature needs nvcc on PATH, or its path in NVCC");
    assert!(status.success(), "nvcc could not compile the kernels");
}
