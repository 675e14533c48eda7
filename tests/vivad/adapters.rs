use crate::{fixtures::*, harness::*};
use futures::future::join_all;
use std::{
    cell::Cell,
    collections::HashMap,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use tempfile::TempDir;
use tonic::{Code, Status};
use vivad_proto::*;

const NAMES: [&str; 3] = ["all", "patterned", "one_layer"];
const FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

fn saved(name: &str) -> PathBuf {
    fixture("qwen3").join(name)
}

fn config(more: &str, chat: &Path) -> String {
    format!("{}default_adapter = 'chat'\n{more}\nadapters.chat = {chat:?}\n", table("llm", "qwen3/model.gguf"))
}

fn copy(name: &str, to: &Path) {
    fs::create_dir_all(to).unwrap();
    FILES.iter().for_each(|file| _ = fs::copy(saved(name).join(file), to.join(file)).unwrap());
}

/// As editors save: whole, by renaming.
fn save(server: &Server, config: String) {
    fs::write(server.path("next.toml"), config).unwrap();
    fs::rename(server.path("next.toml"), server.path("models.toml")).unwrap();
}

async fn reload(server: &Server) -> Result<Vec<Adapter>, Status> {
    Ok(server.admin().reload_adapters(ReloadAdaptersRequest {}).await?.into_inner().adapters)
}

fn request(adapter: Option<&str>) -> GenerateRequest {
    GenerateRequest {
        adapter: adapter.map(Into::into),
        messages: vec![message("user", &"같은 질문 ".repeat(10))],
        ..endless(24)
    }
}

async fn digest(server: &Server) -> String {
    server.generate(request(None)).await.unwrap().provenance.unwrap().adapter_digest
}

#[tokio::test]
async fn each_call_gets_its_own_adapter_and_shares_no_block_with_another() {
    let server =
        Server::start(&config(&format!("adapters.other = {{ model = {:?} }}", saved("patterned")), &saved("all")))
            .await;
    let choices = [None, Some("other"), Some("")];
    let first = join_all(choices.map(async |adapter| server.generate(request(adapter)).await.unwrap())).await;
    assert!(first[0].text != first[1].text && first[1].text != first[2].text && first[0].text != first[2].text);
    for ((first, choice), name) in first.iter().zip(choices).zip(["chat", "other", ""]) {
        let again = server.generate(request(choice)).await.unwrap();
        let provenance = first.provenance.as_ref().unwrap();
        assert!(
            first.usage.unwrap().cached_tokens == 0
                && again.usage.unwrap().cached_tokens > 0
                && again.text == first.text
        );
        assert_eq!((provenance.adapter.as_str(), provenance.adapter_digest.is_empty()), (name, name.is_empty()));
    }
    refused(server.generate(request(Some("chta"))).await, Code::NotFound, &["chta", "chat", "other"]);
    let expecting = |digest| GenerateRequest { expected_adapter_digest: digest, ..request(None) };
    assert!(server.generate(expecting(digest(&server).await)).await.is_ok());
    refused(server.generate(expecting("0".into())).await, Code::FailedPrecondition, &[&digest(&server).await]);
}

#[tokio::test]
async fn saving_a_config_swapping_a_link_or_replacing_weights_switches_the_adapter() {
    // The layout of a Kubernetes ConfigMap.
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    for (version, adapter) in [("first", saved("all")), ("second", "adapters/chat".into())] {
        fs::create_dir(path(version)).unwrap();
        fs::write(path(version).join("models.toml"), config("", &adapter)).unwrap();
    }
    copy("patterned", &path("adapters/chat"));
    symlink("first", path("..data")).and_then(|()| symlink("..data/models.toml", path("models.toml"))).unwrap();
    let server = Server::start_in(folder).await;
    let first = digest(&server).await;

    symlink("second", server.path("next"))
        .and_then(|()| fs::rename(server.path("next"), server.path("..data")))
        .unwrap();
    until(async || digest(&server).await != first).await;
    let second = digest(&server).await;

    copy("one_layer", &server.path("adapters/chat"));
    until(async || server.status().await.adapters[0].digest != second).await;
    assert_eq!(server.generate(request(None)).await.unwrap().usage.unwrap().cached_tokens, 0);

    save(&server, config("", &saved("all")));
    until(async || digest(&server).await == first).await;
    server.signal("HUP");
    until(async || server.log().contains("SIGHUP: serving 1 adapters")).await;
    let output = vivad().args(["reload", "--server", &server.address]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("adapter chat {first} (default)\n"));
}

#[tokio::test]
async fn what_cannot_be_applied_is_refused_by_name_and_the_old_set_serves_on() {
    let server = Server::start(&config("max_adapter_rank = 8", &saved("patterned"))).await;
    let before = server.status().await.adapters;
    let damaged = |name: &str, change: fn(Vec<u8>) -> Vec<u8>| {
        copy("one_layer", &server.path(name));
        fs::write(server.path(name).join(FILES[1]), change(read(saved("one_layer").join(FILES[1])).into())).unwrap();
        server.path(name)
    };
    let rename = |mut bytes: Vec<u8>| {
        while let Some(at) = bytes.windows(8).position(|name| name == b"layers.0") {
            bytes[at + 7] = b'9';
        }
        bytes
    };
    for (adapter, words) in [
        (saved("dora"), "use_dora"),
        (saved("saved_module"), "modules_to_save"),
        (saved("embedding"), "embed_tokens"),
        (saved("all"), "rank 16, but `llm.max_adapter_rank` is 8"),
        (fixture("llama/one_layer"), "another base model"),
        (damaged("half", |bytes| bytes[..bytes.len() - 100].to_vec()), "half-written"),
        (damaged("nan", |bytes| [&bytes[..bytes.len() - 4], &f32::NAN.to_le_bytes()].concat()), "NaN"),
        (damaged("renamed", rename), "layers.9.self_attn.q_proj.lora_A.weight` matches no"),
        (server.path("absent"), "does not exist"),
    ] {
        save(&server, config(&format!("adapters.a_sound_one = {:?}", saved("one_layer")), &adapter));
        refused(reload(&server).await, Code::FailedPrecondition, &["adapter `chat`", words]);
        assert_eq!((server.status().await.adapters, digest(&server).await), (before.clone(), before[0].digest.clone()));
    }
    save(&server, String::new());
    refused(reload(&server).await, Code::FailedPrecondition, &["names no model"]);
}

#[tokio::test]
async fn two_hundred_reloads_under_load_fail_no_call_mix_no_versions_and_leak_nothing() {
    let server = Server::start(&config("adapter_slots = 3\ncontext = 200", &saved("all"))).await;
    let switch = async |round: usize| {
        // A blank line more makes every round a new adapter.
        let folder = server.path(&format!("round {round}"));
        copy(NAMES[round % 3], &folder);
        fs::write(folder.join(FILES[0]), [read(folder.join(FILES[0])), "\n".repeat(round).into()].concat()).unwrap();
        save(&server, config("adapter_slots = 3\ncontext = 200", &folder));
        reload(&server).await.unwrap().remove(0).digest
    };
    let mut texts = Vec::new();
    let mut versions = HashMap::new();
    for round in 0..3 {
        versions.insert(switch(round).await, round);
        texts.push(server.generate(request(None)).await.unwrap().text);
    }
    let done = Cell::new(false);
    let mut resident = Vec::new();
    let calling = join_all((0..4).map(async |_| {
        let mut replies = Vec::new();
        while !done.get() {
            replies.push(server.generate(request(None)).await.unwrap());
        }
        replies
    }));
    let switching = async {
        for round in 3..203 {
            versions.insert(switch(round).await, round % 3);
            resident.push(server.status().await.memory_used_bytes);
        }
        done.set(true);
    };
    let replies = tokio::join!(calling, switching).0.concat();
    assert!(
        replies.len() > 50
            && replies
                .iter()
                .all(|reply| reply.text == texts[versions[&reply.provenance.as_ref().unwrap().adapter_digest]])
    );
    // Kept, these adapters would take 28 MB.
    assert!(resident[199] < resident[20] + (12 << 20), "{} to {}", resident[20], resident[199]);
}

#[tokio::test]
async fn a_failed_reload_shows_in_the_status_and_is_tried_again_though_no_file_seems_to_change() {
    let server = Server::start(&config("", &saved("all"))).await;
    let before = digest(&server).await;
    copy("one_layer", &server.path("next"));
    let weights = server.path("next").join(FILES[1]);
    let whole = read(weights.clone());
    let overwrite = |bytes: &[u8]| {
        fs::write(server.path("weights"), bytes).unwrap();
        fs::File::open(server.path("weights")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::rename(server.path("weights"), &weights).unwrap();
    };
    overwrite(&vec![0; whole.len()]);
    save(&server, config("", &server.path("next")));
    until(async || server.status().await.reload_error.contains("adapter `chat`")).await;
    assert_eq!(digest(&server).await, before);
    overwrite(&whole);
    until(async || server.status().await.reload_error.is_empty()).await;
    assert_ne!(digest(&server).await, before);
}

#[tokio::test]
async fn only_initialisations_that_leave_the_base_alone_are_taken() {
    let server = Server::start(&config("", &saved("all"))).await;
    for (init, is_taken) in
        [("OLoRA", false), ("astra", false), ("pissa_niter_4", false), ("Gaussian", true), ("eva", true)]
    {
        let folder = server.path(init);
        copy("one_layer", &folder);
        let mut settings: serde_json::Value = serde_json::from_slice(&read(folder.join(FILES[0]))).unwrap();
        settings["init_lora_weights"] = init.into();
        fs::write(folder.join(FILES[0]), settings.to_string()).unwrap();
        save(&server, config("", &folder));
        match is_taken {
            true => drop(reload(&server).await.unwrap()),
            false => refused(reload(&server).await, Code::FailedPrecondition, &["init_lora_weights", init]),
        }
    }
}

#[tokio::test]
async fn adapters_over_an_awq_base_are_refused_with_the_cure() {
    use candle_core::quantized::gguf_file::{Content, Value, write};
    let folder = TempDir::new().unwrap();
    let mut file = fs::File::open(saved("model.gguf")).unwrap();
    let mut content = Content::read(&mut file).unwrap();
    content.metadata.insert("general.name".into(), Value::String("Qwen3 8B Awq Compatible Instruct".into()));
    let tensor = |name: &String| content.tensor(&mut file, name, &candle_core::Device::Cpu).unwrap();
    let tensors: Vec<_> = content.tensor_infos.keys().map(tensor).collect();
    let tensors: Vec<_> = content.tensor_infos.keys().map(String::as_str).zip(&tensors).collect();
    let metadata: Vec<_> = content.metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
    write(&mut fs::File::create(folder.path().join("awq.gguf")).unwrap(), &metadata, &tensors).unwrap();
    fs::write(folder.path().join("models.toml"), "llm.model = 'awq.gguf'").unwrap();

    let server = Server::start_in(folder).await;
    save(&server, format!("llm = {{ model = 'awq.gguf', adapters.chat = {:?} }}", saved("one_layer")));
    refused(reload(&server).await, Code::FailedPrecondition, &["rescaled for AWQ", "unsloth/Qwen3-8B-GGUF"]);
    let restarted = vivad().args(["serve", "--grpc=127.0.0.1:0"]).current_dir(&server.folder).output().unwrap();
    assert!(String::from_utf8(restarted.stderr).unwrap().contains("rescaled for AWQ") && !restarted.status.success());
}

#[tokio::test]
async fn an_adapter_is_prompted_by_its_own_chat_template_and_names_its_base() {
    let folder = TempDir::new().unwrap();
    copy("one_layer", folder.path());
    fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let mut settings: serde_json::Value = serde_json::from_slice(&read(folder.path().join(FILES[0]))).unwrap();
    settings["base_model_name_or_path"] = "Qwen/Qwen3-8B".into();
    fs::write(folder.path().join(FILES[0]), settings.to_string()).unwrap();
    let server = Server::start(&config("", folder.path())).await;
    let prompt_tokens = async |adapter: &str| {
        let request = GenerateRequest { adapter: Some(adapter.into()), ..ask("a", 1) };
        server.generate(request).await.unwrap().usage.unwrap().prompt_tokens
    };
    assert!(prompt_tokens("chat").await == 1 && prompt_tokens("").await > 5);
    let status = server.status().await;
    assert_eq!((&status.adapters[0].base_model[..], status.warnings.len()), ("Qwen/Qwen3-8B", 0));
}

#[tokio::test]
async fn a_reload_names_the_keys_that_need_a_restart_and_never_a_value() {
    let server = Server::start(&config("", &saved("all"))).await;
    save(&server, config("context = 1234\n", &saved("one_layer")) + "[limits]\ntexts = 7");
    let warnings = server.admin().reload_adapters(ReloadAdaptersRequest {}).await.unwrap().into_inner().warnings;
    assert_eq!(warnings, ["these keys have changed, and need a restart: limits.texts, llm.context"]);
    assert_eq!(server.status().await.warnings, warnings);

    for typo in ["cache_salt = \"hunter2", "cache_salt = hunter2", "cache_salt: 'hunter2'", "cache_salt = ['hunter2']"]
    {
        save(&server, format!("{}[[llm.prompts]]\n{typo}\nsystem = 'a'", config("", &saved("all"))));
        refused(reload(&server).await, Code::FailedPrecondition, &["line 7", "`cache_salt`"]);
        assert!(!format!("{:?}{}", server.status().await, server.log()).contains("hunter2"));
    }
    save(&server, config("", &saved("all")));
    reload(&server).await.unwrap();
    assert!(server.status().await.warnings.is_empty());
}
