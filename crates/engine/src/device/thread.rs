//! The loop: admit, plan, run, commit.

use super::{Job, Lease, Message, Model, Shared, Task, jobs::Progress, steps::Models};
use crate::{Costs, Priority, Role};
use anyhow::anyhow;
use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, PoisonError, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};
use tokio::sync::mpsc::{Receiver, error::TryRecvError};
use vivad_ops::{Device, Target};
use vivad_scheduler::{Batch, JobId, LeaseId, Load, Scheduler, Step, Work};

/// A CPU needs longer steps than a GPU for batches to form.
const CPU_STEP_MS: f64 = 500.0;
/// One failed step may be its request's fault. This many in a row count as a device fault.
const MAX_FAILURES: usize = 3;
/// How long the next step waits for token masks, as a share of an LLM step's time. A generation whose mask is late
/// loses a whole step.
const MASK_WAIT_SHARE: f64 = 0.25;

pub struct Entry {
    pub job: Job,
    submitted: Instant,
    /// When its first step began.
    pub started: Option<Instant>,
}

/// What became of a step's jobs.
#[derive(Default)]
struct Tally {
    /// The step, or a part of it, ran without an error.
    has_run: bool,
    has_success: bool,
    has_failure: bool,
}

struct Thread {
    device: Device,
    shared: Arc<Shared>,
    models: Models,
    scheduler: Scheduler,
    jobs: BTreeMap<JobId, Entry>,
    leases: BTreeMap<LeaseId, Weak<LeaseId>>,
    next_job: JobId,
    failures: usize,
}

pub fn run(device: Device, shared: Arc<Shared>, mut inbox: Receiver<Message>) {
    // Unless it is told to stop, the server must end with this thread.
    let fault = shared.fault.clone().drop_guard();
    let step_ms = if device.target() == Target::Cpu { CPU_STEP_MS } else { Costs::GPU_STEP_MS };
    let scheduler = Scheduler::new(Costs { step_ms, ..Costs::default() }, 0);
    let models = Models::default();
    let mut thread = Thread {
        device,
        shared,
        models,
        scheduler,
        jobs: BTreeMap::new(),
        leases: BTreeMap::new(),
        next_job: 0,
        failures: 0,
    };
    while thread.failures < MAX_FAILURES {
        if thread.shared.stop.is_cancelled() {
            fault.disarm();
            return;
        }
        for _ in 0..super::INBOX {
            match inbox.try_recv() {
                Ok(message) => thread.admit(message),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        thread.catch_up();
        thread.recheck_failing_roles();
        if let Some(patience) = thread.wait_for_masks() {
            std::thread::park_timeout(patience);
            continue;
        }
        let held_ms = thread.scheduler.hold_frames(|job| thread.jobs[&job].submitted.elapsed().as_secs_f64() * 1000.0);
        let step = thread.scheduler.plan();
        thread.publish();
        match step {
            Some(step) => thread.step(&step),
            // The wake-up that came with the stop request may have been consumed above, so blocking could hang.
            None if thread.shared.stop.is_cancelled() => {}
            None if held_ms.is_some() => {
                std::thread::park_timeout(Duration::from_secs_f64(held_ms.unwrap_or(0.0) / 1000.0))
            }
            None => {
                let Some(message) = inbox.blocking_recv() else { return };
                thread.admit(message);
            }
        }
    }
}

/// whisper.cpp starts threads for each graph. Started from a worker, they would all be pinned to that worker's core.
fn run_on<R: Send>(device: &Device, own_threads: bool, work: impl FnOnce() -> R + Send) -> R {
    if own_threads { work() } else { device.run(work) }
}

impl Thread {
    fn admit(&mut self, message: Message) {
        match message {
            Message::Install(model, kv, installed) => {
                let own_threads = matches!(*model, Model::ExternalSpeech(_));
                let install = || self.models.install(*model, &self.device, kv, &mut self.scheduler);
                let result = run_on(&self.device, own_threads, install);
                self.publish();
                installed.send(result).ok();
            }
            Message::Submit(jobs, at) => jobs.into_iter().for_each(|job| self.add(job, at)),
            Message::Wake => {}
        }
    }

    fn add(&mut self, mut job: Job, submitted: Instant) {
        self.next_job += 1;
        let id = self.next_job;
        let priority = job.priority;
        match &mut job.task {
            Task::Speech { decoding, .. } => self.scheduler.add_speech(id, priority, decoding.window_s),
            Task::Crop { .. } => self.scheduler.add_crop(id, priority),
            Task::Text { tokens, .. } => self.scheduler.add_text(id, priority, tokens.len()),
            Task::Generation(job) => {
                self.scheduler.add_generation(id, priority, job.salt, std::mem::take(&mut job.prompt));
                self.scheduler.set_owner(id, job.owner);
                if job.adapter.is_some() {
                    self.scheduler.charge_adapter(id);
                }
                if let Some(Lease(lease)) = job.lease.take() {
                    self.scheduler.lease_blocks(id, *lease);
                    self.leases.insert(*lease, Arc::downgrade(&lease));
                }
            }
        }
        self.jobs.insert(id, Entry { job, submitted, started: None });
    }

    /// Catches up with what callers have done since the last step.
    fn catch_up(&mut self) {
        self.scheduler.set_open_interviews(self.shared.interviews.demand().interviews);
        let ended = self.leases.extract_if(.., |_, lease| lease.strong_count() == 0);
        ended.for_each(|(lease, _)| self.scheduler.end_lease(lease));
        self.jobs.retain(|&id, Entry { job, .. }| {
            if job.task.is_abandoned() {
                self.scheduler.remove(id);
                return false;
            }
            if job.awaited.take_if(|awaited| awaited.load(Relaxed)).is_some() {
                job.priority = Priority::Awaited;
                self.scheduler.promote(id);
            }
            if let Task::Generation(generation) = &mut job.task {
                generation.receive_guidance(id, &mut self.scheduler);
            }
            true
        });
    }

    fn recheck_failing_roles(&mut self) {
        let health = &self.shared.health;
        for role in health.due_for_a_check() {
            if self.jobs.values().all(|entry| entry.job.task.role() != role) {
                let own_threads = self.models.has_own_threads(role);
                let check = || self.models.check(role, &mut self.scheduler);
                match health.watched(0.0, || run_on(&self.device, own_threads, check)) {
                    Ok(()) => health.set_failing(role, false),
                    Err(_) => health.record_failure(role),
                }
            }
        }
    }

    /// How much longer to wait for the token masks of the generations that were in the last step. Live speech never
    /// waits for them.
    fn wait_for_masks(&self) -> Option<Duration> {
        let awaiting_since = |entry: &Entry| match &entry.job.task {
            Task::Generation(generation) => generation.awaiting_since,
            _ => None,
        };
        let latest = self.jobs.values().filter_map(awaiting_since).max().filter(|_| !self.scheduler.has_live_work())?;
        let step_ms = self.scheduler.costs.of(Work::Llm, Load::units(1).with_logits());
        Duration::from_secs_f64((MASK_WAIT_SHARE * step_ms).max(1.0) / 1000.0).checked_sub(latest.elapsed())
    }

    fn publish(&self) {
        let mut queued = [0; 4];
        self.jobs
            .values()
            .filter(|entry| entry.started.is_none())
            .for_each(|entry| queued[entry.job.task.role() as usize] += 1);
        self.shared.counts.iter().zip(queued).for_each(|(counts, queued)| counts.queued.store(queued, Relaxed));
        self.shared.kv_blocks.store(self.models.kv_blocks, Relaxed);
        let preemptions = &self.shared.metrics.preemptions;
        preemptions.inc_by(self.scheduler.preemptions() - preemptions.get());
        self.shared.lost_leased_blocks.store(self.scheduler.lost_leased_blocks(), Relaxed);
        self.shared.kv_blocks_used.store(self.scheduler.kv_blocks_used(), Relaxed);
        *self.shared.costs.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.costs;
    }

    fn step(&mut self, step: &Step) {
        let jobs = step.jobs();
        let role = match step.work() {
            Work::Encode | Work::Decode => Role::Speech,
            Work::Crops => Role::Vision,
            Work::Texts => Role::Embedding,
            Work::Llm => Role::Llm,
        };
        let counts = &self.shared.counts[role as usize];
        let metrics = &self.shared.metrics;
        metrics.batch_size.of(role).observe(jobs.len() as f64);
        counts.batches.fetch_add(1, Relaxed);
        counts.items.fetch_add(jobs.len() as u64, Relaxed);

        let start = Instant::now();
        let mut entries: Vec<_> = jobs.iter().filter_map(|job| self.jobs.remove(job)).collect();
        for entry in entries.iter_mut().filter(|entry| entry.started.is_none()) {
            entry.started = Some(start);
            // Low-priority work is meant to wait, so its queue time says nothing about the need for another replica.
            if !matches!(entry.job.priority, Priority::Spare | Priority::Background) {
                metrics.queue_seconds.of(role).observe((start - entry.submitted).as_secs_f64());
            }
        }
        let mut tally = Tally::default();
        if let Err(entries) = self.try_step(step, role, entries, &mut tally) {
            // CUDA errors are sticky: if this call fails too, so will every later one.
            if self.device.synchronize().is_err() {
                self.failures = MAX_FAILURES;
                return;
            }
            // Each job is retried alone, so that only the one that caused the error fails.
            for (index, entry) in entries.into_iter().enumerate() {
                if jobs.len() == 1 || self.try_step(&step.part(index), role, vec![entry], &mut tally).is_err() {
                    self.scheduler.remove(jobs[index]);
                    tally.has_failure = true;
                }
            }
        }
        self.failures = if tally.has_run { 0 } else { self.failures + 1 };
        match tally {
            Tally { has_success: true, .. } => self.shared.health.record_success(role),
            Tally { has_failure: true, .. } => self.shared.health.record_failure(role),
            _ => {}
        }
    }

    /// Runs and commits the step. If it fails, the error holds its entries, so that they can be retried.
    fn try_step(
        &mut self,
        step: &Step,
        role: Role,
        mut entries: Vec<Entry>,
        tally: &mut Tally,
    ) -> Result<(), Vec<Entry>> {
        let start = Instant::now();
        let own_threads = self.models.has_own_threads(role);
        let run = || run_on(&self.device, own_threads, || self.models.run(step, &mut entries, &self.scheduler));
        let expected_ms = self.scheduler.costs.of(step.work(), step.load);
        let result = self.shared.health.watched(expected_ms, || catch_unwind(AssertUnwindSafe(run)));
        let mut outputs = match result.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
            Ok(outputs) => outputs.into_iter(),
            Err(error) => {
                tracing::error!("a {role} step of {} jobs failed: {error:#}", entries.len());
                return Err(entries);
            }
        };
        tally.has_run = true;
        self.shared.metrics.compute_seconds.of(role).observe(start.elapsed().as_secs_f64());
        self.scheduler.commit(step, start.elapsed().as_secs_f64() * 1000.0);
        for (id, mut entry) in step.jobs().into_iter().zip(entries) {
            let started = entry.started.unwrap_or(start);
            let is_finite = match entry.job.task.settle(outputs.next(), started) {
                Progress::Answered { is_finite } => {
                    self.scheduler.remove(id);
                    Some(is_finite)
                }
                Progress::Unfinished(task) => {
                    entry.job.task = task;
                    match (&mut self.jobs.entry(id).or_insert(entry).job.task, &step.batch) {
                        (Task::Generation(generation), Batch::Llm(batch)) => {
                            generation.verify_drafts(id, started, batch.draft_row_cost, &mut self.scheduler)
                        }
                        _ => None,
                    }
                }
            };
            if is_finite == Some(false) {
                tracing::error!("the {role} model gave NaN or infinite values");
            }
            tally.has_success |= is_finite == Some(true);
            tally.has_failure |= is_finite == Some(false);
        }
        Ok(())
    }
}
