use crate::{fixtures::*, harness::*, interviews};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, future::join_all, stream};
use std::{io::Cursor, time::Duration};
use tonic::{Code, Status};
use vivad_proto::{embed_request::Overflow, stream_interview_request::Event, *};

/// The smallest budget that the config starts with.
fn least_budget_mib(config: &str) -> u64 {
    let folder = tempfile::TempDir::new().unwrap();
    std::fs::write(folder.path().join("models.toml"), format!("device.memory_budget = '1MiB'\n{config}")).unwrap();
    assert!(vivad().arg("pull").current_dir(&folder).output().unwrap().status.success());
    let advice = String::from_utf8(vivad().arg("plan").current_dir(&folder).output().unwrap().stderr).unwrap();
    advice.split("memory_budget` to ").nth(1).unwrap().split("MiB").next().unwrap().parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn memory_stays_under_the_least_budget_at_every_limit_at_once() {
    let roles = [
        WHISPER_TINY,
        "[vision]\nmodel = 'google/vit-base-patch16-224'",
        &table("embedding", "roberta"),
        &table("llm", "qwen3"),
    ]
    .join("\n");
    let budget = least_budget_mib(&roles);
    let server = &Server::start(&format!("device.memory_budget = '{budget}MiB'\n{roles}")).await;

    let speech = f32le(&samples(data("audio/en_jfk.flac")));
    let recording = Bytes::from(speech.repeat((63 << 20) / speech.len()));
    let mut photo = Cursor::new(Vec::new());
    image::DynamicImage::new_rgba16(8000, 5000).write_to(&mut photo, image::ImageFormat::Png).unwrap();
    let photo = Crop { image: photo.into_inner().into(), ..Default::default() };
    let source: String = (0..26_000).map(|number| format!("{number}번 ")).collect();
    let call = async |kind: usize| -> Result<(), Status> {
        let mut client = server.client();
        match kind {
            0 | 1 => {
                let audio = recording.slice(..if kind == 0 { recording.len() } else { 8 << 20 });
                client.transcribe(TranscribeRequest { audio, format: Some(float_pcm()), options: None }).await.map(drop)
            }
            2 => client.extract_features(ExtractFeaturesRequest { crops: vec![photo.clone(); 8] }).await.map(drop),
            3 => server.embed(&[&source[..source.floor_char_boundary(300)]; 2048], Overflow::Split).await.map(drop),
            4 => {
                let schema = serde_json::json!({"type": "array", "minItems": 500, "items": {"type": "string", "x-quote-from": "cv"}});
                let sources = [("cv".into(), source.clone())].into();
                server.generate(GenerateRequest { sources, ..with_schema(schema, sampled(1, 4000)) }).await.map(drop)
            }
            _ => {
                let audio = stream::repeat(Event::Audio(speech.clone())).take(600);
                let events = stream::iter([Event::Start(interviews::start())]).chain(audio);
                let replies =
                    client.stream_interview(events.map(|event| StreamInterviewRequest { event: Some(event) }));
                replies.await?.into_inner().try_for_each(async |_| Ok(())).await
            }
        }
    };
    let refusals = &std::sync::Mutex::new(Vec::new());
    let callers = join_all((0..6 * 16).map(async |index| {
        loop {
            if let Err(status) = call(index % 6).await {
                assert_eq!(status.code(), Code::ResourceExhausted, "{status:?}");
                refusals.lock().unwrap().push(status.message().to_owned());
            }
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
    }));
    tokio::time::timeout(Duration::from_secs(20), callers.map(drop)).await.ok();

    let peak = server.peak_resident_bytes() >> 20;
    let status = server.status().await;
    println!("{peak} of {budget} MiB");
    assert!(peak <= budget, "{peak} of {budget} MiB");
    assert!(refusals.lock().unwrap().iter().any(|message| message.contains("device.memory_budget")));
    assert!(status.models[0].items > 0, "{status:?}");
    // Whatever the calls held has come back, so the largest fits again.
    let largest = TranscribeRequest { audio: vec![0; 63 << 20].into(), format: Some(float_pcm()), options: None };
    until(async || server.client().transcribe(largest.clone()).await.is_ok()).await;
}
