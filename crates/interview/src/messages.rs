//! What an interview takes and gives.

use bytes::Bytes;
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use vivad_media::{AudioFormat, Levels};
use vivad_roles::{Crop, CropResult, GenerateRequest, Generated, Segment, SpeechOptions, Summary, Transcript};
use vivad_runtime::{Done, Error, Result};
use vivad_scheduler::policy;
use vivad_text::Piece;

#[derive(Clone, Default)]
pub struct InterviewOptions {
    pub format: AudioFormat,
    pub speech: SpeechOptions,
    /// With `None`, only the caller ends an answer.
    pub waits: Option<Waits>,
    /// Answers can reopen until the next question is put, and the caller is told when somebody speaks.
    pub is_hands_free: bool,
    /// Speech counts as started only once it has given words.
    pub needs_words: bool,
    pub partials: bool,
    pub frame_embeddings: bool,
    /// Every frame is a whole one.
    pub find_face: bool,
    /// Also send [`Event::SpeechStarted`], [`Event::SpeechStopped`] and [`Event::Ended`], as soon as each is known.
    pub voice_events: bool,
    /// The caller says that it will ask for no reply, so admission counts none.
    pub without_replies: bool,
    /// Whether reports carry checkpoints.
    pub is_resumable: bool,
    /// Where the stream begins.
    pub checkpoint: Checkpoint,
}

/// How long after its last word an answer ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waits {
    pub finished: Duration,
    /// After an unfinished sentence or a filler.
    pub unfinished: Duration,
    /// How long a question may go without a word before the caller is told.
    pub no_speech: Option<Duration>,
}

/// The waits that a caller has set.
#[derive(Clone, Copy, Debug, Default)]
pub struct TurnDetection {
    pub finished_ms: Option<u32>,
    pub unfinished_ms: Option<u32>,
    pub no_speech_ms: Option<u32>,
}

impl Waits {
    pub const USUAL: Self = Self {
        finished: Duration::from_millis(policy::FINISHED_WAIT_MS),
        unfinished: Duration::from_millis(policy::UNFINISHED_WAIT_MS),
        no_speech: Some(Duration::from_secs(10)),
    };

    /// A plain silence timer.
    pub fn always(wait: Duration) -> Self {
        Self { finished: wait, unfinished: wait, no_speech: None }
    }

    pub fn with(self, set: TurnDetection) -> Result<Self> {
        let duration = |ms: u32| Duration::from_millis(ms.into());
        let finished = set.finished_ms.map_or(self.finished, duration);
        let unfinished = set.unfinished_ms.map_or(self.unfinished.max(finished), duration);
        if finished < duration(300) || unfinished < finished || unfinished > duration(60_000) {
            return Err(Error::Invalid(format!(
                "`turn_detection` needs 300 <= `finished_ms` <= `unfinished_ms` <= 60000, and they are {} and {}",
                finished.as_millis(),
                unfinished.as_millis()
            )));
        }
        let no_speech = set.no_speech_ms.map(duration).or(self.no_speech).filter(|wait| !wait.is_zero());
        Ok(Self { finished, unfinished, no_speech })
    }
}

/// Where an answer begins, by its file. A stream that sends that whole file again can go on from there.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResumePoint {
    pub answer_index: u32,
    pub start_s: f64,
    /// The stream's audio bytes before the file in which the answer starts.
    pub file_offset: u64,
    /// The seconds of that file that come before the answer.
    pub skip_s: f64,
}

/// What another stream needs to go on, with no event lost or given twice. The proto explains each field.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub audio_offset: u64,
    pub requests_read: u64,
    pub pending_requests: Vec<u64>,
    pub open_answer: AnswerStart,
    /// For each channel, where the open answer's last delivered segment ends.
    pub settled_until_s: Vec<f32>,
    /// The frames that each undelivered answer has had, and how many of its others were dropped.
    pub frames: BTreeMap<u32, (Summary, u32)>,
    /// By the number of each one's request.
    pub unfinished_replies: BTreeMap<u64, UnfinishedReply>,
    /// When the last event about speaking was sent.
    pub told_until_s: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct UnfinishedReply {
    pub answer: DeliveredAnswer,
    /// It is kept only in case its answer reopens.
    pub is_written: bool,
}

/// Where an answer begins, or where one that has ended would go on.
#[derive(Clone, Debug, Default)]
pub struct AnswerStart {
    pub index: u32,
    pub time_s: f64,
    /// The file's header, which goes before the audio from the checkpoint's offset on.
    pub header: Bytes,
    /// How much of that audio belongs to earlier answers.
    pub skip_s: f64,
    /// The offset at which the caller ended the answer before. A file of any format may begin there.
    pub ended_at_offset: Option<u64>,
    pub ended: Option<EndedAnswer>,
    /// For each channel.
    pub levels: Vec<Levels>,
}

/// An answer that has been delivered, and could still reopen then.
#[derive(Clone, Debug, Default)]
pub struct EndedAnswer {
    pub id: String,
    pub detection: TurnDetection,
    pub transcript: Arc<Transcript>,
    pub is_reopened: bool,
}

#[derive(Clone, Default)]
pub struct PutQuestion {
    pub id: String,
    pub is_aloud: bool,
    pub detection: TurnDetection,
}

/// What a reply needs of its answer.
#[derive(Clone, Debug, Default)]
pub struct DeliveredAnswer {
    pub index: u32,
    /// With their words' times, even if the caller did not ask for those.
    pub segments: Arc<[Segment]>,
    pub has_unheard_sound: bool,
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
    Waits {
        waits: Option<Waits>,
        needs_words: bool,
    },
    PutQuestion(PutQuestion),
    EndQuestion,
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
    /// Unless the interview is hands-free, this and the next two may overtake the text of an earlier answer.
    SpeechStarted {
        time_s: f32,
    },
    SpeechStopped {
        time_s: f32,
    },
    Ended {
        time_s: f32,
        reason: EndReason,
        has_speech: bool,
        /// The id of the reply that was last requested for it.
        reply: Option<u64>,
    },
    Reopened {
        time_s: f32,
    },
    NoSpeech {
        time_s: f32,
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
    AudioStopped,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub id: String,
    pub transcript: Transcript,
    pub features: Summary,
    pub frames_dropped: u32,
    pub reason: EndReason,
    pub end_s: f32,
    pub can_reopen: bool,
    /// Where the next answer begins. `None` if the model failed in this one, or the stream began within a file.
    pub resume: Option<ResumePoint>,
}

pub struct ReplyRequest {
    pub request: GenerateRequest,
    /// Text that follows the transcript in the last message.
    pub after: String,
}

#[derive(Debug)]
pub enum ReplyEvent {
    Piece(Piece),
    Done(Box<Done<Generated>>),
    Failed(Error),
    Skipped(Skipped),
}

#[derive(Clone, Copy, Debug)]
pub enum Skipped {
    EmptyAnswer,
    /// The answer has no text, but somebody may have spoken.
    UnheardAnswer,
    Cancelled,
    Replaced,
}

pub struct Report {
    pub answer_index: u32,
    pub event: Event,
    pub checkpoint: Option<Box<Checkpoint>>,
    /// In a resumable stream, whether the event exists only because the stream is ending, so that another stream would
    /// give the whole of it.
    pub is_cut_off: bool,
}
