//! Divides the device's time among the kinds of work that are ready.
//!
//! Strict priority throughout would starve all else, because a running reply is always ready.

use crate::{Priority, Work};
use std::collections::BTreeMap;

/// A queue of weighted fair scheduling. Speech encoding and decoding at one priority share a lane, under
/// [`Work::Encode`].
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct Lane(pub Priority, pub Work);

#[derive(Default)]
pub struct Shares {
    /// Each lane's virtual time, which advances by the device time that the lane uses, divided by its weight.
    used: BTreeMap<Lane, f64>,
    now: f64,
}

impl Lane {
    /// The weights were chosen in the simulation of turns, on a T4's costs.
    fn weight(self) -> f64 {
        match self {
            Self(Priority::Awaited | Priority::Reply, _) => 128.0,
            Self(Priority::Frame, _) => 256.0,
            Self(Priority::Live, _) => 24.0,
            Self(Priority::Normal, _) => 8.0,
            // A prompt that is prefilled ahead is sure to be needed, and a draft transcript is not.
            Self(Priority::Spare, Work::Llm) => 4.0,
            Self(Priority::Spare | Priority::Background, _) => 1.0,
        }
    }
}

impl Shares {
    pub fn pick(&mut self, ready: &[Lane]) -> Option<Lane> {
        // A reply's first token goes first: its turn is closer to done than any turn whose speech still waits.
        let first_token = Lane(Priority::Awaited, Work::Llm);
        if ready.contains(&first_token) {
            return Some(first_token);
        }
        // `Live` speech loses its strict priority while live replies run: somebody is listening to a reply, and nobody
        // waits for the transcript of an answer that goes on.
        let has_replies = ready.contains(&Lane(Priority::Reply, Work::Llm));
        // A lane's virtual time is raised to `now`, so that an idle lane builds up no credit.
        let turn = |lane: Lane| match lane.0 {
            Priority::Awaited => f64::NEG_INFINITY,
            Priority::Live if !has_replies => f64::NEG_INFINITY,
            _ => self.used.get(&lane).map_or(self.now, |used| used.max(self.now)),
        };
        let (turn, lane) =
            ready.iter().map(|&lane| (turn(lane), lane)).min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))?;
        self.now = self.now.max(turn);
        Some(lane)
    }

    pub fn charge(&mut self, lane: Lane, milliseconds: f64) {
        self.used.insert(lane, self.now + milliseconds / lane.weight());
    }
}
