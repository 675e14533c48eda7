//! Prompt lookup: finds the positions in the prompt, the sources and the reply that follow the reply's current suffix.
//!
//! Matching is by bytes, not tokens, because a quote's first word has no space before it and so is tokenised
//! differently than in its source.

use crate::Vocabulary;
use std::{collections::HashMap, sync::Arc};

/// The n-gram lengths, in bytes, that index each position. Three are one Hangul syllable, and eight find the right
/// position in a long text.
const KEY_BYTES: [usize; 2] = [8, 3];
/// Only this many of a key's latest positions are compared.
const MAX_CANDIDATES: usize = 48;
/// Matches are measured up to this many bytes, because a longer one makes a draft token no likelier.
pub const LONGEST_MATCH: usize = 32;

pub struct Lookup {
    vocabulary: Arc<Vocabulary>,
    bytes: Vec<u8>,
    places: Vec<Position>,
    /// For each length of key, the latest place with each key.
    latest: [HashMap<u64, u32>; 2],
}

/// The start of a token.
struct Position {
    token: u32,
    offset: u32,
    /// The place before it with the same key, for each length of key.
    earlier: [Option<u32>; 2],
}

pub struct Match {
    /// The token that followed the matching text.
    pub token: u32,
    pub matched_bytes: usize,
}

fn key(text: &[u8], length: usize) -> Option<u64> {
    Some(text.get(text.len().checked_sub(length)?..)?.iter().fold(0, |key, &byte| key << 8 | u64::from(byte)))
}

impl Lookup {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, bytes: Vec::new(), places: Vec::new(), latest: Default::default() }
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        for &token in tokens {
            let place = self.places.len() as u32;
            let earlier = std::array::from_fn(|i| self.latest[i].insert(key(&self.bytes, KEY_BYTES[i])?, place));
            self.places.push(Position { token, offset: self.bytes.len() as u32, earlier });
            self.bytes.extend(self.vocabulary.bytes(token));
        }
    }

    /// The last bytes of the text so far, followed by those of the `drafted` tokens.
    fn context(&self, drafted: &[u32]) -> Vec<u8> {
        let known = &self.bytes[self.bytes.len().saturating_sub(LONGEST_MATCH)..];
        known.iter().chain(drafted.iter().flat_map(|&token| self.vocabulary.bytes(token))).copied().collect()
    }

    /// The longest match whose next token is allowed. Ties go to the latest.
    pub fn next(&self, drafted: &[u32], allows: impl Fn(u32) -> bool) -> Option<Match> {
        let context = self.context(drafted);
        (0..KEY_BYTES.len()).find_map(|i| {
            let latest = self.latest[i].get(&key(&context, KEY_BYTES[i])?).copied();
            let places = std::iter::successors(latest, |&place| self.places[place as usize].earlier[i]);
            let places = places.take(MAX_CANDIDATES).map(|place| &self.places[place as usize]);
            let matches = places.filter(|place| allows(place.token)).map(|place| {
                let pairs = self.bytes[..place.offset as usize].iter().rev().zip(context.iter().rev());
                Match {
                    token: place.token,
                    matched_bytes: pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count(),
                }
            });
            matches.min_by_key(|found| std::cmp::Reverse(found.matched_bytes))
        })
    }
}
