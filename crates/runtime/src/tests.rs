//! The device thread, with a model that fails on demand.

use crate::*;
use futures::future::join_all;
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio_util::sync::CancellationToken;
use vivad_config::{Config, Role};
use vivad_ops::Device;
use vivad_scheduler::{JobId, Scheduler, Step, Work};

const FAILS: u32 = 1;
const PANICS: u32 = 2;
const GIVES_NAN: u32 = 3;
const HANGS: u32 = 4;
const WORKS: u32 = 5;

/// A call's input says what happens to its batch.
struct Scripted(CancellationToken);

impl Runner for Scripted {
    fn calibrate(&mut self, _: Calibration, _: &mut Scheduler) -> anyhow::Result<()> {
        Ok(())
    }

    fn check(&mut self, _: &mut Scheduler) -> anyhow::Result<()> {
        Ok(())
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        scheduler.add_item(id, job.priority, Work::Texts, 1);
    }

    fn step(&mut self, _: &mut Step, jobs: &mut [Job], _: &Scheduler) -> anyhow::Result<()> {
        let calls = tasks::<Call<u32, f32>>(jobs);
        let has = |input| calls.iter().any(|call| call.input == input);
        anyhow::ensure!(!has(FAILS));
        assert!(!has(PANICS));
        while has(HANGS) && !self.0.is_cancelled() {
            std::thread::sleep(Duration::from_millis(1));
        }
        for call in calls {
            call.answer(call.input != GIVES_NAN, call.input as f32);
        }
        Ok(())
    }
}

async fn start() -> (Arc<Runtime>, DeviceThread) {
    let runtime = Runtime::new(Config::default(), Device::cpu(), MemoryBudget::default());
    let thread = DeviceThread::start(runtime.clone()).unwrap();
    let runner = Scripted(runtime.fault.clone());
    thread.install(Role::Embedding, Box::new(|| Ok(Box::new(runner)))).await.unwrap();
    (runtime, thread)
}

async fn embed(thread: &DeviceThread, inputs: &[u32]) -> Vec<Option<f32>> {
    let (jobs, results): (_, Vec<_>) = inputs.iter().map(|&input| Call::job(input, &Urgency::default())).unzip();
    thread.inbox(Role::Embedding).submit(jobs).await.unwrap();
    join_all(results.into_iter().map(async |pending| Some(pending.wait().await.ok()?.0))).await
}

#[tokio::test]
async fn only_the_guilty_parts_of_a_failed_batch_fail() {
    let (runtime, thread) = start().await;
    for round in 1..=4 {
        assert_eq!(embed(&thread, &[7, FAILS, 8, PANICS, 9]).await, [Some(7.0), None, Some(8.0), None, Some(9.0)]);
        assert_eq!(runtime.counts[Role::Embedding as usize].batches.load(Relaxed), round);
    }
    assert!(!runtime.fault.is_cancelled() && runtime.health.roles.borrow().failing.is_empty());
}

#[tokio::test]
async fn three_failed_steps_in_a_row_are_a_fault_of_the_device() {
    let (runtime, thread) = start().await;
    for _ in 0..3 {
        assert!(!runtime.fault.is_cancelled());
        assert_eq!(embed(&thread, &[FAILS]).await, [None]);
    }
    runtime.fault.cancelled().await;
}

#[tokio::test]
async fn a_role_that_keeps_giving_nan_is_failing_until_a_call_works() {
    let (runtime, thread) = start().await;
    let mut roles = runtime.health.roles.subscribe();
    for _ in 0..3 {
        assert!(roles.borrow().failing.is_empty());
        assert_eq!(embed(&thread, &[GIVES_NAN]).await, [None]);
    }
    roles.wait_for(|roles| roles.failing == [Role::Embedding]).await.unwrap();
    embed(&thread, &[WORKS]).await;
    roles.wait_for(|roles| roles.failing.is_empty()).await.unwrap();
    assert!(!runtime.fault.is_cancelled());
}

#[tokio::test]
async fn a_step_that_hangs_is_a_fault_of_the_device() {
    let (runtime, thread) = start().await;
    tokio::join!(embed(&thread, &[HANGS]), thread.watchdog(Duration::from_millis(1)));
    assert!(runtime.fault.is_cancelled());
}
