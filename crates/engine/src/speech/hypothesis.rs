//! The result of decoding a segment once, with each token's position in the audio.

use crate::whisper::{Decoding, POSITIONS_PER_SECOND, Times, Tokens};
use std::sync::Arc;
use vivad_media::{self as media, SAMPLE_RATE};

const POSITION_SAMPLES: usize = SAMPLE_RATE / POSITIONS_PER_SECOND as usize;

/// Times are samples from the start of the stream.
pub struct Hypothesis {
    pub vocabulary: Arc<Tokens>,
    pub language: Option<u32>,
    pub tokens: Vec<u32>,
    /// The model's log-probabilities, without any keyword boost. One more follows the last token's, for end-of-text.
    pub logprobs: Vec<f32>,
    /// The probability that the audio is speech in `language`, read before any text was decoded.
    pub language_probability: Option<f32>,
    pub likeliest_language: Option<u32>,
    pub looped: bool,
    /// Where each token's cross-attention peaks. Empty for a model that cannot tell.
    pub peaks: Vec<usize>,
    /// Where each token starts, and where the last ends. Empty unless word times are wanted.
    pub starts: Vec<usize>,
}

impl Hypothesis {
    /// Aligns the tokens with the audio, which is too slow to run on the async threads.
    pub fn new(decoding: Decoding, audio: &media::Segment, word_times: bool) -> Self {
        let positions = audio.samples.len() / POSITION_SAMPLES;
        let (mut peaks, mut starts) = match decoding.times {
            Some(Times::Attention(alignment, row)) => (
                alignment.peaks(row, positions),
                if word_times { alignment.starts(row, positions) } else { Vec::new() },
            ),
            Some(Times::Starts(starts)) => (starts.clone(), if word_times { starts } else { Vec::new() }),
            None => Default::default(),
        };
        peaks.truncate(decoding.text.len());
        if !starts.is_empty() {
            starts.resize(decoding.text.len() + 1, positions);
        }
        for position in peaks.iter_mut().chain(&mut starts) {
            *position = audio.start + *position * POSITION_SAMPLES;
        }
        Self {
            vocabulary: decoding.tokens,
            language: decoding.language,
            tokens: decoding.text,
            logprobs: decoding.logprobs,
            language_probability: decoding.language_probability,
            likeliest_language: decoding.likeliest_language,
            looped: decoding.looped,
            peaks,
            starts,
        }
    }

    pub fn pieces(&self) -> Vec<&[u8]> {
        self.tokens.iter().map(|&token| self.vocabulary.vocabulary.bytes(token)).collect()
    }

    pub fn text(&self) -> String {
        text(&self.pieces())
    }

    pub fn mean_logprob(&self) -> f32 {
        self.logprobs.iter().sum::<f32>() / self.logprobs.len().max(1) as f32
    }
}

/// Joins the tokens' bytes into trimmed text, and drops invalid UTF-8.
pub fn text(pieces: &[&[u8]]) -> String {
    pieces.concat().utf8_chunks().map(|chunk| chunk.valid()).collect::<String>().replace('\u{fffd}', "").trim().into()
}
