//! Finds stretches of digital silence. A decoder fills the time of lost audio with it, and no microphone gives any.

use crate::SAMPLE_RATE;
use std::ops::Range;

const SHORTEST: usize = SAMPLE_RATE / 10;

#[derive(Default)]
pub struct Dropouts {
    found: Vec<Range<usize>>,
    /// The samples of digital silence in a row.
    run: usize,
}

impl Dropouts {
    /// `position` is that of the first sample.
    pub fn push(&mut self, position: usize, samples: &[f32]) {
        for (index, sample) in samples.iter().enumerate() {
            if sample.abs() < 1e-7 {
                self.run += 1;
                continue;
            }
            let run = std::mem::take(&mut self.run);
            if run >= SHORTEST {
                self.found.push(position + index - run..position + index);
            }
        }
    }

    pub fn take(&mut self) -> Vec<Range<usize>> {
        std::mem::take(&mut self.found)
    }
}
