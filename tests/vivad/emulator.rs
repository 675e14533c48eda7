//! The CUDA path, with the kernels' own source compiled for the host. It shows their arithmetic and indexing, and the
//! code that launches them, but not speed or the driver.

use crate::{drafting, fixtures::*, harness::*, interviews};
use futures::future::join_all;
use serde_json::{Value, json};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};
use tempfile::TempDir;
use vivad_ops::Device;
use vivad_proto::{
    stream_interview_request::{EndAnswer, Event, Frame},
    *,
};

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("emulator-{}.so", std::process::id()));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/ops/kernels/emulator.cpp");
    let options =
        "-std=c++17 -O2 -march=native -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error";
    let mut compiler = Command::new("c++");
    compiler.args(options.split(' ')).args(["-shared", "-fPIC", source, "-o"]).arg(&library);
    assert!(compiler.status().unwrap().success());
    library
});

pub fn device() -> Device {
    Device::emulated_cuda(&LIBRARY).unwrap()
}

/// `cache` is where the verdicts of the kernels' trial are kept.
async fn serve(config: &str, cache: &TempDir, broken: Option<(&str, &str)>) -> Server {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("models.toml"), format!("device.kind = 'cuda'\n{config}")).unwrap();
    let mut command = vivad();
    // Models stay where they are downloaded to.
    let home = std::env::var_os("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    command.env("HF_HOME", std::env::var_os("HF_HOME").map_or(home.join("huggingface"), PathBuf::from));
    command.env("VIVAD_EMULATOR", &*LIBRARY).env("XDG_CACHE_HOME", cache.path()).envs(broken);
    Server::start_with(command, folder).await
}

fn gguf(more: &str) -> String {
    format!("{}context = 512\n{more}\n", table("llm", "qwen3/model.gguf"))
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_passes() {
    let output = vivad().args(["doctor", "--json", "--device=cuda"]).env("VIVAD_EMULATOR", &*LIBRARY).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let checks = report["checks"].as_array().unwrap();
    let failed: Vec<_> = checks.iter().filter(|check| check["passed"] != true).collect();
    assert!(failed.is_empty() && checks.len() > 50, "{failed:#?}");
    assert!(checks.iter().any(|check| check["name"] == "fused step, replayed as graphs"));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn each_models_step_is_one_graph_that_allocates_nothing() {
    let mut bench = vivad();
    bench.args(["bench", "--json", "--device=cuda", "--only=step"]).env("VIVAD_EMULATOR", &*LIBRARY);
    let output = bench.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    println!("{report}");
    for (kind, launches, bytes) in [
        ("no adapter", 300.0..=400.0, 4.0),
        ("3 adapters", 600.0..=700.0, 4.0),
        ("Whisper", 38.0..=50.0, 8.0),
        ("Whisper with drafts", 38.0..=50.0, 64.0),
        // A vector of 128 and 7 labels, in f16.
        ("ViT", 60.0..=70.0, 270.0),
    ] {
        let count = |name: &str| {
            let mut figures = report["figures"].as_array().unwrap().iter();
            figures.find(|figure| figure["name"] == format!("step, {kind}: {name}")).unwrap()["value"].as_f64().unwrap()
        };
        assert!(launches.contains(&count("launches")), "{report}");
        assert_eq!([count("graphs"), count("allocations"), count("back to host")], [1.0, 0.0, bytes]);
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn an_allocation_or_a_wait_fails_a_capture() {
    let device = device();
    let spec = crate::logits::spec(&gguf(""));
    let vivad_engine::Architecture::Llm(config) = &spec.architecture else { panic!() };
    let mut step = vivad_ops::FusedStep::new(config.step_shape(&spec.llm_options), 16, &device).unwrap();
    let norm = vivad_ops::Norm::rms(&[1.0; 8], 1e-6, &device).unwrap();
    let x = device.matrix(vec![1.0; 8], 8).unwrap();
    let allocating = step.capture(|_| norm.forward(&x).map(drop)).unwrap_err().to_string();
    let waiting = step.capture(|_| device.synchronize()).unwrap_err().to_string();
    assert!(allocating.contains("an allocation") && waiting.contains("a wait"), "{allocating} {waiting}");
    assert!(norm.forward(&x).is_ok() && device.synchronize().is_ok());
}

#[tokio::test]
#[ignore = "needs a C++ compiler"]
async fn a_kernel_that_crashes_or_is_wrong_in_its_trial_leaves_the_plain_path() {
    let expected = Server::start(&gguf("")).await.generate(ask("Hello", 4)).await.unwrap().text;
    let cache = TempDir::new().unwrap();
    for (config, broken, reason, is_tried) in [
        (format!("device.kernels = 'plain'\n{}", gguf("")), None, "`device.kernels`", false),
        (table("llm", "qwen3") + "context = 512", None, "only Q4_K and Q6_K", false),
        (gguf(""), Some(("VIVAD_EMULATOR_CRASH", "rope_and_cache_64")), "did not finish", true),
        (gguf(""), Some(("VIVAD_EMULATOR_SKIP", "quantized_matmul_48")), "wrong results", true),
        // A crash is not kept, and a verdict is.
        (gguf(""), None, "wrong results", false),
    ] {
        let server = serve(&config, &cache, broken).await;
        let kernels = server.status().await.llm_kernels;
        assert!(kernels.starts_with("plain: ") && kernels.contains(reason), "{kernels}");
        assert_eq!(server.log().contains("trying the fused"), is_tried, "{reason}");
        let text = server.generate(ask("Hello", 4)).await.unwrap().text;
        assert!(text == expected || !config.contains("gguf"), "{text} {expected}");
    }
}

#[tokio::test]
#[ignore = "needs a C++ compiler"]
async fn w8a8_is_used_only_once_its_kernels_have_passed_their_trial() {
    let config = table("vision", "vit") + "quantization = 'w8a8'";
    let image = crate::vision::crop("progressive.jpg");
    let request = ExtractFeaturesRequest { crops: vec![image] };
    let mut answers = Vec::new();
    for (broken, kernels, precision) in [
        (None, "fused, with CUDA graphs", "w8a8"),
        (
            Some(("VIVAD_EMULATOR_SKIP", "quantize_rows")),
            "plain: the fused step gave wrong results in its trial",
            "f16",
        ),
    ] {
        let server = serve(&config, &TempDir::new().unwrap(), broken).await;
        assert_eq!(server.status().await.models[0].kernels, kernels);
        let reply = server.client().extract_features(request.clone()).await.unwrap().into_inner();
        assert_eq!(reply.provenance.unwrap().precision, precision);
        answers.push(reply.features[0].embedding.clone());
    }
    assert!(cosine(&answers[0], &answers[1]) > 0.999 && answers[0] != answers[1]);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA, a download and a C++ compiler")]
async fn the_whole_server_takes_an_interview_through_all_four_roles_and_reloads() {
    let config = |adapter: &str| {
        let llm = gguf(&format!("kv_cache = 'int8'\nadapters.chat = {:?}", fixture("qwen3").join(adapter)));
        [WHISPER_TINY, "window = 'fitted'", &table("vision", "vit"), &table("embedding", "roberta"), &llm].join("\n")
    };
    let cache = TempDir::new().unwrap();
    let mut emulated = serve(&config("all"), &cache, None).await;
    let cpu = Server::start(&config("all")).await;
    let kernels: Vec<_> = emulated.status().await.models.into_iter().map(|model| model.kernels).collect();
    assert_eq!(kernels, ["fused, with CUDA graphs", "fused, with CUDA graphs", "fused", "fused, with CUDA graphs"]);

    let speech = samples(data("audio/en_jfk.flac"));
    let face = Crop {
        image: read(data("images/face_astronaut.png")),
        r#box: Some(crop::Box { x: 155, y: 50, width: 140, height: 140 }),
    };
    let mut texts = Vec::new();
    for server in [&emulated, &cpu] {
        // The frame goes first and the audio at once, because the emulator is slow enough for a frame to go stale.
        let frame = Event::Frame(Frame { crop: Some(face.clone()), ..Default::default() });
        let events =
            [vec![frame, Event::EndAnswer(EndAnswer::default())], interviews::pieces(&speech[..128_000], 1 << 20)];
        let start = stream_interview_request::Start { end_silence_ms: Some(0), ..interviews::start() };
        let answers = interviews::answers(server, start, events.concat()).await;
        let features = answers[0].features.as_ref().unwrap();
        assert!(furthest(&features.mean, &list(&expected("tiny_vit"))) < 5e-3);
        let transcript = answers[1].transcript.as_ref().unwrap().text.clone();
        assert!(
            letters(&transcript).starts_with("andsomyfellowamericansasknotwhatyourcountrycandoforyou"),
            "{transcript}"
        );

        for (text, vector) in expected("roberta").as_object().unwrap() {
            let embedded = server.embed(&[text], embed_request::Overflow::Unspecified).await.unwrap();
            assert!(cosine(&embedded[0].values, &list(vector)) > 0.9999);
        }

        // These share their steps, with and without the adapter, and with drafts from the transcript.
        let quote = json!({"type": "string", "x-quote-from": "answer", "minLength": 30});
        let bound = |adapter: &str| GenerateRequest {
            adapter: Some(adapter.into()),
            sources: [("answer".into(), transcript.clone())].into(),
            ..with_schema(
                json!({"type": "object", "required": ["q"], "properties": {"q": quote}}),
                ask("Quote it.", 150),
            )
        };
        let replies = join_all(["", "chat"].map(|adapter| server.generate(bound(adapter)))).await;
        for reply in replies.into_iter().map(Result::unwrap) {
            let quoted = serde_json::from_str::<Value>(&reply.text).unwrap()["q"].clone();
            assert_eq!(quoted, between(&transcript, reply.citations[0].start, reply.citations[0].end));
            texts.push(reply.text);
        }

        let chat = || GenerateRequest { adapter: Some("chat".into()), ..drafting::repetitive(1, 12) };
        let before = server.generate(chat()).await.unwrap();
        let kind = if std::ptr::eq(server, &emulated) { "device.kind = 'cuda'\n" } else { "" };
        fs::write(server.path("models.toml"), format!("{kind}{}", config("patterned"))).unwrap();
        server.admin().reload_adapters(ReloadAdaptersRequest {}).await.unwrap();
        let after = server.generate(chat()).await.unwrap();
        assert_ne!(before.provenance.unwrap().adapter_digest, after.provenance.unwrap().adapter_digest);
        texts.extend([before.text, after.text]);
    }
    assert_eq!(texts[..4], texts[4..]);
    emulated.signal("TERM");
    assert!(emulated.exit().await.success(), "{}", emulated.log());
}
