//! The host memory that open calls may hold together.

use crate::{Error, Result};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// A body is held as it came and as it was parsed, and its buffer doubles as it grows.
pub const BODY_COPIES: u64 = 3;

/// Live interviews may pass the bound by this much, so that large calls cannot crowd them out. The plan's allowance for the
/// runtime includes it.
const LIVE_RESERVE: u64 = 64 << 20;

#[derive(Clone, Default)]
pub struct Room {
    bytes: Arc<Bytes>,
    reserve: u64,
}

#[derive(Default)]
struct Bytes {
    held: AtomicU64,
    /// 0 is no bound.
    most: AtomicU64,
}

/// Given back when it is dropped.
pub struct Held {
    room: Room,
    bytes: u64,
}

impl Room {
    pub(crate) fn bound(&self, bytes: u64) {
        self.bytes.most.store(bytes, Relaxed);
    }

    /// The same room, as live interviews see it.
    pub fn live(&self) -> Self {
        Self { reserve: LIVE_RESERVE, ..self.clone() }
    }

    pub fn nothing(&self) -> Held {
        Held { room: self.clone(), bytes: 0 }
    }

    pub(crate) fn take(&self, bytes: usize) -> Result<Held> {
        let mut held = self.nothing();
        held.grow_to(bytes as u64).map(|()| held)
    }
}

impl Held {
    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        let more = bytes.saturating_sub(self.bytes);
        let most = self.room.bytes.most.load(Relaxed);
        let fitting =
            |held: u64| Some(held + more).filter(|&total| most == 0 || more == 0 || total <= most + self.room.reserve);
        self.room.bytes.held.try_update(Relaxed, Relaxed, fitting).map_err(|_| Error::Exhausted {
            message: format!(
                "open calls fill the {} MiB that `device.memory_budget`, or on a GPU `host_memory_budget`, leaves them",
                most >> 20
            ),
            retry: Duration::from_secs(1),
        })?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.room.bytes.held.fetch_sub(self.bytes, Relaxed);
    }
}
