//! The one thread that owns the device. Its loop is: admit, plan, run, commit.
//!
//! It works in short steps, and never waits on a client, decodes media or computes a grammar's mask.

use crate::{BuildRunner, Calibration, Job, JobOutcome, Runner, Runtime, SchedulerState};
use anyhow::{Context, Result, anyhow};
use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::park_timeout,
    time::{Duration, Instant},
};
use tokio::sync::{
    mpsc::{Receiver, error::TryRecvError},
    oneshot,
};
use tokio_util::sync::CancellationToken;
use vivad_config::{ByRole, Role};
use vivad_ops::{Device, Target};
use vivad_scheduler::{Costs, JobId, Priority, Scheduler, Step};

/// The length of the thread's queue.
pub const INBOX: usize = 256;
/// A CPU needs longer steps than a GPU for batches to form.
const CPU_STEP_MS: f64 = 500.0;
/// One failed step may be its request's fault. This many in a row count as a device fault.
const MAX_FAILURES: usize = 3;

pub enum Message {
    Install(Role, BuildRunner, oneshot::Sender<Result<()>>),
    Submit(Role, Vec<Job>, Instant),
    /// Something that the thread looks at before each step has changed.
    Wake,
}

struct Entry {
    job: Job,
    role: Role,
    /// `None` once its first step has begun.
    queued_since: Option<Instant>,
}

struct Thread {
    runtime: Arc<Runtime>,
    runners: BTreeMap<Role, Box<dyn Runner>>,
    scheduler: Scheduler,
    jobs: BTreeMap<JobId, Entry>,
    next_job: JobId,
    failed_steps: usize,
}

pub fn run(runtime: Arc<Runtime>, mut inbox: Receiver<Message>, stop: &CancellationToken) {
    // Unless it is told to stop, the server must end with this thread.
    let fault = runtime.fault.clone().drop_guard();
    let step_ms = if runtime.device.target() == Target::Cpu { CPU_STEP_MS } else { Costs::GPU_STEP_MS };
    let scheduler = Scheduler::new(Costs { step_ms, ..Costs::default() }, 0);
    let mut thread =
        Thread { runtime, runners: BTreeMap::new(), scheduler, jobs: BTreeMap::new(), next_job: 0, failed_steps: 0 };
    while thread.failed_steps < MAX_FAILURES {
        if stop.is_cancelled() {
            fault.disarm();
            return;
        }
        for _ in 0..INBOX {
            match inbox.try_recv() {
                Ok(message) => thread.admit(message),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        thread.poll();
        thread.recheck_failing_roles();
        if let Some(patience) = thread.wait_for_tasks() {
            park_timeout(patience);
            continue;
        }
        let waited_ms =
            |job| thread.jobs[&job].queued_since.map_or(0.0, |since| since.elapsed().as_secs_f64() * 1000.0);
        let held_ms = thread.scheduler.hold_frames(waited_ms);
        let step = thread.scheduler.plan();
        thread.publish();
        match (step, held_ms) {
            (Some(step), _) => thread.step(step),
            // The wake-up that came with the stop request may have been consumed above, so blocking could hang.
            _ if stop.is_cancelled() => {}
            (None, Some(held_ms)) => park_timeout(Duration::from_secs_f64(held_ms / 1000.0)),
            (None, None) => match inbox.blocking_recv() {
                Some(message) => thread.admit(message),
                None => return,
            },
        }
    }
}

fn run_on<R: Send>(device: &Device, runner: &mut dyn Runner, work: impl FnOnce(&mut dyn Runner) -> R + Send) -> R {
    if runner.starts_threads() { work(runner) } else { device.run(|| work(runner)) }
}

impl Thread {
    fn admit(&mut self, message: Message) {
        match message {
            Message::Install(role, runner, installed) => {
                let result = self.install(role, runner);
                self.publish();
                installed.send(result).ok();
            }
            Message::Submit(role, jobs, at) => {
                for mut job in jobs {
                    self.next_job += 1;
                    if let Some(runner) = self.runners.get_mut(&role) {
                        runner.enqueue(self.next_job, &mut job, &mut self.scheduler);
                    }
                    self.jobs.insert(self.next_job, Entry { job, role, queued_since: Some(at) });
                }
            }
            Message::Wake => {}
        }
    }

    fn install(&mut self, role: Role, build: BuildRunner) -> Result<()> {
        let mut runner = build()?;
        let device = &self.runtime.device;
        let scheduler = &mut self.scheduler;
        run_on(device, &mut *runner, |runner| {
            if device.gpu_memory().is_some() {
                runner.warm_up()?;
            }
            runner.calibrate(Calibration::of(device), scheduler)?;
            runner.check(scheduler)
        })?;
        self.runners.insert(role, runner);
        Ok(())
    }

    /// Catches up with the last step's results, and with what callers have done meanwhile.
    fn poll(&mut self) {
        self.scheduler.set_open_interviews(self.runtime.interviews.len());
        self.jobs.retain(|&id, Entry { job, .. }| {
            if job.task.poll(id, &mut self.scheduler) {
                self.scheduler.remove(id);
                return false;
            }
            if job.priority != job.urgency.priority() {
                job.priority = job.urgency.priority();
                self.scheduler.set_priority(id, job.priority);
            }
            true
        });
        for runner in self.runners.values_mut() {
            runner.poll(&mut self.scheduler);
        }
    }

    fn recheck_failing_roles(&mut self) {
        let Runtime { health, device, .. } = &*self.runtime;
        for role in health.due_for_a_check() {
            if let Some(runner) = self.runners.get_mut(&role)
                && self.jobs.values().all(|entry| entry.role != role)
            {
                let scheduler = &mut self.scheduler;
                match health.watched(0.0, || run_on(device, &mut **runner, |runner| runner.check(scheduler))) {
                    Ok(()) => health.set_failing(role, false),
                    Err(_) => health.record_failure(role),
                }
            }
        }
    }

    /// How much longer to wait for jobs that are about to be ready. Live speech never waits for them.
    fn wait_for_tasks(&self) -> Option<Duration> {
        let latest = self.jobs.values().filter_map(|entry| entry.job.task.expected_by()).max()?;
        if self.scheduler.has_live_work() { None } else { latest.checked_duration_since(Instant::now()) }
    }

    fn publish(&self) {
        let mut queued = ByRole::<usize>::default();
        for entry in self.jobs.values().filter(|entry| entry.queued_since.is_some()) {
            queued[entry.role as usize] += 1;
        }
        for (counts, queued) in self.runtime.counts.iter().zip(queued) {
            counts.queued.store(queued, Relaxed);
        }
        let preemptions = &self.runtime.metrics.preemptions;
        preemptions.inc_by(self.scheduler.preemptions() - preemptions.get());
        *self.runtime.scheduler.lock() = SchedulerState {
            costs: self.scheduler.costs,
            kv_blocks: self.scheduler.kv_blocks(),
            kv_blocks_used: self.scheduler.kv_blocks_used(),
            lost_leased_blocks: self.scheduler.lost_leased_blocks(),
        };
    }

    fn step(&mut self, mut step: Step) {
        let ids = step.jobs();
        let role = self.jobs[&ids[0]].role;
        let mut jobs = self.take_jobs(role, &ids);
        let mut outcomes = Vec::new();
        let mut survivors = vec![true; ids.len()];
        if let Ok(all) = self.run(role, &mut step, &mut jobs) {
            outcomes = all;
        } else if self.runtime.device.synchronize().is_err() {
            // CUDA errors are sticky: if that call fails too, so will every later one.
            self.failed_steps = MAX_FAILURES;
            return;
        } else if ids.len() == 1 {
            survivors[0] = false;
        } else {
            // Each job is retried alone, so that only the one that caused the error fails.
            for (index, job) in jobs.chunks_mut(1).enumerate() {
                match self.run(role, &mut step.part(index), job) {
                    Ok(own) => outcomes.extend(own),
                    Err(_) => survivors[index] = false,
                }
            }
        }

        self.failed_steps = if outcomes.is_empty() { self.failed_steps + 1 } else { 0 };
        if outcomes.contains(&JobOutcome::NotFinite) {
            tracing::error!("the {role} model gave NaN or infinite values");
        }
        if outcomes.contains(&JobOutcome::Finite) {
            self.runtime.health.record_success(role);
        } else if outcomes.contains(&JobOutcome::NotFinite) || survivors.contains(&false) {
            self.runtime.health.record_failure(role);
        }
        for ((id, job), has_survived) in ids.into_iter().zip(jobs).zip(survivors) {
            if has_survived {
                self.jobs.insert(id, Entry { job, role, queued_since: None });
            } else {
                self.scheduler.remove(id);
            }
        }
    }

    /// Takes a step's jobs out of the table, and counts them.
    fn take_jobs(&mut self, role: Role, ids: &[JobId]) -> Vec<Job> {
        let Runtime { counts, metrics, .. } = &*self.runtime;
        metrics.batch_size.of(role).observe(ids.len() as f64);
        counts[role as usize].batches.fetch_add(1, Relaxed);
        counts[role as usize].items.fetch_add(ids.len() as u64, Relaxed);
        let mut jobs = Vec::new();
        for Entry { job, queued_since, .. } in ids.iter().filter_map(|id| self.jobs.remove(id)) {
            // Low-priority work is meant to wait, so its queue time says nothing about the need for another replica.
            if let Some(since) = queued_since
                && job.priority < Priority::Spare
            {
                metrics.queue_seconds.of(role).observe(since.elapsed().as_secs_f64());
            }
            jobs.push(job);
        }
        jobs
    }

    /// Runs the step, commits it, and lets each task take up its result.
    fn run(&mut self, role: Role, step: &mut Step, jobs: &mut [Job]) -> Result<Vec<JobOutcome>> {
        let Runtime { health, device, metrics, .. } = &*self.runtime;
        let runner = self.runners.get_mut(&role).context("its model is not loaded")?;
        let scheduler = &self.scheduler;
        let expected_ms = scheduler.costs.of(step.work(), step.load);
        let start = Instant::now();
        let work = || run_on(device, &mut **runner, |runner| runner.step(step, jobs, scheduler));
        let ran = health.watched(expected_ms, || catch_unwind(AssertUnwindSafe(work)));
        if let Err(error) = ran.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
            tracing::error!("a {role} step of {} jobs failed: {error:#}", jobs.len());
            return Err(error);
        }
        metrics.compute_seconds.of(role).observe(start.elapsed().as_secs_f64());
        self.scheduler.commit(step, start.elapsed().as_secs_f64() * 1000.0);
        let jobs = step.jobs().into_iter().zip(jobs);
        Ok(jobs.map(|(id, job)| job.task.settle(id, step, start, &mut self.scheduler)).collect())
    }
}
