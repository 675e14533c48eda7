//! Speech is not lost, and words are not made up.

use crate::{fixtures::*, harness::*, interviews};
use tonic::Code;
use vivad_proto::*;

const WHISPER_SMALL: &str = "[speech]\nmodel = 'openai/whisper-small'\nlanguage = 'ko'\nprecision = 'int8'";

fn clip(name: &str) -> Vec<f32> {
    samples(data("audio").join(name))
}

fn keywords(terms: &[&str]) -> SpeechOptions {
    SpeechOptions { keywords: terms.iter().map(|&term| term.into()).collect(), ..Default::default() }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_second_speaker_is_not_skipped_and_sounds_give_no_text() {
    let server = Server::start(WHISPER_SMALL).await;
    let first = clip("ko/104_003_0294.flac");
    let second = clip("ko_wudale.wav");
    let both = server.transcribe(&[&first[..], &second].concat(), SpeechOptions::default()).await;
    for turn in [first, second] {
        let alone = server.transcribe(&turn, SpeechOptions::default()).await.text;
        let words: Vec<_> = alone.split_whitespace().map(letters).collect();
        let kept = words.iter().filter(|&word| letters(&both.text).contains(word)).count();
        assert!(3 * kept >= 2 * words.len(), "{alone} in {}", both.text);
    }

    let music = &clip("no_speech/music_vibe_ace_1.ogg")[..128_000];
    let after_music = server.transcribe(&[music, &clip("ko_wudale.wav")].concat(), SpeechOptions::default()).await;
    assert!(after_music.speakers[0].speech[0].start_s > 7.0, "{:?}", after_music.speakers);

    let terms = ["곽혜린", "Kubernetes", "Kafka"];
    let prompted = SpeechOptions { prompt: terms.join(", "), ..Default::default() };
    for (sound, options) in
        [("music_jazz_guitar", prompted), ("cough_1", keywords(&terms)), ("music_trumpet", SpeechOptions::default())]
    {
        let transcript = server.transcribe(&clip(&format!("no_speech/{sound}.ogg")), options).await;
        assert_eq!(transcript.text, "", "{sound}");
        assert!(!transcript.rejected.is_empty(), "{sound} never reached the model");
    }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_keyword_respells_what_was_said_and_adds_nothing() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = clip("en_jfk.flac");
    let plain = server.transcribe(&speech, SpeechOptions::default()).await.text;
    assert_eq!(server.transcribe(&speech, keywords(&["Kubernetes", "your company", "곽혜린"])).await.text, plain);

    // The clip's published text has "홍익대".
    let speech = clip("ko/104_003_0019.flac");
    let korean = |terms| SpeechOptions { language: "ko".into(), ..keywords(terms) };
    let plain = server.transcribe(&speech, korean(&[])).await.text;
    let respelt = server.transcribe(&speech, korean(&["홍익대", "삼성전자"])).await.text;
    assert!(!plain.contains("홍익대") && respelt.contains("홍익대") && !respelt.contains("삼성"), "{plain} {respelt}");
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_pause_is_measured_and_is_in_no_word() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = clip("en_jfk.flac");
    // The cut is after "country", 6.4 s in.
    let paused = [&speech[..103_000], &silence(2.0), &speech[103_000..]].concat();
    let transcript = server.transcribe(&paused, SpeechOptions { word_timestamps: true, ..Default::default() }).await;
    let words: Vec<_> = transcript.segments.iter().flat_map(|segment| &segment.words).collect();
    assert_eq!(words.len(), 22);
    for word in words {
        assert!(
            (word.end_s < 6.7 || word.start_s > 8.2) && word.probability > 0.0 && word.probability <= 1.0,
            "{word:?}"
        );
    }
    let speaker = &transcript.speakers[0];
    assert!(speaker.pauses.iter().any(|pause| pause.start_s < 6.7 && pause.end_s > 8.3), "{speaker:?}");
    let spoken_s: f32 = speaker.speech.iter().map(|one| one.end_s - one.start_s).sum();
    assert!((speaker.words_per_minute * spoken_s / 60.0 - 22.0).abs() < 0.01);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn each_channel_is_heard_by_itself_uploaded_and_live() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = clip("en_jfk.flac");
    let left = [&speech[..40_000], &silence(2.0)].concat();
    let right = [&silence(1.0), &speech[128_000..], &silence(1.0)].concat();
    let stereo: Vec<_> = left.iter().zip(&right).flat_map(|(&left, &right)| [left, right]).collect();
    let format = Some(AudioFormat { channels: 2, ..float_pcm() });
    let options = Some(SpeechOptions { separate_channels: true, word_timestamps: true, ..Default::default() });
    let request = TranscribeRequest { audio: f32le(&stereo), format, options: options.clone() };
    let uploaded = server.client().transcribe(request).await.unwrap().into_inner().transcript.unwrap();
    let start = stream_interview_request::Start { format, options, ..Default::default() };
    let live = interviews::answers(&server, start, interviews::pieces(&stereo, 3333)).await.remove(0).transcript;
    for transcript in [uploaded, live.unwrap()] {
        let said: Vec<_> = transcript.segments.iter().map(|one| (one.channel, letters(&one.text))).collect();
        assert_eq!(said, [(0, "andsomyfellowamericans".into()), (1, "askwhatyoucandoforyourcountry".into())]);
        assert!(transcript.segments[1].words.iter().all(|word| word.channel == 1) && transcript.speakers.len() == 2);
    }
}

#[tokio::test]
async fn too_many_keywords_are_refused_and_a_cut_prompt_is_reported() {
    let server = Server::tiny(|_| ()).await;
    let phrase = samples(fixture("audio/phrase.wav"));
    for options in [keywords(&["Kafka"; 201]), keywords(&[&"가".repeat(101)])] {
        let request = TranscribeRequest { audio: f32le(&phrase), format: Some(float_pcm()), options: Some(options) };
        refused(server.client().transcribe(request).await, Code::InvalidArgument, &["`keywords`"]);
    }
    for (terms, is_cut) in [(1, false), (200, true)] {
        let options = SpeechOptions { prompt: "쿠버네티스, ".repeat(terms), ..keywords(&["Kafka"; 200]) };
        assert_eq!(server.transcribe(&phrase, options).await.prompt_truncated, is_cut);
    }
}

fn in_language(language: &str) -> SpeechOptions {
    SpeechOptions { language: language.into(), word_timestamps: true, ..Default::default() }
}

fn languages(transcript: &Transcript) -> Vec<&str> {
    let mut languages: Vec<_> = transcript.segments.iter().map(|segment| segment.language.as_str()).collect();
    languages.dedup();
    languages
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn speech_is_written_in_the_language_that_it_is_plainly_in() {
    let server = Server::start(WHISPER_SMALL).await;
    let both = [clip("ko_wudale.wav"), silence(1.0), clip("en_jfk.flac")].concat();
    for stated in ["ko", "en"] {
        let transcript = server.transcribe(&both, in_language(stated)).await;
        assert_eq!(languages(&transcript), ["ko", "en"], "{transcript:?}");
        assert!(letters(&transcript.text).contains("askwhatyoucando") && transcript.rejected.is_empty());
    }
    let short = [&clip("ko_wudale.wav")[..], &silence(4.0), &clip("ko/104_003_0374.flac")[32_960..41_600]].concat();
    let transcript = server.transcribe(&short, in_language("auto")).await;
    assert!(transcript.segments.len() == 2 && languages(&transcript) == ["ko"], "{transcript:?}");
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_quick_exchange_keeps_every_phrase_in_order() {
    let server = Server::start(WHISPER_SMALL).await;
    let table = std::fs::read_to_string(data("audio/short_turns.tsv")).unwrap();
    let mut audio = Vec::new();
    let mut phrases_s = Vec::new();
    for row in table.lines().map(|line| Vec::from_iter(line.split('\t'))).filter(|row| row[0] == "12") {
        let [start, end] = [row[2], row[3]].map(|seconds| (seconds.parse::<f32>().unwrap() * 16_000.0) as usize);
        phrases_s.push(vivad_media::seconds(audio.len())..vivad_media::seconds(audio.len() + end - start));
        audio.extend([&clip(row[1])[start..end], &silence(0.3)].concat());
    }
    let transcript = server.transcribe(&audio, in_language("ko")).await;
    let middles_s = transcript.segments.iter().flat_map(|one| &one.words).map(|word| word.start_s.midpoint(word.end_s));
    assert!(middles_s.clone().is_sorted() && transcript.rejected.is_empty(), "{transcript:?}");
    for phrase_s in phrases_s {
        assert!(middles_s.clone().any(|middle_s| phrase_s.contains(&middle_s)), "{phrase_s:?} of {transcript:?}");
    }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_short_window_writes_a_phrase_once() {
    let server = Server::start(&format!("{WHISPER_TINY}\nwindow = 'fitted'")).await;
    let speech = clip("en_jfk.flac");
    for (range, word) in [(0..38_000, "fellow"), (85_000..122_000, "country"), (128_000..170_000, "country")] {
        let text = server.transcribe(&speech[range], SpeechOptions::default()).await.text;
        assert_eq!(text.matches(word).count(), 1, "{text}");
    }
}
