//! What the device thread needs of a role's model.

use crate::{Calibration, Job};
use anyhow::{Result, ensure};
use vivad_scheduler::{JobId, Scheduler, Step};

/// Gives a loaded model its caches. It runs on the device thread, after the runners before it have warmed up.
pub type BuildRunner = Box<dyn FnOnce() -> Result<Box<dyn Runner>> + Send>;

/// A loaded model with its caches. Every method is called on the device thread.
pub trait Runner: Send {
    /// Runs the largest step on a GPU, so that the memory that it needs is taken before the KV cache is sized.
    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Measures the model's steps, and tells the scheduler their costs.
    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()>;

    /// Runs the model on a fixed input, and checks that the result is finite. The role has no job meanwhile.
    fn check(&mut self, scheduler: &mut Scheduler) -> Result<()>;

    /// Tells the scheduler what work a new job is.
    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler);

    /// Catches up with whatever has happened outside its jobs, before a step is planned.
    fn poll(&mut self, _scheduler: &mut Scheduler) {}

    /// Runs one step on its jobs, and leaves the results in their tasks. It may shorten a generation's chunk, whose
    /// rest then stays to be done. After an error, any of the jobs can be run again.
    fn step(&mut self, step: &mut Step, jobs: &mut [Job], scheduler: &Scheduler) -> Result<()>;

    /// Whether it starts threads of its own. Started from a CPU worker, they would all be pinned to that worker's core.
    fn starts_threads(&self) -> bool {
        false
    }
}

pub fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

pub fn ensure_finite(is_finite: bool) -> Result<()> {
    ensure!(is_finite, "it gives NaN or infinite values; its weights may be damaged");
    Ok(())
}
