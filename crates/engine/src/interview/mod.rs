//! A live interview.
//!
//! The listener reads the caller's messages and starts work. The reporter waits for that work and sends its results
//! in order. The short queue between them is the back-pressure: audio is never dropped, only read later. Each reply is
//! a task of its own, which follows what the reporter has sent.

mod answers;
mod audio;
mod drain;
mod frames;
mod listener;
mod rate_limiter;
mod replies;
mod reply;
mod reporter;
mod spoken;
mod tail;

pub use reply::{ReplyEvent, ReplyRequest, Skipped};
pub use spoken::Said;

use crate::{
    AudioFormat, Crop, Engine, Error, Provenance, Result, Role, Segment, SpeechOptions, Summary, Transcript,
    demand::Permit,
    speech::{RunningLanguage, Settings, Speech},
    vision::{CropResult, Vision},
};
use answers::Answers;
use audio::Audio;
use bytes::Bytes;
use frames::FrameContext;
use futures::Stream;
use listener::Listener;
use replies::Replies;
use reporter::Reporter;
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::sync::mpsc;
use vivad_media::SAMPLE_RATE;

/// Segments and answers that may wait for the reporter.
const QUEUE: usize = 4;
/// The host memory that is kept for each interview's reply, whatever other calls take. It holds a prompt of 40 kB with
/// a source of 20 kB.
pub const REPLY_BYTES: usize = 4 << 20;
/// What one interview can hold: a reply, the queue's segments, one being sent, and the tail.
pub const INTERVIEW_BYTES: usize = REPLY_BYTES + (QUEUE + 2) * crate::speech::SEGMENT_BYTES;

#[derive(Clone, Default)]
pub struct InterviewOptions {
    pub format: AudioFormat,
    pub speech: SpeechOptions,
    pub end_silence: Option<Duration>,
    pub partials: bool,
    pub frame_embeddings: bool,
    /// Also send [`Event::SpeechStarted`] and [`Event::Ended`].
    pub voice_events: bool,
    /// The caller says that it will ask for no reply, so admission counts none.
    pub without_replies: bool,
    pub resume: ResumePoint,
}

/// Where an answer begins, so that an interview can go on from there in a new stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResumePoint {
    pub answer_index: u32,
    pub start_s: f64,
    /// The stream's audio bytes before the file in which the answer starts.
    pub file_offset: u64,
    /// The seconds of that file that come before the answer.
    pub skip_s: f64,
}

impl ResumePoint {
    fn check(&self) -> Result<()> {
        const A_WEEK_S: f64 = 604_800.0;
        match [self.start_s, self.skip_s].iter().all(|seconds| (0.0..=A_WEEK_S).contains(seconds)) {
            true => Ok(()),
            false => Err(Error::Invalid(format!("`resume` takes a `start_s` and a `skip_s` from 0 to {A_WEEK_S}"))),
        }
    }

    fn start_sample(&self) -> usize {
        (self.start_s * SAMPLE_RATE as f64).round() as usize
    }

    fn skipped_samples(&self) -> usize {
        (self.skip_s * SAMPLE_RATE as f64).round() as usize
    }
}

/// The caller's own clock, which comes back as it was sent.
#[derive(Clone, Copy, Debug)]
pub struct FrameTime {
    pub time_s: f32,
    pub timestamp_s: f64,
}

pub enum Input {
    Audio(Bytes),
    Frame {
        crop: Crop,
        time: FrameTime,
    },
    EndAnswer {
        id: String,
    },
    Options(SpeechOptions),
    /// Drops the open answer's speech that is not settled.
    Clear,
    EndSilence(Option<Duration>),
    Format(AudioFormat),
    /// A request that could not be read fails that reply, and not the interview.
    Reply {
        id: u64,
        request: Result<Box<ReplyRequest>>,
    },
    /// Cancels the reply to one answer, or all replies if the index is `None`.
    CancelReply {
        answer_index: Option<u32>,
    },
}

#[derive(Debug)]
pub enum Event {
    Partial {
        text: String,
        channel: usize,
    },
    Segment(Segment),
    Answer(Box<Answer>),
    Frame {
        time: FrameTime,
        features: CropResult,
    },
    Reply {
        id: u64,
        event: ReplyEvent,
    },
    /// `SpeechStarted` and `Ended` bypass the reporter's queue, so they may overtake the text of an earlier answer.
    SpeechStarted {
        time_s: f32,
    },
    Ended {
        time_s: f32,
        reason: EndReason,
        has_speech: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum EndReason {
    Silence,
    EndAnswer,
    #[default]
    StreamClosed,
    ServerStopping,
    ModelFailed,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub id: String,
    pub transcript: Transcript,
    pub features: Summary,
    pub frames_dropped: u32,
    pub reason: EndReason,
    /// Where the next answer begins. `None` if a failure of the model cut this answer short.
    pub resume: Option<ResumePoint>,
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
    audio: Audio,
    permit: Permit,
}

impl Engine {
    pub fn interview(self: &Arc<Self>, options: InterviewOptions) -> Result<Interview> {
        let vision =
            self.config.vision.as_ref().map(|_| self.front(Role::Vision, &self.vision).cloned()).transpose()?;
        let speech = self.front(Role::Speech, &self.speech)?.clone();
        let settings = speech.settings(&options.speech)?;
        options.resume.check()?;
        let audio = Audio::new(options.format, options.speech.mixing(), options.resume.skipped_samples())?;
        Ok(Interview { permit: self.admit(&options)?, engine: self.clone(), speech, vision, options, settings, audio })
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
        let Self { engine, speech, vision, options, settings, audio, permit } = self;
        let frame_context = FrameContext {
            vision,
            events: events.clone(),
            host_memory: engine.host_memory.live(),
            with_embeddings: options.frame_embeddings,
            cost: engine.costs().crops,
        };
        let failure = Arc::<OnceLock<Error>>::default();
        let mut replies = Replies::new(engine.clone(), events.clone(), failure.clone());
        let reporter = Reporter {
            events,
            answer_index: options.resume.answer_index,
            language: RunningLanguage::new(speech.clone()),
            failure: failure.clone(),
            shared: engine.shared.clone(),
        };
        let listener = Listener {
            answers: Answers::new(&engine, speech.clone(), settings, &options, frame_context, queue, permit.clone()),
            replies: &mut replies,
            mixing: options.speech.mixing(),
            engine,
            speech,
            audio,
        };
        let listening = async { Ok(listener.run(inputs).await) };
        let ended = tokio::try_join!(listening, reporter.run(queued));
        if failure.get().is_some() {
            replies.finish().await;
        }
        drop(permit);
        ended?.0
    }
}
