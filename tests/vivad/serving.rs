use crate::{fixtures::*, harness::*, vision::crop};
use futures::{StreamExt, future::join_all, stream};
use std::sync::Arc;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};
use tonic_types::StatusExt;
use vivad_engine::{Config, Engine, Error, Profile, Shapes, Vision};
use vivad_proto::{embed_request::Overflow, *};

#[tokio::test]
async fn health_and_reflection_name_what_is_served_and_other_roles_are_refused() {
    let mut server = Server::start(&table("embedding", "roberta")).await;
    let health = async |name: &str| {
        HealthClient::new(server.channel.clone())
            .check(HealthCheckRequest { service: name.into() })
            .await
            .map(|reply| reply.into_inner().status())
    };
    for name in ["", "embedding"] {
        until(async || health(name).await.unwrap() == ServingStatus::Serving).await;
    }
    assert_eq!(health("llm").await.unwrap_err().code(), Code::NotFound);
    refused(server.generate(ask("", 1)).await, Code::FailedPrecondition, &["[llm]"]);
    refused(server.client().transcribe(TranscribeRequest::default()).await, Code::FailedPrecondition, &["[speech]"]);

    let request = ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    };
    let mut replies = ServerReflectionClient::new(server.channel.clone())
        .server_reflection_info(stream::iter([request]).chain(stream::pending()))
        .await
        .unwrap()
        .into_inner();
    let listed = format!("{:?}", replies.message().await.unwrap());
    assert!(
        ["vivad.v1.InferenceService", "vivad.v1.AdminService", "grpc.health.v1.Health"]
            .iter()
            .all(|name| listed.contains(name))
    );
    // The reflection stream is still open.
    server.signal("TERM");
    assert!(server.exit().await.success() && !server.log().contains("cut off"));
}

#[tokio::test]
async fn calls_are_unavailable_until_their_model_is_loaded_and_once_the_server_stops() {
    let engine =
        Engine::new(Config { synthetic: Some(Shapes::Tiny), ..Profile::Small.config() }, Arc::new(|_, _, _| ()))
            .unwrap();
    let extract = async || engine.front::<Vision>()?.extract(Vec::new()).await;
    assert!(matches!(extract().await, Err(Error::Unavailable(_))));
    engine.load().await.unwrap();
    assert!(extract().await.is_ok());
    engine.stopping.cancel();
    assert!(matches!(extract().await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn a_fault_of_the_device_turns_health_off_and_fails_the_server() {
    let mut config = Config::parse(&table("embedding", "roberta")).unwrap();
    config.server.grpc = "127.0.0.1:0".parse().unwrap();
    let engine = Engine::new(config, Arc::new(|_, _, _| ())).unwrap();
    let server = vivad_server::Server::bind(engine.clone(), Default::default()).await.unwrap();
    let channel = tonic::transport::Channel::from_shared(format!("http://{}", server.address().unwrap())).unwrap();
    let running = tokio::spawn(server.run());
    let mut health =
        HealthClient::new(channel.connect_lazy()).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    while health.message().await.unwrap().unwrap().status() != ServingStatus::Serving {}
    engine.fault().cancel();
    assert_eq!(health.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert!(running.await.unwrap().unwrap_err().to_string().contains("the device has failed"));
}

#[tokio::test]
async fn calls_from_different_clients_share_steps_and_get_their_own_results() {
    let server = Server::tiny(|_| ()).await;
    let phrase = samples(fixture("audio/phrase.wav"));
    let call = async |index: usize| {
        let text = "가".repeat(index);
        let audio = phrase.repeat(1 + index % 4);
        let crops = vec![crop(&format!("orientation_{}.jpg", 1 + index % 8))];
        let mut client = server.client();
        let texts = [text.as_str()];
        let (transcript, vectors, features) = tokio::join!(
            server.transcribe(&audio, SpeechOptions::default()),
            server.embed(&texts, Overflow::Unspecified),
            client.extract_features(ExtractFeaturesRequest { crops })
        );
        (transcript, vectors.unwrap(), features.unwrap().into_inner().features)
    };
    let together = join_all((0..24).map(call)).await;
    let status = server.status().await;
    assert!(status.models[..3].iter().all(|model| model.items > model.batches), "{status:?}");
    for index in [0, 7, 13, 22] {
        assert!(call(index).await == together[index]);
    }
}

#[tokio::test]
async fn a_full_queue_refuses_with_a_retry_delay() {
    let server = Server::tiny(|config| config.limits.open_calls = 1).await;
    let running = server.client().generate_stream(endless(4000)).await.unwrap();
    let status = server.generate(ask("", 1)).await.unwrap_err();
    assert!(status.code() == Code::ResourceExhausted && status.get_details_retry_info().unwrap().retry_delay.is_some());
    drop(running);
    until(async || server.generate(ask("", 1)).await.is_ok()).await;
}

#[tokio::test]
async fn messages_over_4_mib_pass_each_way_up_to_the_limit() {
    let server = Server::tiny(|config| (config.limits.texts, config.limits.request_size.0) = (20_000, 8 << 20)).await;
    assert_eq!(server.transcribe(&silence(100.0), SpeechOptions::default()).await.duration_s, 100.0);
    assert_eq!(server.embed(&[""; 20_000], Overflow::Unspecified).await.unwrap().len(), 20_000);
    refused(server.embed(&[&"x".repeat(9 << 20)], Overflow::Unspecified).await, Code::OutOfRange, &["8388608"]);
}

#[tokio::test]
async fn nan_from_a_model_is_an_error_and_users_text_reaches_no_log() {
    let folder = tempfile::TempDir::new().unwrap();
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        let mut bytes = read(fixture("qwen3").join(file)).to_vec();
        if file == "model.safetensors" {
            // Only the first token's embedding stays sound, and the check at start-up uses no other.
            let start = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
            let header: serde_json::Value = serde_json::from_slice(&bytes[8..start]).unwrap();
            let table = &header["model.embed_tokens.weight"];
            let offsets: Vec<usize> = list(&table["data_offsets"]);
            let row_bytes = (offsets[1] - offsets[0]) / list::<usize>(&table["shape"])[0];
            bytes[start + offsets[0] + row_bytes..start + offsets[1]].fill(0xff);
        }
        std::fs::write(folder.path().join(file), bytes).unwrap();
    }
    let server = Server::start(&format!("llm.model = {:?}", folder.path())).await;
    refused(server.generate(ask("a secret", 5)).await, Code::Internal, &["NaN"]);
    until(async || server.status().await.kv_tokens_used == 0).await;
    assert!(!server.log().contains("secret") && server.folder.path().read_dir().unwrap().count() == 2);
}
