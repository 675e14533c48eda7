//! Callers that stall, stay silent, or send far too much.

use crate::{fixtures::*, harness::*};
use std::{io::Cursor, process::Command};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, copy},
    net::{TcpListener, TcpStream},
};
use tonic::{Code, transport::Channel};
use vivad_proto::*;

#[tokio::test]
async fn an_upload_that_stalls_ends_after_the_idle_time() {
    let server = Server::tiny(|config| config.limits.idle_seconds = 1).await;
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let channel = Channel::from_shared(format!("http://{}", proxy.local_addr().unwrap())).unwrap().connect_lazy();
    let (mut from_server, mut to_server) = TcpStream::connect(&server.address).await.unwrap().into_split();
    tokio::spawn(async move {
        let (from_client, mut to_client) = proxy.accept().await.unwrap().0.into_split();
        let mut first_bytes = from_client.take(40_000);
        tokio::try_join!(copy(&mut first_bytes, &mut to_server), copy(&mut from_server, &mut to_client))
    });
    let request = TranscribeRequest { audio: f32le(&silence(1.0)), format: Some(float_pcm()), options: None };
    let reply = clients(channel, Bearer::default()).0.transcribe(request).await;
    refused(reply, Code::DeadlineExceeded, &["limits.idle_seconds"]);
}

#[tokio::test]
async fn silent_connections_hold_up_no_stop_and_running_out_of_descriptors_is_logged_once() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("models.toml"), table("embedding", "roberta")).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 40; exec "$0" "$@""#, env!("CARGO_BIN_EXE_vivad")]);
    let mut server = Server::start_with(command, folder).await;
    let _silent = futures::future::try_join_all((0..50).map(|_| TcpStream::connect(&server.address))).await.unwrap();
    until(async || server.log().contains("cannot accept a connection")).await;
    server.embed(&["안녕"], Default::default()).await.unwrap();
    server.signal("TERM");
    assert!(server.exit().await.success());
    let log = server.log();
    assert!(!log.contains("cut off") && log.matches("cannot accept").count() < 5, "{log}");
}

#[tokio::test]
async fn huge_lists_and_thin_images_are_refused_before_they_take_memory() {
    let server =
        Server::start(&[table("llm", "qwen3"), table("vision", "vit"), table("embedding", "roberta")].join("\n")).await;
    let before = server.peak_resident_bytes();
    let many = 1_200_000;
    let calling = ChatMessage { tool_calls: vec![ToolCall::default(); many], ..message("assistant", "") };
    for (request, words) in [
        (GenerateRequest { messages: vec![message("user", "a"); many], ..ask("", 1) }, ["`messages`", "65536"]),
        (GenerateRequest { messages: vec![calling], ..ask("", 1) }, ["`tool_calls`", "65536"]),
        (GenerateRequest { tools: vec![Tool::default(); many], ..ask("", 1) }, ["`tools`", "65536"]),
        (GenerateRequest { stop: vec![String::new(); many], ..ask("", 1) }, ["`stop`", "65536"]),
        (GenerateRequest { messages: vec![message("user", "a"); 60_000], ..ask("", 1) }, ["too long", "llm.context"]),
        (ask(&"가 ".repeat(4 << 20), 1), ["too long", "llm.context"]),
    ] {
        refused(server.generate(request).await, Code::InvalidArgument, &words);
    }
    refused(server.embed(&vec![""; many], Default::default()).await, Code::InvalidArgument, &["limits.texts"]);

    let mut thin = Cursor::new(Vec::new());
    image::DynamicImage::new_luma8(10_000_000, 4).write_to(&mut thin, image::ImageFormat::Png).unwrap();
    let crops = vec![Crop { image: thin.into_inner().into(), ..Default::default() }];
    let reply = server.client().extract_features(ExtractFeaturesRequest { crops }).await.unwrap().into_inner();
    assert!(reply.features[0].error.contains("a side may have 32768 pixels"), "{reply:?}");
    assert!(server.peak_resident_bytes() < before + (120 << 20), "{before} to {}", server.peak_resident_bytes());
}

#[test]
fn a_model_whose_weights_hold_nan_does_not_start() {
    for (role, model) in [("llm", "qwen3"), ("vision", "vit")] {
        let folder = TempDir::new().unwrap();
        for file in std::fs::read_dir(fixture(model)).unwrap().flatten().filter(|file| file.path().is_file()) {
            let mut bytes = read(file.path()).to_vec();
            if file.file_name() == "model.safetensors" {
                let length = bytes.len();
                bytes[length / 2..].fill(0xff);
            }
            std::fs::write(folder.path().join(file.file_name()), bytes).unwrap();
        }
        std::fs::write(folder.path().join("models.toml"), format!("{role}.model = '.'")).unwrap();
        let output = vivad().args(["serve", "--grpc", "127.0.0.1:0"]).current_dir(&folder).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && log.contains(&format!("[{role}]")) && log.contains("NaN"), "{log}");
    }
}
