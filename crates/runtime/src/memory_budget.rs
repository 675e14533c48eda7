//! The host memory that open calls may hold together.

use crate::{Error, Result};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// A request body is charged this many times its size: it is held both raw and parsed, and its buffer doubles as it
/// grows.
pub const BODY_COPIES: u64 = 3;

/// Live interviews may pass the limit by this much and by what their replies take, so that large calls cannot crowd them
/// out. The plan's allowance for the runtime includes it.
const LIVE_RESERVE: u64 = 64 << 20;

#[derive(Clone, Default)]
pub struct MemoryBudget {
    bytes: Arc<Bytes>,
    headroom: u64,
}

#[derive(Default)]
struct Bytes {
    held: AtomicU64,
    /// 0 is no limit.
    limit: AtomicU64,
    for_replies: u64,
}

/// Bytes taken from a [`MemoryBudget`], and returned to it on drop.
pub struct Reservation {
    budget: MemoryBudget,
    bytes: u64,
}

impl MemoryBudget {
    pub fn new(for_replies: usize) -> Self {
        Self { bytes: Arc::new(Bytes { for_replies: for_replies as u64, ..Bytes::default() }), headroom: 0 }
    }

    pub fn set_limit(&self, bytes: u64) {
        self.bytes.limit.store(bytes, Relaxed);
    }

    /// A handle to this budget for live interviews, which may exceed its limit.
    pub fn live(&self) -> Self {
        Self { headroom: LIVE_RESERVE + self.bytes.for_replies, ..self.clone() }
    }

    pub fn empty_reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let mut held = self.empty_reservation();
        held.grow_to(bytes as u64).map(|()| held)
    }
}

impl Reservation {
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes);
        let limit = self.budget.bytes.limit.load(Relaxed);
        let fitting = |held: u64| {
            Some(held + more).filter(|&total| limit == 0 || more == 0 || total <= limit + self.budget.headroom)
        };
        self.budget.bytes.held.try_update(Relaxed, Relaxed, fitting).map_err(|_| Error::Exhausted {
            message: format!(
                "open calls fill the {} MiB that `device.memory_budget`, or on a GPU `host_memory_budget`, leaves them",
                limit >> 20
            ),
            retry: Duration::from_secs(1),
        })?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.bytes.held.fetch_sub(self.bytes, Relaxed);
    }
}
