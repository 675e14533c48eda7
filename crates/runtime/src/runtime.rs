//! What the device thread and all of its callers share.

use crate::{MemoryBudget, Plan, health::Health, metrics::Metrics};
use parking_lot::Mutex;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, AtomicUsize},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use vivad_config::{ByRole, Config};
use vivad_ops::Device;
use vivad_scheduler::Costs;

pub struct Runtime {
    pub config: Arc<Config>,
    pub device: Device,
    /// Set before any model loads.
    pub plan: OnceLock<Plan>,
    pub host_memory: MemoryBudget,
    pub metrics: Metrics,
    pub health: Health,
    pub counts: ByRole<Counts>,
    /// Each open interview holds a token of it.
    pub interviews: TaskTracker,
    /// Once cancelled, new calls are refused and interviews end their answers.
    pub stopping: CancellationToken,
    /// Cancelled when the device can no longer be trusted. Only a new process can use it again.
    pub fault: CancellationToken,
    pub(crate) scheduler: Mutex<SchedulerState>,
}

/// Counters for one role.
#[derive(Default)]
pub struct Counts {
    pub queued: AtomicUsize,
    pub batches: AtomicU64,
    pub items: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub struct SchedulerState {
    /// The step costs, as calibrated at start-up and corrected after each step.
    pub costs: Costs,
    pub kv_blocks: usize,
    pub kv_blocks_used: usize,
    /// Rises whenever KV blocks that a lease was keeping are lost.
    pub lost_leased_blocks: u64,
}

impl Runtime {
    pub fn new(config: Config, device: Device, host_memory: MemoryBudget) -> Arc<Self> {
        Arc::new(Self {
            config: config.into(),
            device,
            plan: OnceLock::new(),
            host_memory,
            metrics: Metrics::default(),
            health: Health::default(),
            counts: Default::default(),
            interviews: TaskTracker::new(),
            stopping: CancellationToken::new(),
            fault: CancellationToken::new(),
            scheduler: Mutex::default(),
        })
    }

    /// As of the latest step.
    pub fn scheduler(&self) -> SchedulerState {
        *self.scheduler.lock()
    }
}
