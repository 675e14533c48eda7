//! The one thread that owns the device, and the way to it.
//!
//! It works in short steps, and never waits on a client, decodes media or compiles a grammar.

mod calibrate;
mod generation;
mod health;
mod jobs;
mod self_check;
mod steps;
#[cfg(test)]
mod tests;
mod thread;
mod warm_up;

pub use generation::{GenerationJob, Lease, Sampled};
pub use health::{Health, Roles, watchdog};
pub use jobs::{Job, Reply, Task};
pub use steps::Model;
pub use warm_up::KvBudget;

use crate::{Costs, Error, Result, demand::OpenInterviews, metrics::Metrics};
use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize},
    },
    thread::{JoinHandle, Thread},
    time::Instant,
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use vivad_ops::Device;

const INBOX: usize = 256;

enum Message {
    Install(Box<Model>, KvBudget, oneshot::Sender<anyhow::Result<()>>),
    Submit(Vec<Job>, Instant),
    /// Something that the thread looks at before each step has changed.
    Wake,
}

/// Counters for one role.
#[derive(Default)]
pub struct Counts {
    pub queued: AtomicUsize,
    pub batches: AtomicU64,
    pub items: AtomicU64,
}

/// What the thread and its callers both see.
#[derive(Default)]
pub struct Shared {
    pub counts: [Counts; 4],
    pub kv_blocks: AtomicUsize,
    pub kv_blocks_used: AtomicUsize,
    /// Rises whenever KV blocks that a lease was keeping are lost.
    pub lost_leased_blocks: AtomicU64,
    pub interviews: OpenInterviews,
    /// A running average of the tokens in the prompts of live replies.
    pub live_prompt_tokens: AtomicUsize,
    pub costs: Mutex<Costs>,
    pub metrics: Metrics,
    pub health: Health,
    /// Cancelled when the device can no longer be trusted.
    pub fault: CancellationToken,
    /// Cancelled to end the thread before its next step.
    pub stop: CancellationToken,
}

/// The sending side of the device thread's queue. The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Inbox {
    sender: mpsc::Sender<Message>,
    thread: Thread,
}

/// A job's result. Dropping it cancels the job.
pub struct Pending<T>(oneshot::Receiver<Result<(T, Range<Instant>)>>);

impl<T> Pending<T> {
    pub fn new() -> (Reply<T>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(receiver))
    }

    /// The result, and when the device worked on it.
    pub async fn wait(self) -> Result<(T, Range<Instant>)> {
        self.0.await.map_err(|_| step_failed())?
    }
}

pub fn step_failed() -> Error {
    Error::Internal("the device failed while it ran this request; the server's log says why".into())
}

impl Inbox {
    pub fn start(device: Device, shared: Arc<Shared>) -> anyhow::Result<(Self, JoinHandle<()>)> {
        let (sender, receiver) = mpsc::channel(INBOX);
        let handle = std::thread::Builder::new()
            .name("vivad-device".into())
            .spawn(move || thread::run(device, shared, receiver))?;
        Ok((Self { sender, thread: handle.thread().clone() }, handle))
    }

    /// An inbox whose jobs never run. They stay queued until the second value is dropped.
    #[cfg(test)]
    pub fn stalled() -> (Self, impl Sized) {
        let (sender, receiver) = mpsc::channel(INBOX);
        (Self { sender, thread: std::thread::current() }, receiver)
    }

    /// Gives the model its caches and measures its steps.
    pub async fn install(&self, model: Model, kv: KvBudget) -> anyhow::Result<()> {
        let (sender, installed) = oneshot::channel();
        self.sender.send(Message::Install(Box::new(model), kv, sender)).await.map_err(|_| step_failed())?;
        installed.await?
    }

    /// Jobs that are submitted together can share their first step.
    pub async fn submit(&self, jobs: Vec<Job>) -> Result<()> {
        self.sender.send(Message::Submit(jobs, Instant::now())).await.map_err(|_| step_failed())?;
        self.thread.unpark();
        Ok(())
    }

    pub fn wake(&self) {
        // A full inbox is no error here, because its messages wake the thread anyway.
        self.sender.try_send(Message::Wake).ok();
        self.thread.unpark();
    }
}
