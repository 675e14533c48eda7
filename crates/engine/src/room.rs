//! The host memory that open calls may hold together. It has a bound only where the budget is the host's.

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

#[derive(Clone, Default)]
pub struct Room(Arc<Bytes>);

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
        self.0.most.store(bytes, Relaxed);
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
        let (more, most) = (bytes.saturating_sub(self.bytes), self.room.0.most.load(Relaxed));
        let fitting = |held: u64| Some(held + more).filter(|&total| most == 0 || more == 0 || total <= most);
        self.room.0.held.try_update(Relaxed, Relaxed, fitting).map_err(|_| Error::Exhausted {
            message: format!("open calls fill the {} MiB that `device.memory_budget` leaves them", most >> 20),
            retry: Duration::from_secs(1),
        })?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.room.0.held.fetch_sub(self.bytes, Relaxed);
    }
}
