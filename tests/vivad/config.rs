use crate::{fixtures::*, harness::*};
use serde_json::Value;
use std::{fs, net::TcpListener};
use tempfile::TempDir;
use vivad_engine::{Config, Profile, config::Precision};

/// What `vivad serve` says when it exits with 1.
fn failure(folder: &TempDir, config: &str, address: &str) -> String {
    fs::write(folder.path().join("models.toml"), config).unwrap();
    let output =
        vivad().args(["serve", "--grpc", address]).current_dir(folder).env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_config_is_read_as_it_was_meant_however_it_was_saved() {
    let folder = TempDir::new().unwrap();
    let clean = Profile::T4.text();
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let typed = clean.replace("\"14GiB\"", "'14336 mib'").replace("kind = \"cuda\"", "kind = \"CUDA\"").into_bytes();
    for bytes in [format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(), utf16, typed] {
        fs::write(folder.path().join("models.toml"), bytes).unwrap();
        assert_eq!(
            Config {
                path: None,
                written: Default::default(),
                ..Config::read(&folder.path().join("models.toml")).unwrap()
            },
            Profile::T4.config()
        );
    }
    assert_eq!(
        Config::parse(&clean.replace("14GiB", "14 GB")).unwrap().device.memory_budget.unwrap().0,
        14_000_000_000
    );
}

#[test]
fn configs_of_0_1_0_open_with_their_meaning() {
    let stored = |name: &str| Config::read(&fixture(&format!("stored/de8877e/{name}.toml"))).unwrap();
    let precisions = |config: Config| {
        [config.speech.unwrap().precision, config.vision.unwrap().precision, config.embedding.unwrap().precision]
    };
    assert_eq!(precisions(stored("t4")), [Precision::Auto; 3]);
    assert_eq!(precisions(stored("small")), [Precision::Int8, Precision::Auto, Precision::Auto]);
    assert_eq!(precisions(stored("every-key")), [Precision::W8a8, Precision::Int8, Precision::W8a8]);
    for name in ["t4", "every-key"] {
        let config = fixture(&format!("stored/de8877e/{name}.toml"));
        let planned = vivad().args(["plan", "--config"]).arg(config).env("HF_HUB_OFFLINE", "1").output().unwrap();
        assert!(planned.status.success(), "{planned:?}");
    }
}

#[test]
fn a_precision_that_a_gpu_lacks_is_refused_for_it() {
    let config = Config::parse(&Profile::T4.text().replace("precision = \"int8\"", "precision = 'f32'")).unwrap();
    assert!(vivad_engine::predict_plan(&config).unwrap_err().to_string().contains("`speech.precision` is `f32`"));
}

#[test]
fn a_wrong_config_or_model_is_named_with_what_to_do() {
    let folder = TempDir::new().unwrap();
    let damaged = |name: &str, from: &str, content: &dyn Fn(&[u8]) -> Vec<u8>| {
        let own = folder.path().join(name);
        fs::create_dir(&own).unwrap();
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors", "model.gguf"] {
            let bytes = read(fixture("llama").join(file));
            fs::write(own.join(file), if file == from { content(&bytes) } else { bytes.into() }).unwrap();
        }
        format!("[llm]\nmodel = '{name}'\n")
    };
    let half = |bytes: &[u8]| bytes[..bytes.len() / 2].to_vec();
    let llm = table("llm", "qwen3");
    for (config, words) in [
        (format!("{llm}contxt = 5"), ["line 3", "contxt"]),
        (format!("{llm}[device]\nmemory_budget = 14"), ["line 4", "14GiB"]),
        (format!("{llm}[device]\nmemory_budget = '100MiB'"), ["100.0 MiB", "raise `device.memory_budget`"]),
        (format!("server.allowed_origins = ['*.example.com']\n{llm}"), ["allowed_origins", "list each site"]),
        (format!("{llm}context = 5000"), ["5000", "4096"]),
        (format!("{llm}default_adapter = 'chat'"), ["`chat`", "[llm.adapters]"]),
        (format!("{llm}file = 'other.gguf'"), ["has no", "other.gguf"]),
        (format!("{llm}adapters.chat = {:?}", fixture("qwen3/dora")), ["`chat`", "use_dora"]),
        (table("speech", "qwen3"), ["`qwen3` model", "whisper"]),
        ("llm.model = './nowhere'".into(), ["nowhere", "does not exist"]),
        ("llm.model = 'nobody/nothing'".into(), ["nobody/nothing", "vivad pull"]),
        (damaged("a", "model.safetensors", &half), ["model.safetensors", "fetch it again"]),
        (damaged("b", "model.gguf", &half) + "file = 'model.gguf'", ["model.gguf", "fetch it again"]),
        (damaged("c", "tokenizer.json", &half), ["tokenizer.json", "incomplete"]),
        (
            damaged("d", "model.safetensors", &|_| b"version https://git-lfs.github.com/spec/v1\n".to_vec()),
            ["model.safetensors", "git lfs pull"],
        ),
    ] {
        let said = failure(&folder, &config, "127.0.0.1:0");
        assert!(words.iter().all(|word| said.contains(word)), "{said} lacks {words:?}");
    }
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(failure(&folder, &llm, &taken.local_addr().unwrap().to_string()).contains("--grpc"));
    if !cfg!(feature = "cuda") {
        assert!(failure(&folder, Profile::T4.text(), "127.0.0.1:0").contains("--features cuda"));
    }
}

#[test]
fn the_t4_profile_is_planned_without_a_gpu_or_a_download_and_a_smaller_budget_gets_advice_that_works() {
    let folder = TempDir::new().unwrap();
    let plan = |config: &str| {
        fs::write(folder.path().join("models.toml"), config).unwrap();
        vivad().args(["plan", "--json"]).current_dir(&folder).env("HF_HUB_CACHE", folder.path()).output().unwrap()
    };
    let report: Value = serde_json::from_slice(&plan(Profile::T4.text()).stdout).unwrap();
    let number = |value: &Value| value.as_u64().unwrap();
    assert!(number(&report["total_bytes"]) <= 14 << 30 && number(&report["kv_tokens"]) >= 80_000);
    assert!(
        number(&report["simulation"]["most_interviews"]) >= 32 && report["estimated"].as_array().unwrap().len() == 4
    );
    // The real file's size, less its token table, which stays on the host, and its header.
    let weights = report["parts"]
        .as_array()
        .unwrap()
        .iter()
        .find(|part| part["role"] == "llm" && part["name"] == "weights")
        .unwrap();
    assert!(number(&weights["bytes"]).abs_diff(5_027_783_488 - 151_936 * 4096 / 256 * 144) < 7 << 20);

    let smaller = Profile::T4.text().replace("14GiB", "9GiB");
    let advice = String::from_utf8(plan(&smaller).stderr).unwrap();
    let context = advice.split("`llm.").nth(1).unwrap().split('`').next().unwrap();
    assert!(plan(&smaller.replace("context = 32768", context)).status.success());
}

#[test]
#[cfg(not(any(feature = "onnx", feature = "whisper-cpp")))]
fn an_engine_that_the_build_lacks_names_its_feature() {
    for (role, engine) in [("speech", "whisper-cpp"), ("vision", "onnx")] {
        let config = vivad_engine::Config::parse(&format!("{role} = {{ model = 'any/model', engine = '{engine}' }}"));
        let error = vivad_engine::predict_plan(&config.unwrap()).unwrap_err();
        assert!(format!("{error:#}").contains(&format!("`--features {engine}`")));
    }
}
