//! The way to the device thread: its owner's handle, and each role's inbox.

use crate::{
    BuildRunner, Error, Job, Result, Runtime,
    thread::{self, INBOX, Message},
};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    thread::{JoinHandle, Thread},
    time::{Duration, Instant},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use vivad_config::Role;
use vivad_ops::Target;

pub struct DeviceThread {
    runtime: Arc<Runtime>,
    link: Link,
    handle: Mutex<Option<JoinHandle<()>>>,
    stop: CancellationToken,
}

/// The sending side of the thread's queue. The thread ends when the last clone is dropped.
#[derive(Clone)]
struct Link {
    sender: mpsc::Sender<Message>,
    thread: Thread,
}

impl Link {
    async fn send(&self, message: Message) -> Result<()> {
        self.sender.send(message).await.map_err(|_| Error::step_failed())?;
        self.thread.unpark();
        Ok(())
    }

    fn wake(&self) {
        // A full queue is no error here, because its messages wake the thread anyway.
        self.sender.try_send(Message::Wake).ok();
        self.thread.unpark();
    }
}

impl DeviceThread {
    pub fn start(runtime: Arc<Runtime>) -> anyhow::Result<Self> {
        let (sender, receiver) = mpsc::channel(INBOX);
        let stop = CancellationToken::new();
        let (own, stopped) = (runtime.clone(), stop.clone());
        let thread = std::thread::Builder::new().name("vivad-device".into());
        let handle = thread.spawn(move || thread::run(own, receiver, &stopped))?;
        Ok(Self { runtime, link: Link { sender, thread: handle.thread().clone() }, handle: Some(handle).into(), stop })
    }

    /// Each role has one.
    pub fn inbox(&self, role: Role) -> Inbox {
        let permits = Semaphore::new(self.runtime.config.limits.open_calls.min(Semaphore::MAX_PERMITS));
        Inbox { runtime: self.runtime.clone(), role, link: self.link.clone(), permits: permits.into() }
    }

    /// Builds the runner, warms it up, measures its steps and checks it. The role's jobs run from then on.
    pub async fn install(&self, role: Role, runner: BuildRunner) -> anyhow::Result<()> {
        let (sender, installed) = oneshot::channel();
        self.link.send(Message::Install(role, runner, sender)).await?;
        installed.await?
    }

    /// Triggers the self-checks of failing roles, until a step hangs. It then reports a device fault. Each `tick` counts
    /// as a second whatever the clock says, so a process that was suspended does not seem to hang.
    pub async fn watchdog(&self, tick: Duration) {
        let health = &self.runtime.health;
        while !health.is_hanging() {
            if !health.due_for_a_check().is_empty() {
                self.link.wake();
            }
            tokio::time::sleep(tick).await;
        }
        tracing::error!("a step on the device hangs");
        self.runtime.fault.cancel();
    }

    /// Ends the thread after its step, and frees the models. A process that exits while that thread is inside the
    /// driver can crash or hang. On a GPU this blocks for up to 10 s. It does not wait for a CPU's step, which can take
    /// long.
    pub fn stop(&self) {
        const TIMEOUT: Duration = Duration::from_secs(10);
        let Some(handle) = self.handle.lock().take() else { return };
        self.stop.cancel();
        self.link.wake();
        let start = Instant::now();
        while self.runtime.device.target() == Target::Cuda && !handle.is_finished() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
        if handle.is_finished() {
            handle.join().ok();
        }
    }
}

/// Where one role's front sends its jobs.
#[derive(Clone)]
pub struct Inbox {
    pub runtime: Arc<Runtime>,
    role: Role,
    link: Link,
    permits: Arc<Semaphore>,
}

impl Inbox {
    /// One of the role's places for open calls.
    pub fn permit(&self) -> Result<OwnedSemaphorePermit> {
        let limit = self.runtime.config.limits.open_calls;
        self.permits.clone().try_acquire_owned().map_err(|_| Error::Exhausted {
            message: format!("the {} queue is full: `limits.open_calls` is {limit}", self.role),
            retry: Duration::from_secs(1),
        })
    }

    /// Jobs that are submitted together can share their first step.
    pub async fn submit(&self, jobs: Vec<Job>) -> Result<()> {
        self.link.send(Message::Submit(self.role, jobs, Instant::now())).await
    }

    /// Makes the thread poll its jobs, if it is asleep.
    pub fn wake(&self) {
        self.link.wake();
    }
}
