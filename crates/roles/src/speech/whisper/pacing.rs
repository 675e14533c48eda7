//! Gives seeded weights the manner of a model that hears, for checks and benchmarks that need no download.
//!
//! Left alone they repeat one token without end, are unsure of it, and attend to any part of the audio. Every segment
//! would then be decoded many times over. All of the model's arithmetic still runs, and the text depends on its result.

use super::Tokens;
use vivad_ops::Sample;
use vivad_scheduler::TOKENS_PER_SECOND;

const SURE: f32 = -0.1;
/// The tokens before this are single bytes, and the others words.
const FIRST_WORD: u32 = 256;

/// The token that follows `length` others. The text ends at the length that speech of `audio_s` would have.
pub fn next_token(own: Sample, length: usize, audio_s: f32, tokens: &Tokens) -> Sample {
    if length as f32 >= audio_s * TOKENS_PER_SECOND as f32 {
        return Sample { token: tokens.end, logprob: SURE };
    }
    let word = (own.token + 97 * length as u32) % (tokens.end - FIRST_WORD);
    Sample { token: FIRST_WORD + word, logprob: SURE }
}

/// The encoder positions of `count` tokens that are spoken evenly over `positions`.
pub fn even_positions(count: usize, positions: usize) -> Vec<usize> {
    (0..count).map(|token| token * positions / count).collect()
}
