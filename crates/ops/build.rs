//! Compiles the CUDA kernels to machine code for sm_75, and to PTX, which the driver translates for any later card.

use std::{env, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let ptx = out.join("kernels.ptx");
    run(nvcc().args(["--ptx", "-arch=compute_75", "-O3", "-std=c++17", "kernels/all.cu", "-o"]).arg(&ptx));
    let both = "-gencode=arch=compute_75,code=[sm_75,compute_75]";
    run(nvcc().args(["--fatbin", both, "-o"]).arg(out.join("kernels.fatbin")).arg(&ptx));

    let version = run(nvcc().arg("--version"));
    let release = version.split_once("release ").and_then(|(_, rest)| rest.split_once(','));
    println!("cargo::rustc-env=CUDA_RELEASE={}", release.expect("nvcc names its release").0);
}

fn nvcc() -> Command {
    let mut command = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()));
    // A build for tests may set these variables to skip optimising candle's kernels. Ours are always optimised.
    command.env_remove("NVCC_PREPEND_FLAGS").env_remove("NVCC_APPEND_FLAGS");
    command
}

fn run(command: &mut Command) -> String {
    let output = command.output().expect("the cuda feature needs nvcc on PATH, or its path in NVCC");
    assert!(output.status.success(), "nvcc failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
