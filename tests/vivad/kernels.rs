use crate::harness::vivad;
use serde_json::Value;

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
