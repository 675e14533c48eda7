//! What callers hand to the device thread, and how they get its result.

use crate::{Error, Result};
use parking_lot::Mutex;
use std::{any::Any, ops::Range, sync::Arc, time::Instant};
use tokio::sync::oneshot;
use vivad_scheduler::{JobId, Priority, Scheduler, Step};

/// A priority that its owner may change while the work waits. Clones share it.
#[derive(Clone, Default)]
pub struct Urgency(Arc<Mutex<Priority>>);

impl Urgency {
    pub fn new(priority: Priority) -> Self {
        Self(Arc::new(Mutex::new(priority)))
    }

    pub fn priority(&self) -> Priority {
        *self.0.lock()
    }

    /// The device thread sees it before its next step.
    pub fn set(&self, priority: Priority) {
        *self.0.lock() = priority;
    }
}

pub struct Job {
    pub(crate) task: Box<dyn Task>,
    pub(crate) urgency: Urgency,
    /// The priority that the scheduler knows.
    pub priority: Priority,
}

impl Job {
    pub fn new(task: impl Task, urgency: &Urgency) -> Self {
        Self { task: Box::new(task), urgency: urgency.clone(), priority: urgency.priority() }
    }

    /// # Panics
    /// If a role's front sent its runner another type of task.
    pub fn task<T: Task>(&mut self) -> &mut T {
        (&mut *self.task as &mut dyn Any).downcast_mut().expect("a runner gets only its own role's tasks")
    }
}

pub fn tasks<T: Task>(jobs: &mut [Job]) -> Vec<&mut T> {
    jobs.iter_mut().map(Job::task).collect()
}

/// What a step did for a job, as evidence of its role's health.
#[derive(Clone, Copy, PartialEq)]
pub enum JobOutcome {
    NoResultYet,
    Finite,
    NotFinite,
}

/// The state of one job. It lives on the device thread.
pub trait Task: Any + Send {
    /// Takes up the result of a step that began at `start`, and has been committed.
    fn settle(&mut self, id: JobId, step: &Step, start: Instant, scheduler: &mut Scheduler) -> JobOutcome;

    /// Called before each step is planned. Returns whether the job is over, because it has answered or its caller has
    /// left.
    fn poll(&mut self, id: JobId, scheduler: &mut Scheduler) -> bool;

    /// Until when the next step should wait for it, if another thread is about to make it ready.
    fn expected_by(&self) -> Option<Instant> {
        None
    }
}

/// A result, and when the device worked on it.
type Timed<T> = Result<(T, Range<Instant>)>;

/// The sending side of a job's result.
pub struct Responder<T> {
    sender: Option<oneshot::Sender<Timed<T>>>,
    /// When the job's first step began.
    pub started: Option<Instant>,
}

/// A job's result. Dropping it cancels the job before the next step.
pub struct Pending<T>(oneshot::Receiver<Timed<T>>);

impl<T> Responder<T> {
    pub fn new() -> (Self, Pending<T>) {
        let (sender, receiver) = oneshot::channel();
        (Self { sender: Some(sender), started: None }, Pending(receiver))
    }

    pub fn send(&mut self, result: Result<T>) {
        let now = Instant::now();
        if let Some(sender) = self.sender.take() {
            sender.send(result.map(|value| (value, self.started.unwrap_or(now)..now))).ok();
        }
    }

    /// Whether the result has been sent, or is no longer wanted.
    pub fn is_over(&self) -> bool {
        self.sender.as_ref().is_none_or(oneshot::Sender::is_closed)
    }
}

impl<T> Pending<T> {
    pub async fn wait(self) -> Timed<T> {
        self.0.await.map_err(|_| Error::step_failed())?
    }
}

/// A task with one input and one output.
pub struct Call<I, O> {
    pub input: I,
    output: Option<Result<O>>,
    responder: Responder<O>,
}

impl<I: Send + 'static, O: Send + 'static> Call<I, O> {
    pub fn job(input: I, urgency: &Urgency) -> (Job, Pending<O>) {
        let (responder, pending) = Responder::new();
        (Job::new(Self { input, output: None, responder }, urgency), pending)
    }

    pub fn answer(&mut self, is_finite: bool, output: O) {
        self.output = Some(if is_finite { Ok(output) } else { Err(Error::not_finite()) });
    }

    pub fn is_answered(&self) -> bool {
        self.output.is_some()
    }
}

impl<I: Send + 'static, O: Send + 'static> Task for Call<I, O> {
    fn settle(&mut self, _: JobId, _: &Step, start: Instant, _: &mut Scheduler) -> JobOutcome {
        self.responder.started.get_or_insert(start);
        let Some(output) = self.output.take() else { return JobOutcome::NoResultYet };
        let outcome = if output.is_ok() { JobOutcome::Finite } else { JobOutcome::NotFinite };
        self.responder.send(output);
        outcome
    }

    fn poll(&mut self, _: JobId, _: &mut Scheduler) -> bool {
        self.responder.is_over()
    }
}
