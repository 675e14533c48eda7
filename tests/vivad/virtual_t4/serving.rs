//! `vivad serve`: which kernels it chooses, and whole turns on them.

use super::{Card, faults, gguf, on_cuda};
use crate::{drafting, embedding::MINILM, fixtures::*, harness::*, interviews::*, replies};
use futures::future::join_all;
use serde_json::{Value, json};
use std::fs;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use vivad_proto::{
    stream_interview_request::{Event, Frame, Start},
    stream_interview_response::{Event as Out, reply::Event as Said},
    *,
};

const FUSED: &str = "device.kernels = 'fused'\n";

async fn on_cpu(config: &str) -> Server {
    Server::start(&format!("device.kind = 'cpu'\n{config}")).await
}

async fn kernels(server: &Server) -> Vec<String> {
    server.status().await.models.into_iter().map(|model| model.kernels).collect()
}

async fn metrics(server: &Server) -> String {
    let log = server.log();
    let address = log.split("http://").nth(1).unwrap().split([',', ' ', '\n']).next().unwrap();
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[test]
#[ignore = "needs the virtual T4"]
fn a_driver_that_is_too_old_is_refused_before_any_download() {
    let refusal = Card::new().with("VT4_DRIVER", "11040").refusal("llm.model = 'nobody/nothing'");
    assert!(refusal.contains("supports CUDA 11.4") && !refusal.contains("nobody/nothing"), "{refusal}");
}

#[test]
#[ignore = "needs the virtual T4"]
fn with_no_right_path_the_start_fails_and_says_why() {
    let refusal = faults::ATTENTION[1].plant().refusal(&table("vision", "vit"));
    assert!(refusal.contains("no kernels of the ViT are right"), "{refusal}");
    assert_eq!(refusal.matches("gave wrong results").count(), 3, "{refusal}");
    let refusal = faults::PLAIN_LORA.plant().refusal(&format!("device.kernels = 'plain'\n{}", gguf("")));
    assert!(refusal.contains("the plain path gave wrong results"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs the virtual T4"]
async fn a_kernel_that_crashes_or_is_wrong_in_its_trial_leaves_the_plain_path() {
    let expected = on_cpu(&gguf("")).await.generate(ask("Hello", 4)).await.unwrap().text;
    let crashing = Card::new();
    fs::write(crashing.path("crash-rope_and_cache_64"), "").unwrap();
    let [right, wild, wrong] = [Card::new(), faults::WILD_WRITE.plant(), faults::FUSED_LORA.plant()];
    let fused = format!("{FUSED}{}", gguf(""));
    for (card, config, reason, is_tried, is_fallback) in [
        (&right, &format!("device.kernels = 'plain'\n{}", gguf("")), "`device.kernels`", true, false),
        (&right, &(table("llm", "qwen3") + "context = 512"), "only Q4_K and Q6_K", true, false),
        (&wild, &fused, "ILLEGAL_ADDRESS", true, true),
        (&crashing, &fused, "its process ended", true, true),
        (&wrong, &fused, "wrong results", true, true),
        (&wrong, &fused, "wrong results", false, true),
    ] {
        let server = card.serve(config, "llm").await;
        let status = server.status().await;
        let kernels = &status.models[0].kernels;
        assert!(kernels.starts_with("plain: ") && kernels.contains(reason), "{kernels}");
        assert_eq!(server.log().contains("trying the LLM's kernels"), is_tried, "{reason}");
        assert_eq!(status.warnings.iter().any(|warning| warning.contains("fell back")), is_fallback, "{reason}");
        let text = server.generate(ask("Hello", 4)).await.unwrap().text;
        assert!(text == expected || !config.contains("gguf"), "{text} {expected}");
    }
    // A verdict was kept, and a crash is not.
    fs::remove_file(crashing.path("crash-rope_and_cache_64")).unwrap();
    assert_eq!(kernels(&crashing.serve(&fused, "llm").await).await, ["fused, with CUDA graphs"]);
}

#[tokio::test]
#[ignore = "needs the virtual T4"]
async fn a_wrong_plain_path_does_not_take_the_fused_one_down() {
    let server = faults::PLAIN_ROPE.plant().serve(&gguf(""), "llm").await;
    // Times mean nothing here, so graphs may lose to the same kernels without them.
    assert!(kernels(&server).await[0].starts_with("fused"));
}

#[tokio::test]
#[ignore = "needs the virtual T4 and a download"]
async fn w8a8_is_used_only_once_its_kernels_have_passed_their_trial() {
    let config = format!("{FUSED}server.http = '127.0.0.1:0'\n{MINILM}\nprecision = 'int8'");
    let request =
        EmbedRequest { texts: vec!["백엔드 개발자로 3년 일했습니다.".into()], ..Default::default() };
    let mut answers = Vec::new();
    for (card, path, precision, fallback) in [
        (Card::new(), "fused", "w8a8", 0),
        (faults::WRONG_ROW_SCALE.plant(), "plain: the fused path gave wrong results", "f16", 1),
    ] {
        let server = card.serve(&config, "embedding").await;
        let kernels = kernels(&server).await.remove(0);
        assert!(kernels.starts_with(path), "{kernels}");
        let metrics = metrics(&server).await;
        assert!(metrics.contains(&format!("vivad_kernel_fallback{{role=\"embedding\"}} {fallback}")), "{metrics}");
        let mut reply = server.client().embed(request.clone()).await.unwrap().into_inner();
        assert_eq!(reply.provenance.unwrap().precision, precision);
        answers.push(reply.embeddings.remove(0).values);
    }
    assert!(cosine(&answers[0], &answers[1]) > 0.999 && answers[0] != answers[1]);
}

#[tokio::test]
#[ignore = "needs the virtual T4, VIVAD_TEST_DATA and a download"]
async fn whispers_decoder_keeps_its_graphs_when_its_encoder_falls_back() {
    let config = format!("{FUSED}{WHISPER_TINY}\nprecision = 'int8'\nwindow = 'fitted'");
    let server = faults::TILED_MATMUL.plant().serve(&config, "speech").await;
    let model = server.status().await.models.remove(0);
    assert!(model.kernels.starts_with("encoder (plain: the fused path gave wrong results"), "{}", model.kernels);
    assert!(model.kernels.ends_with("and decoder (fused, with CUDA graphs)"), "{}", model.kernels);
    assert_eq!(model.provenance.unwrap().precision, "f16+w8a8");
    let speech = samples(data("audio/en_jfk.flac"));
    let text = server.transcribe(&speech[..128_000], SpeechOptions::default()).await.text;
    assert!(letters(&text).starts_with("andsomyfellowamericans"), "{text}");
}

/// One answer of a recording and a face, with a reply that quotes it on an adapter.
async fn take_a_turn(server: &Server) -> (stream_interview_response::Answer, Vec<f32>, GenerateResponse) {
    let start = Start { frame_embeddings: true, ..start() };
    let mut open = Open::new(server, start).await.unwrap();
    let face = Crop {
        image: read(data("images/face_astronaut.png")),
        r#box: Some(crop::Box { x: 155, y: 50, width: 140, height: 140 }),
        find_face: false,
    };
    // The virtual T4 is slow enough for a frame to go stale. It is then sent again.
    let mut vector = None;
    for _ in 0..10 {
        open.send(vec![Event::Frame(Frame { crop: Some(face.clone()), ..Default::default() })]).await;
        if let Ok(Out::Frame(frame)) = tokio::time::timeout(std::time::Duration::from_secs(60), open.next()).await {
            vector = frame.features.map(|features| features.embedding);
            break;
        }
    }
    open.send(replies::reply(bound_quote("answer", "chat"), "")).await;
    open.send([pieces(&samples(data("audio/en_jfk.flac"))[..128_000], 3200), end("")].concat()).await;
    let answer = open.answer().await;
    let (streamed, Said::Done(done)) = replies::next_reply(&mut open).await else { panic!("{}", server.log()) };
    assert_eq!(streamed, done.text);
    (answer, vector.expect("every frame went stale"), done)
}

fn bound_quote(source: &str, adapter: &str) -> GenerateRequest {
    let quote = json!({"type": "string", "x-quote-from": source, "minLength": 30});
    let schema = json!({"type": "object", "required": ["q"], "properties": {"q": quote}});
    GenerateRequest { adapter: Some(adapter.into()), ..with_schema(schema, ask("Quote it: ", 150)) }
}

#[tokio::test]
#[ignore = "needs the virtual T4, VIVAD_TEST_DATA and a download"]
async fn real_models_take_a_whole_turn_on_the_fused_paths_and_reload() {
    let config = |adapter: &str| {
        let llm = gguf(&format!("kv_cache = 'int8'\nadapters.chat = {:?}", fixture("qwen3").join(adapter)));
        let vision = "[vision]\nmodel = 'google/vit-base-patch16-224'";
        let w8a8 = "precision = 'int8'";
        [FUSED, WHISPER_TINY, w8a8, vision, w8a8, MINILM, &llm].join("\n")
    };
    let card = Card::new();
    let mut gpu = card.serve(&config("all"), "llm").await;
    let cpu = on_cpu(&config("all")).await;
    let graphs = "fused, with CUDA graphs";
    assert_eq!(kernels(&gpu).await, [&format!("encoder (fused) and decoder ({graphs})"), graphs, "fused", graphs]);

    let mut results = Vec::new();
    for (server, kind) in [(&gpu, on_cuda("")), (&cpu, "device.kind = 'cpu'\n".into())] {
        let (answer, face, done) = take_a_turn(server).await;
        let transcript = answer.transcript.unwrap().text;
        assert!(
            letters(&transcript).starts_with("andsomyfellowamericansasknotwhatyourcountrycandoforyou"),
            "{transcript}"
        );
        assert!(cosine(&face, &list(&expected("vit")[1]["vector"])) >= 0.998);
        assert_eq!(answer.features.unwrap().count, 1);
        assert!(done.citations[0].time.is_some() && done.provenance.as_ref().unwrap().adapter == "chat");

        // These share their steps, with and without the adapter, and with drafts from the transcript.
        let sources = || [("said".into(), transcript.clone())].into();
        let request = |adapter| GenerateRequest { sources: sources(), ..bound_quote("said", adapter) };
        let others = join_all(["", "chat"].map(|adapter| server.generate(request(adapter)))).await;
        let mut texts = Vec::new();
        for reply in others.into_iter().map(Result::unwrap).chain([done]) {
            let quoted = serde_json::from_str::<Value>(&reply.text).unwrap()["q"].clone();
            assert_eq!(quoted, between(&transcript, reply.citations[0].start, reply.citations[0].end));
            texts.push(reply.text);
        }

        let chat = || GenerateRequest { adapter: Some("chat".into()), ..drafting::repetitive(1, 12) };
        let before = server.generate(chat()).await.unwrap();
        fs::write(server.path("models.toml"), kind + &config("patterned")).unwrap();
        server.admin().reload_adapters(ReloadAdaptersRequest {}).await.unwrap();
        let after = server.generate(chat()).await.unwrap();
        assert_ne!(before.provenance.unwrap().adapter_digest, after.provenance.unwrap().adapter_digest);
        let vectors = server.embed(&[&transcript, "네"], embed_request::Overflow::Unspecified).await.unwrap();
        texts.extend([transcript, before.text, after.text]);
        results.push((texts, vectors));
    }
    assert_eq!(results[0].0, results[1].0);
    assert!(
        results[0].1.iter().zip(&results[1].1).all(|(got, expected)| cosine(&got.values, &expected.values) > 0.9999)
    );
    gpu.signal("TERM");
    assert!(gpu.exit().await.success(), "{}", gpu.log());
}
