//! What callers hand to the device thread.

use super::{GenerationJob, self_check::is_finite};
use crate::{Error, Features, Priority, Result, Role, whisper::Decoding};
use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};
use tokio::sync::oneshot;

pub type Reply<T> = oneshot::Sender<Result<(T, Range<Instant>)>>;

pub struct Job {
    pub task: Task,
    pub priority: Priority,
    /// Set when the live answer that this belongs to ends.
    pub awaited: Option<Arc<AtomicBool>>,
}

pub enum Task {
    /// A segment to transcribe. `input` is log-mel frames for candle, and samples for whisper.cpp.
    Speech {
        input: Vec<f32>,
        decoding: Box<Decoding>,
        reply: Reply<Box<Decoding>>,
    },
    Crop {
        pixels: Vec<f32>,
        reply: Reply<Features>,
    },
    Text {
        tokens: Vec<u32>,
        reply: Reply<Vec<f32>>,
    },
    Generation(Box<GenerationJob>),
}

/// A step's result for a crop or a text. Speech jobs and generations keep their results in their tasks.
pub enum Output {
    Features(Features),
    Vector(Vec<f32>),
}

pub enum Progress {
    Unfinished(Task),
    Answered { is_finite: bool },
}

impl Task {
    /// After a step: answers the job if it is done.
    pub fn settle(self, output: Option<Output>, started: Instant) -> Progress {
        fn answer<T>(reply: Reply<T>, is_finite: bool, value: T, started: Instant) -> Progress {
            reply.send(if is_finite { Ok((value, started..Instant::now())) } else { Err(Error::not_finite()) }).ok();
            Progress::Answered { is_finite }
        }
        match (self, output) {
            (Self::Speech { decoding, reply, .. }, _) if decoding.is_over() => {
                answer(reply, decoding.is_finite(), decoding, started)
            }
            (Self::Crop { reply, .. }, Some(Output::Features(features))) => {
                answer(reply, is_finite(&features.embedding) && is_finite(&features.probabilities), features, started)
            }
            (Self::Text { reply, .. }, Some(Output::Vector(vector))) => {
                answer(reply, is_finite(&vector), vector, started)
            }
            (task, _) => Progress::Unfinished(task),
        }
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Speech { .. } => Role::Speech,
            Self::Crop { .. } => Role::Vision,
            Self::Text { .. } => Role::Embedding,
            Self::Generation(_) => Role::Llm,
        }
    }

    pub fn is_abandoned(&self) -> bool {
        match self {
            Self::Speech { reply, .. } => reply.is_closed(),
            Self::Crop { reply, .. } => reply.is_closed(),
            Self::Text { reply, .. } => reply.is_closed(),
            Self::Generation(job) => job.is_abandoned(),
        }
    }
}
