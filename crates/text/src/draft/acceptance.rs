//! How likely a draft token is to be accepted, learnt anew for each reply.
//!
//! Every candidate is scored against the sampled token, whether it was drafted or not. So a reply that has stopped
//! drafting starts again when it begins to copy.

use super::lookup::Match;
use crate::Mask;

/// A token mask that allows fewer tokens than this is narrow, as inside a quote or a name.
const NARROW_MASK: usize = 256;
/// The match lengths, in bytes, that divide candidates into four classes.
const LONGER_MATCHES: [usize; 3] = [6, 12, 24];
/// The initial acceptance rate of each length class: in free text, and then under a narrow token mask.
const PRIORS: [[f64; 4]; 2] = [[0.1, 0.25, 0.45, 0.7], [0.6, 0.8, 0.9, 0.9]];
/// The weight of the latest outcome in its class's moving average.
const LEARNING_RATE: f64 = 0.15;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub token: u32,
    is_narrow: bool,
    length_class: usize,
}

pub fn is_narrow(allowed: &Mask) -> bool {
    allowed.0.num_set() < NARROW_MASK
}

impl Candidate {
    pub fn new(found: Match, is_narrow: bool) -> Self {
        Self {
            token: found.token,
            is_narrow,
            length_class: LONGER_MATCHES.partition_point(|&bytes| bytes <= found.matched_bytes),
        }
    }
}

pub struct Acceptance([[f64; 4]; 2]);

impl Default for Acceptance {
    fn default() -> Self {
        Self(PRIORS)
    }
}

impl Acceptance {
    pub fn of(&self, candidate: Candidate) -> f64 {
        self.0[usize::from(candidate.is_narrow)][candidate.length_class]
    }

    pub fn observe(&mut self, candidate: Candidate, sampled: u32) {
        let rate = &mut self.0[usize::from(candidate.is_narrow)][candidate.length_class];
        *rate += LEARNING_RATE * (f64::from(candidate.token == sampled) - *rate);
    }
}
