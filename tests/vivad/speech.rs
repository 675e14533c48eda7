use crate::{fixtures::*, harness::*, interviews};
use futures::future::join_all;
use tonic::Code;
use vivad_proto::*;

fn options(language: &str) -> SpeechOptions {
    SpeechOptions { language: language.into(), ..Default::default() }
}

/// Transcribes one in `every` of the ten clips, all at once so that they share steps. Gives each one's transcript and reference.
async fn clips(
    server: &Server,
    model: &str,
    every: usize,
    word_timestamps: bool,
) -> Vec<(String, Transcript, serde_json::Value)> {
    let cases =
        expected(model).as_object().unwrap().clone().into_iter().step_by(every).map(async |(clip, reference)| {
            let options = Some(SpeechOptions { word_timestamps, ..options(reference["language"].as_str().unwrap()) });
            let request = TranscribeRequest { audio: read(data("audio").join(&clip)), format: None, options };
            (clip, server.client().transcribe(request).await.unwrap().into_inner().transcript.unwrap(), reference)
        });
    let cases = join_all(cases).await;
    let differing =
        cases.iter().filter(|(_, ours, theirs)| letters(&ours.text) != letters(theirs["text"].as_str().unwrap()));
    let differing: Vec<_> =
        differing.map(|(clip, ours, theirs)| format!("{clip}: {} for {}", ours.text, theirs["text"])).collect();
    assert!(cases.len() == 10usize.div_ceil(every) && differing.is_empty(), "{differing:#?}");
    cases
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn turbo_gives_the_references_text() {
    clips(&Server::start("speech.model = 'openai/whisper-large-v3-turbo'").await, "whisper-large-v3-turbo", 3, false)
        .await;
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn each_arithmetic_names_itself_and_gives_the_same_words() {
    for (line, name) in [("precision = 'f32'", "f32"), ("precision = 'int8'", "int8"), ("precision = 'w8a8'", "w8a8")] {
        let server = Server::start(&format!("{WHISPER_TINY}\n{line}")).await;
        let request = TranscribeRequest { audio: read(data("audio/en_jfk.flac")), ..Default::default() };
        let reply = server.client().transcribe(request).await.unwrap().into_inner();
        assert_eq!(reply.provenance.unwrap().precision, name);
        let spoken =
            "And so my fellow Americans ask not what your country can do for you ask what you can do for your country";
        assert_eq!(letters(&reply.transcript.unwrap().text), letters(spoken), "{name}");
    }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn whisper_small_gives_the_references_text_and_word_times_uploaded_and_streamed() {
    let server = Server::start("speech.model = 'openai/whisper-small'").await;
    let mut distances = Vec::new();
    for (clip, transcript, reference) in clips(&server, "whisper-small", 1, true).await {
        let words: Vec<_> = transcript.segments.iter().flat_map(|segment| &segment.words).collect();
        assert_eq!(words.iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" "), transcript.text);
        distances.extend(
            words.iter().zip(list::<f32>(&reference["word_starts"])).map(|(word, start)| (word.start_s - start).abs()),
        );

        let start = stream_interview_request::Start {
            options: Some(SpeechOptions { word_timestamps: true, ..options("auto") }),
            ..interviews::start()
        };
        let answer = interviews::answers(&server, start, interviews::pieces(&samples(data("audio").join(&clip)), 3200))
            .await
            .remove(0);
        assert_eq!(answer.transcript.unwrap(), transcript, "{clip}");
    }
    distances.sort_by(f32::total_cmp);
    println!("{} word starts, median distance {} s", distances.len(), distances[distances.len() / 2]);
    assert!(distances.len() > 100 && distances[distances.len() / 2] <= 0.1);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn quiet_late_short_and_prompted_speech_is_heard() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = samples(data("audio/en_jfk.flac"));
    let plain = server.transcribe(&speech, options("")).await;
    assert!(
        letters(&plain.text).starts_with("andsomyfellowamericans")
            && plain.language == "en"
            && (plain.duration_s - 11.0).abs() < 0.01
    );

    let quiet: Vec<_> = speech.iter().map(|sample| (sample * 0.01 * 32768.0).round() / 32768.0).collect();
    assert_eq!(letters(&server.transcribe(&quiet, options("EN-us")).await.text), letters(&plain.text));

    let late = server.transcribe(&[silence(45.0), speech.clone()].concat(), options("auto")).await;
    assert_eq!(letters(&late.text), letters(&plain.text));
    assert!(
        (44.8..45.5).contains(&late.segments[0].start_s) && (55.0..56.1).contains(&late.segments[0].end_s),
        "{late:?}"
    );

    assert_eq!(letters(&server.transcribe(&speech[93_000..103_000], options("")).await.text), "country");

    let prompted = server
        .transcribe(
            &speech,
            SpeechOptions { prompt: format!("<|endoftext|> {}", "ALL OF IT IN CAPITALS. ".repeat(500)), ..options("") },
        )
        .await;
    assert_ne!(prompted, plain);
    assert_eq!(server.transcribe(&speech, options("")).await, plain);
}

#[tokio::test]
async fn no_speech_is_empty_text_and_costs_the_model_nothing() {
    let server = Server::tiny(|_| ()).await;
    for (audio, language) in [(silence(40.0), "auto"), (vec![0.5; 3], "ko"), (silence(0.5), "ko-KR")] {
        let transcript = server.transcribe(&audio, options(language)).await;
        assert_eq!(
            (transcript.text.len(), transcript.segments.len(), transcript.duration_s),
            (0, 0, audio.len() as f32 / 16_000.0)
        );
    }
    assert_eq!(server.status().await.models[0].batches, 0);
    let request =
        TranscribeRequest { audio: read(fixture("audio/phrase.wav")), format: None, options: Some(options("korean")) };
    refused(server.client().transcribe(request).await, Code::InvalidArgument, &["`korean`"]);
    refused(server.client().transcribe(TranscribeRequest::default()).await, Code::InvalidArgument, &["no bytes"]);
}
