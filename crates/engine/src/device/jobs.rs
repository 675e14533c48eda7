//! What callers hand to the device thread.

use super::GenerationJob;
use crate::{Features, Priority, Result, Role, speech::Decoding};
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
    /// Its input is log-mel frames or samples, as the engine takes them.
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

impl Task {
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
