//! Divides the device's time among the kinds of work that are ready.
//!
//! Strict priority throughout would starve all else, because a running reply is always ready.

use crate::{Priority, Work};
use std::collections::BTreeMap;

/// Speech of one priority is a single lane, under [`Work::Encode`].
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Lane(pub Priority, pub Work);

#[derive(Default)]
pub struct Shares {
    /// The time that each lane has had, divided by its weight.
    used: BTreeMap<Lane, f64>,
    now: f64,
}

impl Shares {
    pub fn pick(&mut self, ready: impl Iterator<Item = Lane>) -> Option<Lane> {
        // An idle lane saves up no time.
        let turn = |lane: Lane| match lane.0 {
            Priority::Awaited | Priority::Live => f64::NEG_INFINITY,
            _ => self.used.get(&lane).map_or(self.now, |used| used.max(self.now)),
        };
        let (turn, lane) =
            ready.map(|lane| (turn(lane), lane)).min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        self.now = self.now.max(turn);
        Some(lane)
    }

    pub fn charge(&mut self, lane: Lane, milliseconds: f64) {
        let weight = if matches!(lane.0, Priority::Frame | Priority::Normal) { 8.0 } else { 1.0 };
        self.used.insert(lane, self.now + milliseconds / weight);
    }
}
