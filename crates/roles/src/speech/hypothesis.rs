//! The result of decoding a segment once, with each token's position in the audio.

use super::whisper::{POSITIONS_PER_SECOND, Times, Tokens, Written};
use std::sync::Arc;
use vivad_media::{self as media, SAMPLE_RATE};

const POSITION_SAMPLES: usize = SAMPLE_RATE / POSITIONS_PER_SECOND as usize;

/// A [`Written`] text, placed in the audio. Times are samples from the start of the stream.
pub struct Hypothesis {
    pub vocabulary: Arc<Tokens>,
    pub language: Option<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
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
    pub fn new(written: Written, vocabulary: Arc<Tokens>, audio: &media::Segment, word_times: bool) -> Self {
        let positions = audio.samples.len() / POSITION_SAMPLES;
        let (mut peaks, mut starts) = match written.times {
            Some(Times::Attention(alignment, row)) => (
                alignment.peaks(row, positions),
                if word_times { alignment.starts(row, positions) } else { Vec::new() },
            ),
            Some(Times::Starts(starts)) => (starts.clone(), if word_times { starts } else { Vec::new() }),
            None => Default::default(),
        };
        peaks.truncate(written.text.len());
        if !starts.is_empty() {
            starts.resize(written.text.len() + 1, positions);
        }
        for position in peaks.iter_mut().chain(&mut starts) {
            *position = audio.start + *position * POSITION_SAMPLES;
        }
        Self {
            vocabulary,
            language: written.language,
            tokens: written.text,
            logprobs: written.logprobs,
            language_probability: written.language_probability,
            likeliest_language: written.likeliest_language,
            looped: written.looped,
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
