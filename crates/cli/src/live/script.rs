//! One interview: what is sent when, and how long each result took.

use super::conversation::Conversation;
use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until};
use vivad_engine::simulation::turns::ReplyTimes;
use vivad_media::SAMPLE_RATE;
use vivad_proto::{
    self as proto, Inference,
    stream_interview_request::{self as send, Event as Sent},
    stream_interview_response::{Answer, Event, reply},
};

const PIECES_A_SECOND: usize = 20;
const PIECE_BYTES: usize = 2 * SAMPLE_RATE / PIECES_A_SECOND;
static SILENCE: [u8; PIECE_BYTES] = [0; PIECE_BYTES];

fn duration_of(pcm: &[u8]) -> Duration {
    Duration::from_secs_f64(pcm.len() as f64 / (2 * SAMPLE_RATE) as f64)
}

#[derive(Clone)]
pub struct Script {
    /// One answer's audio, as 16-bit mono PCM at 16 kHz.
    pub pcm: Bytes,
    pub image: Option<Bytes>,
    pub language: String,
    pub answers: usize,
    /// With this, each answer asks for a reply, and the person listens to it for this long.
    pub listening: Option<Duration>,
    /// The server ends each answer, in the silence that is sent while the person listens.
    pub is_hands_free: bool,
}

/// One answer's results. Waits count from when its `end_answer` was due to be sent, or its last word if it is
/// hands-free, so that back-pressure cannot hide a delay.
#[derive(Default)]
pub struct Played {
    pub wait_ms: f64,
    pub answer: Answer,
    pub reply: Option<ReplyTimes>,
    pub reply_tokens: u32,
    pub reply_failure: Option<String>,
    pub has_reopened: bool,
    first_token_ms: Option<f64>,
    first_sentence_ms: Option<f64>,
}

#[allow(clippy::large_enum_variant, reason = "nearly all are of the large kind")]
enum Message {
    Fixed(Sent),
    /// A reply request, which is built when it is due, from the turns that have ended by then.
    Reply {
        answer: usize,
    },
}

impl Script {
    pub fn duration(&self) -> Duration {
        duration_of(&self.pcm)
    }

    /// From the start of one answer to that of the next.
    pub fn turn(&self) -> Duration {
        self.duration() + self.listening.filter(|_| self.answers > 1).unwrap_or_default()
    }

    /// Each message, with when it is due.
    fn messages(&self) -> Vec<(Duration, Message)> {
        let format =
            proto::AudioFormat { encoding: proto::audio_format::Encoding::PcmS16le.into(), ..Default::default() };
        let options = proto::SpeechOptions { language: self.language.clone(), ..Default::default() };
        let without_replies = self.listening.is_none();
        let turn_detection = self.is_hands_free.then(Default::default);
        let start = send::Start {
            format: Some(format),
            options: Some(options),
            without_replies,
            turn_detection,
            ..Default::default()
        };
        let mut due = Duration::ZERO;
        let mut messages = vec![(due, Message::Fixed(Sent::Start(start)))];
        for answer in 0..self.answers {
            let question = send::PutQuestion { id: answer.to_string(), ..Default::default() };
            messages.extend(self.is_hands_free.then_some((due, Message::Fixed(Sent::PutQuestion(question)))));
            messages.extend(self.listening.map(|_| (due, Message::Reply { answer })));
            for (index, piece) in self.pcm.chunks(PIECE_BYTES).enumerate() {
                if let Some(image) = self.image.clone().filter(|_| index % PIECES_A_SECOND == 0) {
                    let crop = Some(proto::Crop { image, ..Default::default() });
                    let frame = send::Frame { crop, time_s: due.as_secs_f32(), timestamp_s: 0.0 };
                    messages.push((due, Message::Fixed(Sent::Frame(frame))));
                }
                due += duration_of(piece);
                messages.push((due, Message::Fixed(Sent::Audio(self.pcm.slice_ref(piece)))));
            }
            let listening = self.listening.unwrap_or_default();
            if self.is_hands_free {
                for _ in 0..listening.as_secs() as usize * PIECES_A_SECOND {
                    due += duration_of(&SILENCE);
                    messages.push((due, Message::Fixed(Sent::Audio(Bytes::from_static(&SILENCE)))));
                }
            } else {
                messages.push((due, Message::Fixed(Sent::EndAnswer(send::EndAnswer { id: answer.to_string() }))));
                due += listening;
            }
        }
        messages
    }

    /// Plays the interview in real time, and calls `heard` with each answer as it arrives.
    pub async fn play(&self, mut client: Inference, heard: impl Fn(&Played)) -> Result<Vec<Played>, tonic::Status> {
        let begun = Instant::now();
        let messages = self.messages();
        let ends = messages.iter().filter(|(_, message)| matches!(message, Message::Fixed(Sent::EndAnswer(_))));
        let mut ends: Vec<_> = ends.map(|(due, _)| begun + *due).collect();
        ends.resize(self.answers, begun);
        let conversation = Arc::new(Mutex::new(Conversation::default()));
        let history = conversation.clone();
        let requests = stream::iter(messages).then(move |(due, message)| {
            let history = history.clone();
            async move {
                sleep_until(begun + due).await;
                let event = match message {
                    Message::Fixed(event) => event,
                    Message::Reply { answer } => Sent::Reply(history.lock().reply(answer)),
                };
                proto::StreamInterviewRequest { event: Some(event) }
            }
        });
        let mut responses = client.stream_interview(requests).await?.into_inner();
        let mut played: Vec<_> = ends.iter().map(|_| Played::default()).collect();
        let mut answered = 0;
        while let Some(response) = responses.message().await? {
            let index = response.answer_index as usize;
            let Some((one, end)) = played.get_mut(index).zip(ends.get_mut(index)) else { continue };
            let wait_ms = end.elapsed().as_secs_f64() * 1000.0;
            match response.event {
                Some(Event::Answer(answer)) => {
                    one.wait_ms = wait_ms;
                    one.answer = answer;
                    answered = index + 1;
                    heard(one);
                }
                Some(Event::SpeechStopped(moment)) => *end = begun + Duration::from_secs_f32(moment.time_s),
                Some(Event::Reopened(_)) => {
                    if one.reply.is_some() {
                        conversation.lock().withdraw_turn();
                    }
                    *one = Played { has_reopened: true, ..Played::default() };
                }
                Some(Event::Reply(reply)) => {
                    if let Some(text) = reply.event.and_then(|event| one.note_reply(event, wait_ms)) {
                        conversation.lock().add_turn(one.text(), text);
                    }
                }
                _ => {}
            }
        }
        played.truncate(answered);
        Ok(played)
    }
}

impl Played {
    pub fn text(&self) -> &str {
        self.answer.transcript.as_ref().map_or("", |transcript| &transcript.text)
    }

    /// Records a reply's event, and returns its text once it is complete. The reply has no grammar, so its first piece
    /// is a sampled token and not a forced one.
    fn note_reply(&mut self, event: reply::Event, wait_ms: f64) -> Option<String> {
        match event {
            reply::Event::Text(text) => {
                self.first_token_ms.get_or_insert(wait_ms);
                if text.contains(['.', '?', '!', '。', '？', '！']) {
                    self.first_sentence_ms.get_or_insert(wait_ms);
                }
            }
            reply::Event::Done(done) => {
                self.reply_tokens = done.usage.unwrap_or_default().completion_tokens;
                let first_token_ms = self.first_token_ms.unwrap_or(wait_ms);
                let rest =
                    (self.reply_tokens > 1 && wait_ms > first_token_ms).then(|| f64::from(self.reply_tokens - 1));
                self.reply = Some(ReplyTimes {
                    first_token_ms,
                    first_sentence_ms: self.first_sentence_ms.unwrap_or(wait_ms),
                    tokens_per_second: rest.map(|tokens| 1000.0 * tokens / (wait_ms - first_token_ms)),
                });
                return Some(done.text);
            }
            reply::Event::Failed(failure) => self.reply_failure = Some(failure.message),
            reply::Event::Reasoning(_) | reply::Event::Skipped(_) => {}
        }
        None
    }
}
