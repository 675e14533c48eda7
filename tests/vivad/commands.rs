use crate::{fixtures::*, harness::*};
use serde_json::Value;
use std::ffi::OsStr;
use tempfile::TempDir;

fn json(arguments: &[&dyn AsRef<OsStr>]) -> Value {
    let elsewhere = TempDir::new().unwrap();
    let output = vivad().args(arguments).arg("--json").current_dir(&elsewhere).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_client_command_prints_its_reply() {
    let server = Server::tiny(|_| ()).await;
    let at = format!("--server={}", server.address);
    let audio = fixture("audio/live.webm");
    let schema = server.path("schema.json");
    let source = server.path("cv.txt");
    std::fs::write(&schema, "\u{feff}{\"type\": \"integer\",\r\n \"x-number-from\": \"cv\"}").unwrap();
    std::fs::write(&source, "\u{feff}경력 3년").unwrap();
    let transcript = json(&[&"transcribe", &audio, &"--words", &at])["transcript"].clone();
    assert!(transcript["segments"][0]["words"][0]["text"].is_string());
    assert_eq!(json(&[&"features", &fixture("images/grey.jpg"), &"--box=1,2,30,40", &at])["summary"]["count"], 1);
    assert_eq!(json(&[&"embed", &"가", &"나", &at])["embeddings"][1]["values"].as_array().unwrap().len(), 64);
    let reply = json(&[&"generate", &"?", &"--schema", &schema, &format!("--source=cv={}", source.display()), &at]);
    assert_eq!([&reply["text"], &reply["finish_reason"]], ["3", "FINISH_REASON_STOP"]);
    assert_eq!(reply["citations"][0]["start"], 3);
    assert_eq!(json(&[&"status", &at])["models"][3]["role"], "llm");
    let played =
        json(&[&"interview", &audio, &"--streams=3", &"--answers=2", &"--generations=1", &"--listen-seconds=1", &at]);
    assert_eq!((played["answers"].as_array().unwrap().len(), played["refused"].as_u64()), (6, Some(0)));
    let turns = &played["turns"];
    assert_eq!([&turns["replies"], &played["replies_failed"]], [6, 0]);
    let [transcript, token, sentence] =
        [&played["wait_p50_ms"], &turns["first_token_p50_ms"], &turns["first_sentence_p50_ms"]].map(Value::as_f64);
    assert!(transcript.is_some() && transcript < token && token <= sentence, "{played}");
}

#[test]
fn plan_says_how_many_interviews_fit_and_what_would_hold_more() {
    let simulated = &json(&[&"plan", &"--profile=t4"])["simulation"];
    let most = |case: &Value| case["most_interviews"].as_u64().unwrap();
    let [speech, turns, heavy] = [simulated, &simulated["turns"], &simulated["heavy_turns"]].map(most);
    assert!(speech > turns && turns >= 40 && turns > heavy && heavy > 0, "{simulated}");
    let [hot, cool] = [0, 1].map(|card| most(&simulated["cards"][card]));
    assert!(hot < turns && turns < cool, "{simulated}");

    let folder = TempDir::new().unwrap();
    let config = folder.path().join("models.toml");
    let changed = include_str!("../../models.toml").replace("context = 32768", "context = 12288");
    std::fs::write(&config, changed.replace("kv_cache = \"int8\"", "")).unwrap();
    let own = ["--prompt-tokens=6000", "--adapters=2", "--frame-rate=4"];
    let own = &json(&[&"plan", &"--config", &config, &own[0], &own[1], &own[2]])["simulation"];
    assert!((1..turns).contains(&most(&own["turns"])) && most(&own["heavy_turns"]) == 0, "{own}");
    let changes = own["changes"].as_array().unwrap();
    assert!(changes.iter().all(|change| most(change) > most(&own["turns"])), "{own}");
    for name in ["`llm.kv_cache = \"int8\"`", "a prompt of 3000 tokens"] {
        assert!(changes.iter().any(|change| change["name"] == name), "{own}");
    }
}

#[test]
fn bench_fails_past_a_limit_and_compares_with_a_saved_run() {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let bench = |device: &str, limit: f64| {
        let figures = format!("figures.'llm: decode'.limit = {limit:?}");
        write("limits.toml", &format!("[[device]]\nname = '{device}'\nprofile = 'config'\n{figures}"));
        let options = "bench --json --config=models.toml --only=llm --limits=limits.toml --compare=old.json";
        vivad().args(options.split(' ')).current_dir(&folder).output().unwrap()
    };
    write("models.toml", &table("llm", "qwen3"));
    let old =
        r#"{"device": "a", "profile": "config", "synthetic": false, "figures": [{"name": "llm: decode", "value": 5}]}"#;
    write("old.json", old);
    for (limit, code) in [(0.0, 0), (1e30, 1)] {
        let output = bench("CPU", limit);
        let figure = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["figures"][1];
        assert_eq!(
            (output.status.code(), figure["limit"].as_f64(), figure["saved"].as_f64()),
            (Some(code), Some(limit), Some(5.0))
        );
    }
    assert!(String::from_utf8(bench("another", 0.0).stderr).unwrap().contains("has no limits"));
}

#[test]
fn bench_names_its_models_and_compares_only_like_with_like() {
    let folder = TempDir::new().unwrap();
    let bench = |model: &str, option: &str| {
        std::fs::write(folder.path().join("models.toml"), table("llm", model)).unwrap();
        vivad().args(["bench", "--config=models.toml", "--only=llm", option]).current_dir(&folder).output().unwrap()
    };
    let saved = bench("qwen3", "--json").stdout;
    assert_eq!(serde_json::from_slice::<Value>(&saved).unwrap()["models"]["llm"]["precision"], "f32");
    std::fs::write(folder.path().join("old.json"), saved).unwrap();
    assert!(String::from_utf8(bench("qwen3", "--compare=old.json").stdout).unwrap().contains("the speed of the saved"));
    for other in ["llama", "qwen3/model.gguf"] {
        let output = bench(other, "--compare=old.json");
        assert!(output.status.code() == Some(1) && String::from_utf8(output.stderr).unwrap().contains("not compared"));
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
fn the_latency_check_gives_a_real_time_factor_and_a_spread() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("models.toml");
    std::fs::write(&config, WHISPER_TINY).unwrap();
    let run = json(&[&"bench", &"--config", &config, &"--only=latency"]);
    let figure = &run["figures"][0];
    let [best, factor, median, worst] =
        [&figure["value"], &figure["real_time_factor"], &figure["spread"]["median"], &figure["spread"]["worst"]]
            .map(|value| value.as_f64().unwrap());
    assert!((best / 3000.0 - factor).abs() < 1e-9 && best <= median && median <= worst && best < worst, "{figure}");
    assert_eq!(run["models"]["speech"]["model"], "openai/whisper-tiny");
}

#[test]
fn bench_runs_that_earlier_releases_saved_are_still_planned_with_and_compared_with() {
    let folder = TempDir::new().unwrap();
    let config = folder.path().join("models.toml");
    std::fs::write(&config, table("llm", "qwen3")).unwrap();
    let from_config = format!("--config={}", config.display());
    for (name, models) in
        [("bench-1.json", ["--profile=small", "--synthetic"]), ("de8877e/bench.json", [&from_config, "--device=cpu"])]
    {
        let saved = fixture("stored").join(name);
        let stored: Value = serde_json::from_slice(&read(saved.clone())).unwrap();
        let planned = json(&[&"plan", &"--profile=t4", &"--costs", &saved]);
        assert_eq!(planned["simulation"]["costs"], format!("measured on {}", stored["device"].as_str().unwrap()));
        let costs: vivad_engine::Costs = serde_json::from_value(stored["costs"].clone()).unwrap();
        let written = serde_json::to_value(costs).unwrap();
        for (key, cost) in stored["costs"].as_object().unwrap() {
            assert_eq!(&written[key.replace("listen", "speech_encode").replace("spell", "speech_decode")], cost);
        }

        let run = json(&[&"bench", &models[0], &models[1], &"--only=adapters", &"--compare", &saved]);
        let old = stored["figures"].as_array().unwrap().iter().find(|one| one["name"] == run["figures"][0]["name"]);
        assert_eq!(run["figures"][0]["saved"], old.unwrap()["value"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn interview_fails_when_a_stream_is_refused_and_status_names_the_build() {
    let server = Server::tiny(|config| config.server.max_interviews = 1).await;
    let mut command = vivad();
    command.arg("interview").arg(fixture("audio/live.webm")).args(["--streams=3", "--answers=3", "--no-replies"]);
    let played = command.args(["--server", &server.address]).output().unwrap();
    assert!(
        played.status.code() == Some(1) && String::from_utf8_lossy(&played.stderr).contains("refused"),
        "{played:?}"
    );

    // That server is this test program, which is another build than the binary.
    let version = String::from_utf8(vivad().arg("--version").output().unwrap().stdout).unwrap();
    let [other, own] = [server.status().await, Server::start(&table("llm", "qwen3")).await.status().await];
    assert_eq!(version, format!("vivad {} ({})\n", own.version, own.build));
    assert_ne!(own.build, other.build);
}

#[test]
fn exit_codes_tell_failure_from_wrong_usage() {
    let elsewhere = TempDir::new().unwrap();
    let run = |arguments: &[&str]| {
        let output = vivad().args(arguments).current_dir(&elsewhere).output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let (code, _, said) = run(&["serve"]);
    assert!(code == 1 && said.contains("--profile small") && said.contains("--profile t4"));
    assert_eq!(
        [run(&["serve", "--profile", "huge"]).0, run(&["plan", "--profile=t4", "--config=x"]).0, run(&["embed"]).0],
        [2; 3]
    );
    assert_eq!(run(&["transcribe", "absent.wav"]).0, 1);
    assert_eq!(run(&["init"]), (0, include_str!("../../models.toml").into(), String::new()));
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
fn the_demo_takes_a_real_korean_recording_and_photo_through_all_four_models() {
    let demo =
        json(&[&"demo", &"--audio", &data("audio/ko_wudale.wav"), &"--image", &data("images/face_astronaut.png")]);
    let reference = &expected("whisper-small")["ko_wudale.wav"]["text"];
    assert_eq!(letters(demo["answer"]["transcript"]["text"].as_str().unwrap()), letters(reference.as_str().unwrap()));
    assert!(cosine(&list(&demo["photo"]["features"][0]["embedding"]), &list(&expected("vit")[0]["vector"])) >= 0.999);
    let result: Value = serde_json::from_str(demo["result"]["text"].as_str().unwrap()).unwrap();
    assert!(demo["resume"]["sentence"].as_str().unwrap().contains(result["quote"].as_str().unwrap()));
}
