//! Whisper's decoding: its tokens, greedy search, keywords and draft tokens.

mod decoding;
mod draft;
mod keywords;
mod languages;
mod pacing;
mod timestamps;
mod tokens;

pub use decoding::{Decoding, DecodingOptions, POSITIONS_PER_SECOND, Times, WindowCall, Written, cut_loop};
pub use keywords::Keywords;
pub use languages::language_name;
pub use tokens::Tokens;
