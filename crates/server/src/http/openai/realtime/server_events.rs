//! An interview's events, as OpenAI's. Each answer is one conversation item.

use super::session::{Detection, Session};
use crate::http::{Failure, openai::losses};
use serde_json::{Value, json};
use vivad_engine::{EndReason, Event, Provenance, Segment, Transcript};

pub struct ServerEvents {
    /// The silence after which a sound has stopped, where a sound starts a turn before it is known to be words.
    sound_ends_after_s: Option<f32>,
    session_id: u64,
    provenance: Value,
    /// Whether a `speech_started` still lacks its `speech_stopped`.
    is_speaking: bool,
    /// The index of the answer that got the latest delta. A further delta of that answer starts with a space.
    last_delta: Option<u32>,
    last_committed: Option<u32>,
    /// An answer with no speech that the session's end cut off. It makes no item.
    skipped: Option<u32>,
}

impl ServerEvents {
    pub fn new(session: &Session, provenance: &Provenance) -> Self {
        Self {
            sound_ends_after_s: sound_ends_after_s(session),
            session_id: session.id,
            provenance: json!(provenance),
            is_speaking: false,
            last_delta: None,
            last_committed: None,
            skipped: None,
        }
    }

    pub fn update(&mut self, session: &Session) {
        self.sound_ends_after_s = sound_ends_after_s(session);
    }

    /// `last_item_id` is that of the conversation's last item, where there is a conversation.
    pub fn of(&mut self, answer: u32, event: &Event, last_item_id: Option<&str>) -> Vec<Value> {
        match *event {
            Event::SpeechStarted { time_s } if !self.is_speaking => vec![self.speech_started(answer, time_s)],
            Event::SpeechStopped { time_s } => {
                let stopped_s = self.sound_ends_after_s.map(|silence_s| time_s + silence_s);
                Vec::from_iter(stopped_s.and_then(|time_s| self.speech_stopped(answer, time_s)))
            }
            Event::Ended { reason: EndReason::StreamClosed | EndReason::ServerStopping, has_speech: false, .. } => {
                self.skipped = Some(answer);
                Vec::new()
            }
            Event::Ended { time_s, .. } => self.ended(answer, time_s, last_item_id),
            Event::Segment(ref segment) => vec![self.delta(answer, &segment.text)],
            Event::Answer(ref ended) if ended.reason == EndReason::ModelFailed => vec![json!({
                "type": "conversation.item.input_audio_transcription.failed",
                "item_id": self.item_id(answer),
                "content_index": 0,
                "error": {"type": "server_error", "message": "the speech model failed"},
            })],
            Event::Answer(ref ended) if self.skipped != Some(answer) => vec![self.completed(answer, &ended.transcript)],
            _ => Vec::new(),
        }
    }

    pub fn item_id(&self, answer: u32) -> String {
        format!("item_{:016x}_{answer}", self.session_id)
    }

    fn speech_started(&mut self, answer: u32, time_s: f32) -> Value {
        self.is_speaking = true;
        json!({
            "type": "input_audio_buffer.speech_started",
            "item_id": self.item_id(answer),
            "audio_start_ms": milliseconds(time_s),
        })
    }

    fn speech_stopped(&mut self, answer: u32, time_s: f32) -> Option<Value> {
        std::mem::take(&mut self.is_speaking).then(|| {
            json!({
                "type": "input_audio_buffer.speech_stopped",
                "item_id": self.item_id(answer),
                "audio_end_ms": milliseconds(time_s),
            })
        })
    }

    fn ended(&mut self, answer: u32, time_s: f32, last_item_id: Option<&str>) -> Vec<Value> {
        let previous = self.last_committed.replace(answer).map(|previous| self.item_id(previous));
        let committed = json!({
            "type": "input_audio_buffer.committed",
            "item_id": self.item_id(answer),
            "previous_item_id": last_item_id.or(previous.as_deref()),
        });
        self.speech_stopped(answer, time_s).into_iter().chain([committed]).collect()
    }

    fn delta(&mut self, answer: u32, text: &str) -> Value {
        let space = if self.last_delta.replace(answer) == Some(answer) { " " } else { "" };
        json!({
            "type": "conversation.item.input_audio_transcription.delta",
            "item_id": self.item_id(answer),
            "content_index": 0,
            "delta": format!("{space}{text}"),
        })
    }

    fn completed(&self, answer: u32, transcript: &Transcript) -> Value {
        let seconds = milliseconds(transcript.duration_s) as f64 / 1000.0;
        let mut event = json!({
            "type": "conversation.item.input_audio_transcription.completed",
            "item_id": self.item_id(answer),
            "content_index": 0,
            "transcript": transcript.text,
            "usage": {"type": "duration", "seconds": seconds},
            "provenance": self.provenance,
        });
        losses::add_to(&mut event, transcript);
        let background = |one: &Segment| json!({"start": losses::rounded(one.time_s.start), "end": losses::rounded(one.time_s.end), "text": one.text});
        event["background"] = transcript.background.iter().map(background).collect();
        if !transcript.language.is_empty() {
            event["languages"] = json!([{"code": transcript.language}]);
        }
        event
    }
}

fn sound_ends_after_s(session: &Session) -> Option<f32> {
    match session.detection {
        Some(Detection::Server { silence_ms }) if !session.needs_words() => Some(silence_ms as f32 / 1000.0),
        _ => None,
    }
}

/// `cause` is the id of the client's event that was refused.
pub fn error(failure: &Failure, cause: Option<String>) -> Value {
    let mut event = failure.as_openai();
    event["type"] = json!("error");
    event["error"]["event_id"] = json!(cause);
    event
}

fn milliseconds(seconds: f32) -> u64 {
    (f64::from(seconds) * 1000.0).round() as u64
}
