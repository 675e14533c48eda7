//! An interview's events, as OpenAI's. Each answer is one conversation item.

use super::session::Session;
use crate::http::{Failure, openai::losses};
use serde_json::{Value, json};
use vivad_engine::{EndReason, Event, Provenance, Transcript};

pub struct ServerEvents {
    /// Whether turn detection is on. `speech_started` is sent only then.
    pub detects_turns: bool,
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
            detects_turns: session.detects_turns(),
            session_id: session.id,
            provenance: json!(provenance),
            is_speaking: false,
            last_delta: None,
            last_committed: None,
            skipped: None,
        }
    }

    pub fn of(&mut self, answer: u32, event: Event) -> Vec<Value> {
        match event {
            Event::SpeechStarted { time_s } if self.detects_turns => vec![self.speech_started(answer, time_s)],
            Event::Ended { reason: EndReason::StreamClosed | EndReason::ServerStopping, has_speech: false, .. } => {
                self.skipped = Some(answer);
                Vec::new()
            }
            Event::Ended { time_s, .. } => self.ended(answer, time_s),
            Event::Segment(segment) => vec![self.delta(answer, &segment.text)],
            Event::Answer(ended) if ended.reason == EndReason::ModelFailed => vec![json!({
                "type": "conversation.item.input_audio_transcription.failed",
                "item_id": self.item_id(answer),
                "content_index": 0,
                "error": {"type": "server_error", "message": "the speech model failed"},
            })],
            Event::Answer(ended) if self.skipped != Some(answer) => vec![self.completed(answer, &ended.transcript)],
            _ => Vec::new(),
        }
    }

    fn item_id(&self, answer: u32) -> String {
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

    fn ended(&mut self, answer: u32, time_s: f32) -> Vec<Value> {
        let item_id = self.item_id(answer);
        let previous = self.last_committed.replace(answer);
        let previous_id = previous.map(|previous| self.item_id(previous));
        let mut events = Vec::new();
        if std::mem::take(&mut self.is_speaking) {
            events.push(json!({
                "type": "input_audio_buffer.speech_stopped",
                "item_id": item_id,
                "audio_end_ms": milliseconds(time_s),
            }));
        }
        events
            .push(json!({"type": "input_audio_buffer.committed", "item_id": item_id, "previous_item_id": previous_id}));
        events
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
        if !transcript.language.is_empty() {
            event["languages"] = json!([{"code": transcript.language}]);
        }
        event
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
