//! The threads for CPU work whose size a caller chooses, such as decoding a file or compiling a schema.
//!
//! They are few, which bounds their memory, and have a low priority, so that the device and live interviews take the
//! cores from them. Live audio, frames and replies never queue here.

use crate::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::sync::LazyLock;
use tokio::{sync::oneshot, task::spawn_blocking};
use tokio_util::sync::CancellationToken;
use vivad_scheduler::Priority;

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(2 * cores())
        .stack_size(8 << 20)
        .thread_name(|index| format!("vivad-prepare-{index}"))
        .start_handler(|_| vivad_ops::lower_thread_priority())
        // The caller learns of a panic from its closed channel.
        .panic_handler(drop)
        .build()
        .expect("threads can be started")
});

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn spawn_preparation(work: impl FnOnce() + Send + 'static) {
    POOL.spawn(work);
}

/// Runs `work` on a preparation thread. If the future is dropped while it waits for a thread, it never starts.
pub async fn prepare<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    prepare_cancellable(|_| work()).await
}

/// Runs `work` at once if a live interview waits for it, and otherwise on a preparation thread.
pub async fn prepare_at<T: Send + 'static>(
    priority: Priority,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if priority.is_for_an_interview() { spawn_blocking(work).await? } else { prepare(work).await }
}

/// Runs long `work` on a preparation thread. Dropping the future cancels the token, which `work` polls to stop early.
pub async fn prepare_cancellable<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> Result<T> + Send + 'static,
) -> Result<T> {
    let cancelled = CancellationToken::new();
    let _cancel_on_drop = cancelled.clone().drop_guard();
    let (sender, result) = oneshot::channel();
    POOL.spawn(move || {
        if !cancelled.is_cancelled() {
            sender.send(work(&cancelled)).ok();
        }
    });
    result.await.map_err(|_| Error::panicked())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::FutureExt;
    use std::time::Duration;

    #[tokio::test]
    async fn dropping_a_call_stops_its_work_whether_it_runs_or_waits() {
        let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
        let endless = || {
            let started = started.clone();
            let mut call = Box::pin(prepare_cancellable(move |cancelled| {
                started.send(()).unwrap();
                while !cancelled.is_cancelled() {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            }));
            assert!((&mut call).now_or_never().is_none());
            call
        };
        let running: Vec<_> = (0..2 * cores()).map(|_| endless()).collect();
        for _ in &running {
            starts.recv().await;
        }
        drop(endless());
        drop((running, started));
        assert_eq!(starts.recv().await, None);
        assert!(matches!(prepare(|| -> Result<()> { panic!() }).await, Err(Error::Internal(_))));
    }
}
