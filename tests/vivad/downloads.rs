use crate::{fixtures::*, harness::vivad};
use serde_json::json;
use sha2::{Digest, Sha256};
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    sync::{Arc, Mutex},
};
use tempfile::TempDir;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "pytorch_model.bin";
const FILES: [&str; 5] =
    ["config.json", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "tokenizer.json"];

#[derive(Default)]
struct Hub {
    /// Each request's first line, and the first byte that it wants.
    asked: Vec<(String, usize)>,
    /// Files break off here.
    most: usize,
    /// The weights come with their last byte changed.
    corrupts: bool,
    /// Each status is the answer to one request whose path has this text.
    failures: Vec<(&'static str, u16)>,
}

/// Offers the tiny RoBERTa on loopback. Its listing has two pages, and the weights are on the second.
fn serve(listener: TcpListener, hub: &Mutex<Hub>) {
    for mut stream in listener.incoming().flatten() {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let path = head[0].split(' ').nth(1).unwrap().to_owned();
        let from = head
            .iter()
            .find_map(|line| line.strip_prefix("range: bytes=")?.split('-').next()?.parse().ok())
            .unwrap_or(0);
        let file = |name: &str| read(fixture("roberta").join(name));
        let listed = |name: &str| {
            let lfs = json!({"oid": vivad_engine::hex(&Sha256::digest(file(name)))});
            json!({"type": "file", "path": name, "size": file(name).len(), "oid": file(name).len().to_string(), "lfs": lfs})
        };
        let mut link = String::new();
        let body: bytes::Bytes = match path.split_once(&format!("/resolve/{COMMIT}/")) {
            Some((_, name)) => file(name),
            None if path == "/second-page" => json!([listed(WEIGHTS)]).to_string().into(),
            None if path.contains("/tree/") => {
                link = format!("link: <http://{}/second-page>; rel=\"next\"\r\n", listener.local_addr().unwrap());
                json!(FILES.map(listed)).to_string().into()
            }
            None => json!({"id": "some/model", "sha": COMMIT}).to_string().into(),
        };
        let mut hub = hub.lock().unwrap();
        let mut body = body.to_vec();
        *body.last_mut().unwrap() ^= u8::from(hub.corrupts && path.ends_with(WEIGHTS));
        hub.asked.push((head[0].clone(), from));
        if let Some(index) = hub.failures.iter().position(|failure| path.contains(failure.0)) {
            let status = hub.failures.remove(index).1;
            write!(stream, "HTTP/1.1 {status} No\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                .ok();
            continue;
        }
        write!(
            stream,
            "HTTP/1.1 {} OK\r\n{link}content-length: {}\r\nconnection: close\r\n\r\n",
            if from > 0 { 206 } else { 200 },
            body.len() - from
        )
        .ok();
        stream.write_all(&body[from..hub.most.clamp(from, body.len())]).ok();
    }
}

/// A hub, and a folder whose config names its model. The function makes a command that uses both.
fn start(hub: Hub) -> (Arc<Mutex<Hub>>, TempDir, impl Fn(&str) -> Command) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let folder = TempDir::new().unwrap();
    let address = listener.local_addr().unwrap();
    let hub = Arc::new(Mutex::new(hub));
    let served = hub.clone();
    std::thread::spawn(move || serve(listener, &served));
    std::fs::write(folder.path().join("models.toml"), "embedding.model = 'some/model'").unwrap();
    let path = folder.path().to_owned();
    let command = move |name: &str| {
        let mut command = vivad();
        command.arg(name).current_dir(&path).env("HF_HUB_CACHE", path.join("cache")).env_remove("HF_HUB_OFFLINE");
        command.env("HF_ENDPOINT", format!("http://{address}")).env("NO_PROXY", "127.0.0.1").env("HF_TOKEN", "none");
        command
    };
    (hub, folder, command)
}

#[test]
fn a_busy_hub_is_waited_for_and_a_gated_model_asks_for_a_token() {
    let failures = vec![("/revision/", 429), ("/tree/", 504), (WEIGHTS, 429), (WEIGHTS, 504)];
    let (hub, _folder, command) = start(Hub { most: usize::MAX, failures, ..Hub::default() });
    let pulled = command("pull").output().unwrap();
    assert!(pulled.status.success() && hub.lock().unwrap().failures.is_empty(), "{pulled:?}");

    for failure in [("/revision/", 401), ("/tree/", 403), (WEIGHTS, 401), (WEIGHTS, 403)] {
        let (_, _folder, command) = start(Hub { most: usize::MAX, failures: vec![failure; 9], ..Hub::default() });
        let said = String::from_utf8(command("pull").output().unwrap().stderr).unwrap();
        assert!(said.contains("HF_TOKEN") && !said.contains("again"), "{said}");
    }
}

#[test]
fn a_file_that_the_cache_lacks_is_never_taken_for_one_that_the_model_lacks() {
    let (hub, folder, command) = start(Hub { most: usize::MAX, ..Hub::default() });
    assert!(command("pull").output().unwrap().status.success());
    assert!(command("plan").env("HF_HUB_OFFLINE", "1").output().unwrap().status.success());
    let cached = folder.path().join(format!("cache/models--some--model/snapshots/{COMMIT}/modules.json"));
    std::fs::remove_file(&cached).unwrap();
    hub.lock().unwrap().failures = vec![("/tree/", 500); 99];
    for offline in ["1", "0"] {
        let started = command("serve").arg("--grpc=127.0.0.1:0").env("HF_HUB_OFFLINE", offline).output().unwrap();
        let said = String::from_utf8(started.stderr).unwrap();
        assert!(started.status.code() == Some(1) && said.contains("modules.json is not in the cache"), "{said}");
    }
    hub.lock().unwrap().failures.clear();
    assert!(command("pull").output().unwrap().status.success() && cached.is_file());
}

#[test]
fn a_corrupt_download_is_refused_a_broken_one_resumes_and_a_pulled_model_needs_no_network() {
    let (hub, folder, command) = start(Hub { most: usize::MAX, corrupts: true, ..Hub::default() });
    let pull = || command("pull").output().unwrap();
    let corrupt = pull();
    assert!(
        corrupt.status.code() == Some(1) && String::from_utf8_lossy(&corrupt.stderr).contains("SHA-256"),
        "{corrupt:?}"
    );

    *hub.lock().unwrap() = Hub { most: 100_000, ..Hub::default() };
    let broken = pull();
    assert!(
        broken.status.code() == Some(1) && String::from_utf8_lossy(&broken.stderr).contains("again to resume"),
        "{broken:?}"
    );

    *hub.lock().unwrap() = Hub { most: usize::MAX, ..Hub::default() };
    assert!(String::from_utf8_lossy(&pull().stdout).contains(COMMIT));
    let asked = std::mem::take(&mut hub.lock().unwrap().asked);
    assert_eq!(
        asked
            .iter()
            .filter(|asked| asked.0.starts_with("GET /some/model/resolve/"))
            .map(|asked| asked.1)
            .collect::<Vec<_>>(),
        [100_000]
    );
    let cached = folder.path().join(format!("cache/models--some--model/snapshots/{COMMIT}/{WEIGHTS}"));
    assert!(read(cached) == read(fixture("roberta").join(WEIGHTS)));

    assert!(pull().status.success() && hub.lock().unwrap().asked.is_empty());
}
