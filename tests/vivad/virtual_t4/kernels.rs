//! `doctor`, `bench` and the fused step's logits.

use super::{Card, gguf};
use crate::{
    fixtures::*,
    logits::{Model, spec},
};
use serde_json::Value;
use vivad_ops::{Device, KernelPath};

fn passed(report: &Value) -> Vec<&str> {
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["passed"] == true), "{report}");
    checks.iter().map(|check| check["name"].as_str().unwrap()).collect()
}

fn figure<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["figures"].as_array().unwrap().iter().find(|figure| figure["name"] == name).expect(name)
}

#[test]
#[ignore = "needs the virtual T4"]
fn doctor_passes_with_no_race_and_runs_every_kernel() {
    let card = Card::new().with_own_log().with("VT4_TRACE", "1").with("VT4_RACES", "1");
    let report = card.report("doctor");
    assert!(passed(&report).len() > 100 && passed(&report).contains(&"fused step, replayed as graphs"));

    let trace = card.findings();
    let findings: Vec<_> = trace.lines().filter(|line| line.contains("FAULT") || line.contains("WARNING")).collect();
    assert!(findings.is_empty(), "{findings:#?}");
    let kernels = vivad_ops::PTX.unwrap().split(".entry ").skip(1).map(|entry| entry.split('(').next().unwrap());
    let unused: Vec<_> = kernels.filter(|kernel| !trace.contains(&format!(" {kernel}<<<"))).collect();
    // It only measures.
    assert_eq!(unused, ["read_buffer"]);
}

#[test]
#[ignore = "needs the virtual T4"]
fn long_doctor_passes_with_blocks_and_warps_in_reverse() {
    assert!(passed(&Card::new().with("VT4_REVERSE", "1").report("doctor")).len() > 100);
}

#[test]
#[ignore = "needs the virtual T4"]
fn long_doctor_passes_on_the_fused_paths_at_the_t4_profiles_widths() {
    let report = Card::new().report("doctor --profile=t4 --kernels=fused");
    println!("{report}");
    for name in [
        "speech: the encoder, fused",
        "speech: the decoder, fused, with CUDA graphs",
        "vision: the ViT, fused, with CUDA graphs",
        "embedding: the embedder, fused",
        "llm: the LLM, fused, with CUDA graphs",
    ] {
        assert!(passed(&report).contains(&name), "{name}");
    }
}

#[test]
#[ignore = "needs the virtual T4"]
fn each_models_step_is_one_graph_that_allocates_nothing() {
    let report = Card::new().report("bench --only=step");
    println!("{report}");
    for (kind, launches, bytes) in [
        ("no adapter", 300.0..=400.0, 4.0),
        ("3 adapters", 300.0..=400.0, 4.0),
        ("Whisper", 38.0..=50.0, 8.0),
        ("Whisper with drafts", 38.0..=50.0, 64.0),
        // A vector of 128 and 7 labels, in f16.
        ("ViT", 60.0..=70.0, 270.0),
    ] {
        let count = |name: &str| figure(&report, &format!("step, {kind}: {name}"))["value"].as_f64().unwrap();
        assert!(launches.contains(&count("launches")), "{report}");
        assert_eq!([count("graphs"), count("allocations"), count("back to host")], [1.0, 0.0, bytes]);
    }
}

#[test]
#[ignore = "needs the virtual T4"]
fn bench_has_its_stock_baseline_and_reads_the_bandwidth() {
    let card = Card::new();
    std::fs::write(card.path("models.toml"), format!("device.kernels = 'fused'\n{}", gguf(""))).unwrap();
    let report = card.report(&format!("bench --only=llm,bandwidth --config={}", card.path("models.toml").display()));
    assert!(figure(&report, "llm: decode")["baseline"].as_f64() > Some(0.0), "{report}");
    assert!(figure(&report, "memory: read bandwidth")["value"].as_f64() > Some(0.0), "{report}");
}

#[test]
#[ignore = "needs the virtual T4"]
fn an_allocation_or_a_wait_fails_a_capture() {
    let device = Device::cuda().unwrap();
    let spec = spec(&gguf(""));
    let vivad_engine::CandleLlm { config, options, .. } = spec.model().unwrap();
    let mut step = vivad_ops::FusedStep::new(config.step_shape(options), 16, &device).unwrap();
    let norm = vivad_ops::Norm::rms(&[1.0; 8], 1e-6, &device).unwrap();
    let x = device.matrix(vec![1.0; 8], 8).unwrap();
    let allocating = step.capture(|_| norm.forward(&x).map(drop)).unwrap_err().to_string();
    let waiting = step.capture(|_| device.synchronize()).unwrap_err().to_string();
    assert!(allocating.contains("an allocation") && waiting.contains("a wait"), "{allocating} {waiting}");
    assert!(norm.forward(&x).is_ok() && device.synchronize().is_ok());
}

#[test]
#[ignore = "needs the virtual T4"]
fn the_fused_step_matches_transformers_and_peft_on_a_real_gguf_file() {
    let mut model = Model::on(Device::cuda().unwrap(), KernelPath::FusedGraphs, &gguf(""), "qwen3");
    let expected = expected("qwen3");
    let references = expected["gguf"].as_object().unwrap();
    let names: Vec<_> = references.keys().map(String::as_str).collect();
    for chunk in [45, 7] {
        for (logits, name) in model.logits(&list(&expected["prompt"]), &names, chunk).iter().zip(&names) {
            let reference = list(&references[*name]);
            let off = furthest(logits, &reference);
            // Its activations are f16.
            assert!(off < 0.02, "`{name}`: {off}");
            assert!(name.is_empty() || furthest(&reference, &list(&references[""])) > 0.1, "`{name}` does too little");
        }
    }
}
