//! Where the language is detected, a segment that is too short to show its own takes that of the speech before it.

use super::{
    front::{Settings, Speech},
    judge,
    transcribe::{Detected, Transcribed},
};
use std::sync::Arc;
use vivad_runtime::{Result, Urgency};

/// Takes the segments of one recording or stream, in order.
pub struct RunningLanguage {
    speech: Arc<Speech>,
    latest: Option<u32>,
}

impl RunningLanguage {
    pub fn new(speech: Arc<Speech>) -> Self {
        Self { speech, latest: None }
    }

    pub async fn apply(&mut self, mut heard: Transcribed, urgency: Urgency) -> Result<Transcribed> {
        match (heard.detected.take(), self.latest) {
            (Some(Detected::Plainly(language)), _) => self.latest = Some(language),
            (Some(Detected::ByGuess { language, audio, settings }), Some(latest)) if language != latest => {
                let settings = Settings { language: Some(latest), ..settings };
                return self.speech.clone().transcribe_segment(audio, settings, urgency, Arc::default()).await;
            }
            // A lone "네" is as much Japanese as Korean.
            (Some(Detected::ByGuess { audio, .. }), None) if judge::voiced_s(&audio) < judge::SHORT_SOUND_S => {
                for segment in &mut heard.segments {
                    segment.doubtful = true;
                }
            }
            _ => {}
        }
        Ok(heard)
    }
}
