//! What the unit tests share.

use crate::{Checkpoint, Report, ledger::Ledger, outbox::Outbox};
use std::sync::Arc;
use tokio::sync::mpsc;
use vivad_config::{Config, Shapes};
use vivad_roles::{Front, Fronts, ModelSpec, Setup, Summary};
use vivad_runtime::{DeviceThread, MemoryBudget, Runtime};

pub fn outbox(capacity: usize) -> (Outbox, mpsc::Receiver<Report>) {
    let (sender, reports) = mpsc::channel(capacity);
    let ledger = Ledger::new(Checkpoint::default(), Summary::default()).unwrap();
    (Outbox { sender, ledger: Arc::new(ledger.into()), is_resumable: false }, reports)
}

/// A front whose runner is not installed, so that its jobs never run.
pub fn stalled_front<T: Front>() -> Arc<T> {
    let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
    let spec = ModelSpec::read(T::role(), &config, None).unwrap();
    let runtime = Runtime::new(config, vivad_ops::Device::cpu(), MemoryBudget::default());
    let inbox = DeviceThread::start(runtime.clone()).unwrap().inbox(T::role());
    let loaded = spec.load(Setup { inbox, progress: Arc::new(|_, _, _| ()), outside_budget_bytes: 0 }).unwrap();
    let fronts = Fronts::new(runtime);
    fronts.serve(T::role(), loaded.front);
    fronts.loaded().unwrap()
}
