use crate::harness::vivad;
use serde_json::Value;
use std::process::Command;

#[test]
fn doctor_passes_with_each_instruction_set() {
    for set in ["widest", "avx2", "portable"] {
        let output = vivad().args(["doctor", "--json", "--device", "cpu"]).env("VIVAD_CPU", set).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let failed: Vec<_> =
            report["checks"].as_array().unwrap().iter().filter(|check| check["passed"] != true).collect();
        assert!(
            output.status.success() && failed.is_empty() && report["checks"].as_array().unwrap().len() > 50,
            "{set}: {failed:?}"
        );
    }
}

/// The kernels' own source, compiled for the host. It shows their arithmetic and indexing, not races or speed.
#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_passes_on_the_cuda_kernels_in_an_emulator() {
    let folder = tempfile::TempDir::new().unwrap();
    let (library, source) =
        (folder.path().join("emulator.so"), concat!(env!("CARGO_MANIFEST_DIR"), "/crates/ops/kernels/emulator.cpp"));
    let options = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", source, "-o"];
    assert!(Command::new("c++").args(options).arg(&library).status().unwrap().success());
    let mut checks = Vec::new();
    vivad_checks::doctor::run(&vivad_ops::Device::emulated_cuda(&library).unwrap(), |check| checks.push(check));
    let failed: Vec<_> = checks.iter().filter(|check| !check.passed).collect();
    assert!(failed.is_empty() && checks.len() > 50, "{failed:#?}");
}
