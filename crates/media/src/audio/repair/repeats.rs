//! Knows a part of a file that has come before, as when a client sends a piece again after a timeout.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hasher},
};

/// At least this many parts are remembered, which is over a minute of a browser's audio.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Seen {
    recent: HashSet<u64>,
    earlier: HashSet<u64>,
}

impl Seen {
    /// Whether the part is new.
    pub fn insert(&mut self, part: &[u8]) -> bool {
        if self.recent.len() == REMEMBERED {
            self.earlier = std::mem::take(&mut self.recent);
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(part);
        self.recent.insert(hasher.finish()) && !self.earlier.contains(&hasher.finish())
    }
}
