//! Whisper's decoding: its tokens, greedy search, keywords and draft tokens.
//!
//! The device thread steps a [`Decoding`], and `speech` makes one for each segment. This module imports neither.

mod decoding;
mod draft;
mod keywords;
mod languages;
mod seeded;
mod timestamps;
mod tokens;

pub use decoding::{Decoding, DecodingOptions, POSITIONS_PER_SECOND, Times};
pub use keywords::Keywords;
pub use languages::language_name;
pub use tokens::Tokens;
