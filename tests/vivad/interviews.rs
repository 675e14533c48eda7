use crate::{fixtures::*, harness::*, vision::crop};
use futures::{SinkExt, StreamExt, TryStreamExt, channel::mpsc, stream};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tonic::{Code, Status, Streaming};
use tonic_types::StatusExt;
use vivad_proto::{
    stream_interview_request::{EndAnswer, Event as In, Frame, Start},
    stream_interview_response::{Answer, Event as Out, answer::EndReason},
    *,
};

pub fn start() -> Start {
    Start { format: Some(float_pcm()), ..Default::default() }
}

pub fn ending_on_silence() -> Start {
    Start { end_silence_ms: Some(3000), ..start() }
}

pub fn pieces(samples: &[f32], bytes: usize) -> Vec<In> {
    f32le(samples).chunks(bytes).map(|piece| In::Audio(piece.to_vec().into())).collect()
}

pub fn phrase() -> Vec<f32> {
    samples(fixture("audio/phrase.wav"))
}

pub fn end(id: &str) -> Vec<In> {
    vec![In::EndAnswer(EndAnswer { id: id.into() })]
}

fn wrap(event: In) -> StreamInterviewRequest {
    StreamInterviewRequest { event: Some(event) }
}

pub async fn play(server: &Server, events: Vec<In>) -> Result<Vec<StreamInterviewResponse>, Status> {
    server.client().stream_interview(stream::iter(events).map(wrap)).await?.into_inner().try_collect().await
}

pub async fn answers(server: &Server, start: Start, events: Vec<In>) -> Vec<Answer> {
    let replies = play(server, [vec![In::Start(start)], events].concat()).await.unwrap();
    replies
        .into_iter()
        .filter_map(|reply| if let Some(Out::Answer(answer)) = reply.event { Some(answer) } else { None })
        .collect()
}

pub struct Open {
    requests: mpsc::Sender<In>,
    replies: Streaming<StreamInterviewResponse>,
}

impl Open {
    pub async fn new(server: &Server, start: Start) -> Result<Self, Status> {
        let (requests, receiver) = mpsc::channel(1);
        let mut this =
            Self { requests, replies: server.client().stream_interview(receiver.map(wrap)).await?.into_inner() };
        this.send(vec![In::Start(start)]).await;
        assert!(matches!(this.replies.message().await?.unwrap().event, Some(Out::Started(_))));
        Ok(this)
    }

    pub async fn send(&mut self, events: Vec<In>) {
        self.requests.send_all(&mut stream::iter(events).map(Ok)).await.unwrap();
    }

    pub async fn next(&mut self) -> Out {
        self.replies.message().await.unwrap().unwrap().event.unwrap()
    }

    pub async fn answer(&mut self) -> Answer {
        loop {
            if let Out::Answer(answer) = self.next().await {
                return answer;
            }
        }
    }
}

#[tokio::test]
async fn answers_end_by_button_silence_and_closing_each_with_its_own_frames() {
    let server = Server::tiny(|_| ()).await;
    let frame = |time_s, crop| vec![In::Frame(Frame { crop, time_s, ..Default::default() })];
    let events = [
        vec![In::Start(Start { frame_embeddings: true, ..ending_on_silence() })],
        frame(1.0, Some(crop("grey.jpg"))),
        frame(2.0, None),
        pieces(&phrase(), 333),
        end("first"),
        end("nothing said"),
        pieces(&[silence(5.0), phrase(), silence(3.5)].concat(), 1601),
        frame(3.0, Some(crop("cmyk.jpg"))),
        pieces(&phrase(), 1 << 20),
    ];
    let mut ended = Vec::new();
    let mut segments = Vec::new();
    let mut frames = Vec::new();
    for reply in play(&server, events.concat()).await.unwrap() {
        match reply.event.unwrap() {
            Out::Started(started) => assert_eq!(started.labels.len(), 7),
            Out::Segment(segment) => segments.push(segment),
            Out::Frame(frame) => {
                frames.push((frame.time_s as u32, reply.answer_index, frame.features.unwrap().embedding.len()))
            }
            Out::Partial(_)
            | Out::Reply(_)
            | Out::SpeechStarted(_)
            | Out::SpeechStopped(_)
            | Out::Reopened(_)
            | Out::NoSpeech(_) => panic!("none was asked for"),
            Out::Answer(answer) => {
                let transcript = answer.transcript.as_ref().unwrap();
                assert_eq!(
                    (&transcript.segments, reply.answer_index),
                    (&std::mem::take(&mut segments), ended.len() as u32)
                );
                assert_eq!(transcript.text.is_empty(), answer.speech_s == 0.0);
                let start = transcript.segments.first().map(|segment| segment.start_s.round() as u32);
                ended.push((answer.id.clone(), answer.end_reason(), answer.features.unwrap().count, start));
            }
        }
    }
    frames.sort();
    assert_eq!(frames, [(1, 0, 128), (2, 0, 0), (3, 3, 128)]);
    let expected = [
        ("first".into(), EndReason::EndAnswer, 1, Some(0)),
        ("nothing said".into(), EndReason::EndAnswer, 0, None),
        (String::new(), EndReason::Silence, 0, Some(6)),
        (String::new(), EndReason::StreamClosed, 1, Some(11)),
    ];
    assert_eq!(ended, expected);
}

#[tokio::test]
async fn by_default_no_pause_ends_an_answer() {
    let server = Server::tiny(|_| ()).await;
    let thoughtful = [phrase(), silence(30.0), phrase(), silence(3.5)].concat();
    let ended = answers(&server, start(), [pieces(&thoughtful, 3200), end("q1")].concat()).await;
    let [answer] = &ended[..] else { panic!("{ended:?}") };
    assert_eq!((&answer.id[..], answer.transcript.as_ref().unwrap().segments.len()), ("q1", 2));
}

#[tokio::test]
async fn calls_that_are_cancelled_as_they_start_end_no_interview_on_their_connection() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    const HEADERS: u8 = 1;
    const RESET: u8 = 3;
    const SETTINGS: u8 = 4;
    const PING: u8 = 6;
    const GOAWAY: u8 = 7;
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // A client library would pace them, so the frames are written at once. The headers are `POST http /`.
    let mut sent = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(SETTINGS, 0, 0, &[])].concat();
    for stream in (1..400).step_by(2) {
        sent.extend([frame(HEADERS, 4, stream, &[0x83, 0x86, 0x84]), frame(RESET, 0, stream, &[0, 0, 0, 8])].concat());
    }
    sent.extend(frame(PING, 0, 0, &[0; 8]));
    let server = Server::tiny(|_| ()).await;
    let mut connection = tokio::net::TcpStream::connect(&server.address).await.unwrap();
    connection.write_all(&sent).await.unwrap();
    let mut head = [0; 9];
    while head[3..5] != [PING, 1] {
        connection.read_exact(&mut head).await.unwrap();
        assert_ne!(head[3], GOAWAY);
        connection.read_exact(&mut vec![0; u16::from_be_bytes([head[1], head[2]]).into()]).await.unwrap();
    }
}

#[tokio::test]
async fn a_browsers_pieces_give_the_uploads_transcript_for_each_new_file() {
    let server = Server::tiny(|_| ()).await;
    for name in ["live.webm", "live_aac.mp4"] {
        let audio = read(fixture(&format!("audio/{name}")));
        let file = [audio.chunks(777).map(|piece| In::Audio(audio.slice_ref(piece))).collect(), end("")].concat();
        let uploaded = server
            .client()
            .transcribe(TranscribeRequest { audio, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .transcript
            .unwrap();
        let answers = answers(&server, Start::default(), [file.clone(), file].concat()).await;
        assert!(answers.len() == 2 && !uploaded.text.is_empty());
        assert!(answers.into_iter().all(|answer| answer.transcript.unwrap().text == uploaded.text), "{name}");
    }
}

#[tokio::test]
async fn partials_come_during_speech_and_an_answer_ended_by_silence_is_ready_before_it_ends() {
    let server = Server::tiny(|_| ()).await;
    let mut open = Open::new(&server, Start { partials: true, ..ending_on_silence() }).await.unwrap();
    open.send(pieces(&phrase()[..12_000].repeat(2), 1 << 20)).await;
    assert!(matches!(open.next().await, Out::Partial(partial) if !partial.text.is_empty()));
    open.send(pieces(&silence(1.0), 1 << 20)).await;
    let Out::Partial(at_the_pause) = open.next().await else { panic!() };
    let steps = server.status().await.models[0].batches;
    open.send(pieces(&silence(2.5), 3200)).await;
    assert_eq!(open.answer().await.transcript.unwrap().text, at_the_pause.text);
    assert_eq!(server.status().await.models[0].batches, steps);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_draft_saves_most_steps_and_changes_nothing() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = samples(data("audio/en_jfk.flac"));
    let steps = async || server.status().await.models[0].batches;
    let speech = [&speech[..], &speech[..112_000]].concat();
    let uploaded = server.transcribe(&speech, SpeechOptions::default()).await;
    let plain_steps = steps().await;

    let mut open = Open::new(&server, Start { partials: true, ..start() }).await.unwrap();
    let (most, rest) = speech.split_at(speech.len() - 12_000);
    open.send(pieces(most, 1 << 24)).await;
    assert!(matches!(open.next().await, Out::Partial(_)));
    let before = steps().await;
    open.send([pieces(rest, 1 << 24), end("")].concat()).await;
    assert_eq!(open.answer().await.transcript.unwrap(), uploaded);
    assert!(2 * (steps().await - before) < plain_steps, "{} of {plain_steps}", steps().await - before);
}

#[tokio::test]
async fn a_stream_that_breaks_the_rules_gets_a_clear_status() {
    let server = Server::tiny(|config| (config.limits.idle_seconds, config.server.max_interviews) = (1, 1)).await;
    let begin = In::Start(start());
    let audio = In::Audio("not a file".into());
    for (events, words) in [
        (vec![], "must be `start`"),
        (vec![audio.clone(), begin.clone()], "must be `start`"),
        (vec![begin.clone(), begin.clone()], "only once"),
        (vec![In::Start(Start::default()), audio], "not WAV"),
        (vec![In::Start(Start::default()), In::Audio(read(fixture("audio/index_last.m4a")))], "index last"),
        (vec![begin, In::Audio(f32le(&[f32::NAN]))], "NaN"),
    ] {
        refused(play(&server, events).await, Code::InvalidArgument, &[words]);
    }
    let mut open = Open::new(&server, start()).await.unwrap();
    let full = Open::new(&server, start()).await.err().unwrap();
    assert!(full.code() == Code::ResourceExhausted && full.get_details_retry_info().unwrap().retry_delay.is_some());
    open.answer().await;
    refused(open.replies.message().await, Code::DeadlineExceeded, &["limits.idle_seconds"]);
    assert!(Open::new(&server, start()).await.is_ok());
}

#[tokio::test]
async fn the_answer_so_far_comes_before_an_error_ends_the_stream() {
    let server = Server::tiny(|config| config.limits.recording_seconds = 4).await;
    for (last, cause) in [(phrase()[..12_000].repeat(6), "limits.recording_seconds"), (vec![f32::NAN], "NaN")] {
        let mut open = Open::new(&server, start()).await.unwrap();
        open.send([pieces(&phrase(), 1 << 20), pieces(&last, 1 << 20)].concat()).await;
        assert!(!open.answer().await.transcript.unwrap().text.is_empty());
        assert!(open.replies.message().await.unwrap_err().message().contains(cause));
    }
}

#[tokio::test]
async fn a_blank_frame_is_counted_apart_and_an_epoch_time_comes_back_whole() {
    let server = Server::tiny(|_| ()).await;
    let covered = Crop { image: read(fixture("covered.jpg")), ..Default::default() };
    let frame = |crop| In::Frame(Frame { crop: Some(crop), time_s: 0.0, timestamp_s: 1_798_364_738.25 });
    let mut open = Open::new(&server, start()).await.unwrap();
    for (crop, is_blank) in [(covered, true), (crop("cmyk.jpg"), false)] {
        open.send(vec![frame(crop)]).await;
        let Out::Frame(frame) = open.next().await else { panic!() };
        assert_eq!((frame.timestamp_s, frame.features.unwrap().blank), (1_798_364_738.25, is_blank));
    }
    open.send(end("")).await;
    let summary = open.answer().await.features.unwrap();
    assert_eq!((summary.count, summary.blank_count), (1, 1));
    assert!(summary.std.iter().all(|&std| std == 0.0));
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn sigterm_delivers_every_answer_of_a_backlog() {
    let mut server = Server::start(WHISPER_TINY).await;
    let speech = samples(data("audio/en_jfk.flac"));
    let mut open = Open::new(&server, start()).await.unwrap();
    for id in 0..8 {
        open.send([pieces(&speech[..36_000], 1 << 20), end(&id.to_string())].concat()).await;
    }
    assert_eq!(open.answer().await.id, "0");
    server.signal("TERM");
    for id in 1..8 {
        let answer = open.answer().await;
        assert!(answer.id == id.to_string() && answer.transcript.unwrap().text.contains("fellow"), "{id}");
    }
    drop(open);
    assert!(server.exit().await.success());
}

#[tokio::test]
async fn a_client_that_floods_and_never_reads_meets_back_pressure_and_holds_up_nobody() {
    let server = Server::tiny(|_| ()).await;
    let sent = Arc::new(AtomicUsize::new(0));
    let counter = sent.clone();
    let id = "x".repeat(100_000);
    let flood = stream::iter([In::Start(start())])
        .chain(stream::iter([pieces(&phrase(), 1 << 20), end(&id)].concat()).cycle().take(20_000));
    let channel = tonic::transport::Channel::from_shared(format!("http://{}", server.address)).unwrap().connect_lazy();
    let flooding = clients(channel, Bearer::default())
        .0
        .stream_interview(flood.inspect(move |_| _ = counter.fetch_add(1, Relaxed)).map(wrap))
        .await
        .unwrap();
    until(async || {
        let before = sent.load(Relaxed);
        tokio::time::sleep(Duration::from_secs(1)).await;
        sent.load(Relaxed) == before
    })
    .await;
    assert!(sent.load(Relaxed) < 400, "{sent:?}");
    assert_eq!(answers(&server, start(), pieces(&phrase(), 3200)).await.len(), 1);
    // The server cancels it in the end, though its caller is still there.
    until(async || server.status().await.open_interviews == 0).await;
    drop(flooding);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_three_minute_answer_loses_and_doubles_no_word() {
    let server = Server::start(WHISPER_TINY).await;
    let speech = samples(data("audio/en_jfk.flac"));
    let once = letters(&server.transcribe(&speech, SpeechOptions::default()).await.text);
    let answer = [speech, silence(0.3)].concat().repeat(16);
    let transcript = answers(&server, start(), pieces(&answer, 3200)).await.remove(0).transcript.unwrap();
    assert_eq!(letters(&transcript.text), once.repeat(16), "{transcript:#?}");
    assert_eq!(server.transcribe(&answer, SpeechOptions::default()).await, transcript);
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn memory_is_flat_over_200_dropped_interviews_and_sigterm_delivers_open_answers() {
    let mut server = Server::start(WHISPER_TINY).await;
    let speech = samples(data("audio/en_jfk.flac"));
    let mut resident = Vec::new();
    server.transcribe(&speech, SpeechOptions::default()).await;
    for round in 0..200 {
        let (start, audio) = match round % 2 {
            0 => (start(), pieces(&speech, 32_000)),
            _ => (Start::default(), vec![In::Audio(read(data("audio/en_jfk.flac")).slice(..300_000))]),
        };
        let mut open = Open::new(&server, start).await.unwrap();
        // A frame is answered, here with an error, only once the audio before it has been heard.
        open.send([audio, vec![In::Frame(Frame::default())]].concat()).await;
        open.next().await;
        drop(open);
        until(async || server.status().await.open_interviews == 0).await;
        resident.push(server.status().await.memory_used_bytes >> 20);
    }
    // Kept, their samples would take 80 MB.
    assert!(resident[180..].iter().min().unwrap() < &(resident[20..40].iter().max().unwrap() + 20), "{resident:?}");

    let mut open = Open::new(&server, start()).await.unwrap();
    open.send([pieces(&speech, 3200), vec![In::Frame(Frame::default())]].concat()).await;
    open.next().await;
    server.signal("TERM");
    let answer = open.answer().await;
    assert!(answer.end_reason() == EndReason::ServerStopping && answer.transcript.unwrap().text.contains("fellow"));
    refused(open.replies.message().await, Code::Unavailable, &["stopping"]);
    assert!(server.exit().await.success() && !server.log().contains("fellow") && !server.log().contains("cut off"));
}
