//! How likely a draft token is to be accepted, learnt anew for each reply.
//!
//! Every candidate is scored against the token that came, whether it was drafted or not. So a reply that has backed off from
//! drafting starts again when it begins to copy.

use super::lookup::Match;
use crate::Mask;

/// A grammar that allows fewer tokens than this is inside a quote or a name.
const NARROW_MASK: usize = 256;
/// The bytes matched at which a candidate counts as another kind.
const LONGER_MATCHES: [usize; 3] = [6, 12, 24];
/// What a reply starts with: for free text and then under a narrow mask, by the length of the match.
const PRIORS: [[f64; 4]; 2] = [[0.1, 0.25, 0.45, 0.7], [0.6, 0.8, 0.9, 0.9]];
/// The weight of the latest candidate in its kind's rate.
const LEARNING_RATE: f64 = 0.15;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub token: u32,
    is_narrow: bool,
    length_class: usize,
}

impl Candidate {
    pub fn new(found: Match, allowed: &Mask) -> Self {
        Self {
            token: found.token,
            is_narrow: allowed.0.num_set() < NARROW_MASK,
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
