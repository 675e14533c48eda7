//! How much of a stream's audio could not be read.

use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;

/// The byte rate assumed before any audio has been decoded: a browser's Opus at 32 kbit/s.
const FIRST_BYTES_A_SECOND: f64 = 4000.0;

/// The audio lost from one stream, shared by all its readers. Timestamps give a loss exactly. Without them, it is
/// estimated from the lost bytes.
#[derive(Clone, Default)]
pub(super) struct Unread(Arc<Mutex<Totals>>);

#[derive(Default)]
struct Totals {
    lost_s: f64,
    read_s: f64,
    read_bytes: usize,
}

impl Unread {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock()
    }

    /// Records a decoded packet, from which the stream's bit rate is estimated.
    pub fn note_read(&self, bytes: usize, seconds: f64) {
        let mut totals = self.totals();
        totals.read_bytes += bytes;
        totals.read_s += seconds;
    }

    pub fn add_seconds(&self, seconds: f64) {
        self.totals().lost_s += seconds;
    }

    pub fn add_bytes(&self, bytes: usize) {
        let mut totals = self.totals();
        let rate = if totals.read_s > 0.0 { totals.read_bytes as f64 / totals.read_s } else { FIRST_BYTES_A_SECOND };
        totals.lost_s += bytes as f64 / rate.max(1.0);
    }

    /// The seconds lost since the last call.
    pub fn take(&self) -> f32 {
        std::mem::take(&mut self.totals().lost_s) as f32
    }
}
