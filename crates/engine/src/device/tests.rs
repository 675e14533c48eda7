//! The device thread, with a model that fails on demand.

use super::*;
use crate::{Priority, Role};
use futures::future::join_all;
use std::{sync::atomic::Ordering::Relaxed, time::Duration};
use vivad_models::engines::TextEncoder;

const FAILS: u32 = 1;
const PANICS: u32 = 2;
const GIVES_NAN: u32 = 3;
const HANGS: u32 = 4;
const WORKS: u32 = 5;

/// A text's first token says what happens to its batch.
struct Scripted(CancellationToken);

impl TextEncoder for Scripted {
    fn encode(&mut self, texts: &[&[u32]]) -> anyhow::Result<Vec<Vec<f32>>> {
        let has = |token| texts.iter().any(|text| text[0] == token);
        anyhow::ensure!(!has(FAILS));
        assert!(!has(PANICS));
        while has(HANGS) && !self.0.is_cancelled() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(texts.iter().map(|text| vec![if text[0] == GIVES_NAN { f32::NAN } else { text[0] as f32 }]).collect())
    }
}

async fn start() -> (Arc<Shared>, Inbox) {
    let shared = Arc::new(Shared::default());
    let (inbox, _) = Inbox::start(Device::cpu(), shared.clone()).unwrap();
    inbox.install(Model::Embedding(Box::new(Scripted(shared.fault.clone()))), KvBudget::default()).await.unwrap();
    (shared, inbox)
}

async fn embed(inbox: &Inbox, tokens: &[u32]) -> Vec<Option<f32>> {
    let job = |&token| {
        let (reply, pending) = Pending::new();
        (Job { task: Task::Text { tokens: vec![token], reply }, priority: Priority::Normal, awaited: None }, pending)
    };
    let (jobs, results): (Vec<_>, Vec<_>) = tokens.iter().map(job).unzip();
    inbox.submit(jobs).await.unwrap();
    join_all(results.into_iter().map(async |pending| Some(pending.wait().await.ok()?.0[0]))).await
}

#[tokio::test]
async fn only_the_guilty_parts_of_a_failed_batch_fail() {
    let (shared, inbox) = start().await;
    for round in 1..=4 {
        assert_eq!(embed(&inbox, &[7, FAILS, 8, PANICS, 9]).await, [Some(7.0), None, Some(8.0), None, Some(9.0)]);
        assert_eq!(shared.counts[Role::Embedding as usize].batches.load(Relaxed), round);
    }
    assert!(!shared.fault.is_cancelled() && shared.health.roles.borrow().failing.is_empty());
}

#[tokio::test]
async fn three_failed_steps_in_a_row_are_a_fault_of_the_device() {
    let (shared, inbox) = start().await;
    for _ in 0..3 {
        assert!(!shared.fault.is_cancelled());
        assert_eq!(embed(&inbox, &[FAILS]).await, [None]);
    }
    shared.fault.cancelled().await;
}

#[tokio::test]
async fn a_role_that_keeps_giving_nan_is_failing_until_a_call_works() {
    let (shared, inbox) = start().await;
    let mut roles = shared.health.roles.subscribe();
    for _ in 0..3 {
        assert!(roles.borrow().failing.is_empty());
        assert_eq!(embed(&inbox, &[GIVES_NAN]).await, [None]);
    }
    roles.wait_for(|roles| roles.failing == [Role::Embedding]).await.unwrap();
    embed(&inbox, &[WORKS]).await;
    roles.wait_for(|roles| roles.failing.is_empty()).await.unwrap();
    assert!(!shared.fault.is_cancelled());
}

#[tokio::test]
async fn a_step_that_hangs_is_a_fault_of_the_device() {
    let (shared, inbox) = start().await;
    tokio::join!(embed(&inbox, &[HANGS]), watchdog(&shared, &inbox, Duration::from_millis(1)));
    assert!(shared.fault.is_cancelled());
}
