//! A live interview.
//!
//! The listener reads the caller's messages and starts work. The reporter waits for that work and sends its results
//! in order. The short queue between them is the back-pressure: audio is never dropped, only read later.

mod drain;
mod frames;
mod listener;
mod rate_limiter;
mod reporter;
mod tail;

use crate::{
    AudioFormat, Crop, Engine, Error, Provenance, Result, Role, Segment, SpeechOptions, Summary, Transcript,
    device::Shared,
    speech::{Settings, Speech},
    vision::{Reading, Vision},
};
use bytes::Bytes;
use futures::Stream;
use listener::Listener;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio::sync::mpsc;
use vivad_media::LiveAudio;

/// Segments and answers that may wait for the reporter.
const QUEUE: usize = 4;
/// The segments that one interview can hold: the queue, one being sent, and the tail.
pub const INTERVIEW_BYTES: usize = (QUEUE + 2) * crate::speech::SEGMENT_BYTES;

#[derive(Clone, Default)]
pub struct InterviewOptions {
    pub format: AudioFormat,
    pub speech: SpeechOptions,
    pub end_silence: Option<Duration>,
    pub partials: bool,
    pub frame_embeddings: bool,
}

/// The caller's own clock, which comes back as it was sent.
#[derive(Clone, Copy, Debug)]
pub struct FrameTime {
    pub time_s: f32,
    pub timestamp_s: f64,
}

pub enum Input {
    Audio(Bytes),
    Frame { crop: Crop, time: FrameTime },
    EndAnswer { id: String },
    Options(SpeechOptions),
}

#[derive(Debug)]
pub enum Event {
    Partial { text: String, channel: usize },
    Segment(Segment),
    Answer(Box<Answer>),
    Frame { time: FrameTime, features: Reading },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum EndReason {
    Silence,
    EndAnswer,
    #[default]
    StreamClosed,
    ServerStopping,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub id: String,
    pub transcript: Transcript,
    pub features: Summary,
    pub frames_dropped: u32,
    pub reason: EndReason,
}

/// Each event goes with the number of its answer.
type Events = mpsc::Sender<(u32, Event)>;

/// An interview that has been admitted.
pub struct Interview {
    engine: Arc<Engine>,
    speech: Arc<Speech>,
    vision: Option<Arc<Vision>>,
    options: InterviewOptions,
    settings: Settings,
    audio: LiveAudio,
    seat: Seat,
}

struct Seat(Arc<Shared>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.open_interviews.fetch_sub(1, Relaxed);
    }
}

impl Engine {
    pub fn interview(self: &Arc<Self>, options: InterviewOptions) -> Result<Interview> {
        let vision =
            self.config.vision.as_ref().map(|_| self.front(Role::Vision, &self.vision).cloned()).transpose()?;
        let speech = self.front(Role::Speech, &self.speech)?.clone();
        let (settings, audio) =
            (speech.settings(&options.speech)?, LiveAudio::new(options.format, options.speech.mixing())?);
        Ok(Interview { seat: self.seat()?, engine: self.clone(), speech, vision, options, settings, audio })
    }

    fn seat(&self) -> Result<Seat> {
        let (configured, capacity) = (self.config.server.max_interviews, self.costs().interview_capacity());
        let taken = self
            .shared
            .open_interviews
            .try_update(Relaxed, Relaxed, |open| (open < configured.min(capacity)).then_some(open + 1));
        taken.map(|_| Seat(self.shared.clone())).map_err(|open| Error::Exhausted {
            message: match open >= configured {
                true => format!("{open} interviews are open, and `server.max_interviews` is {configured}"),
                false => format!("{open} interviews are open, and this device keeps up with the speech of {capacity}"),
            },
            retry: Duration::from_secs(5),
        })
    }
}

impl Interview {
    /// The provenance of speech and vision, and the labels of a frame's probabilities.
    pub fn started(&self) -> (&Provenance, Option<&Provenance>, Vec<String>) {
        let labels = self.vision.as_ref().map(|vision| vision.empty_summary().labels.to_vec());
        (&self.speech.provenance, self.vision.as_ref().map(|vision| &vision.provenance), labels.unwrap_or_default())
    }

    /// Runs until `inputs` end or fail. All that was said before a failure is still delivered.
    pub async fn run(self, inputs: impl Stream<Item = Result<Input>> + Unpin, events: Events) -> Result<()> {
        let (queue, queued) = mpsc::channel(QUEUE);
        let (listener, seat) = Listener::new(self, queue, events.clone());
        let listening = async { Ok(listener.run(inputs).await) };
        tokio::try_join!(listening, reporter::run(queued, events, &seat.0.metrics))?.0
    }
}
