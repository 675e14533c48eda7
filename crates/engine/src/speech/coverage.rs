//! Finds speech that a text does not cover. Without timestamp tokens, Whisper can skip a whole sentence and be sure of
//! the rest. The VAD then reports speech where no token's cross-attention peaks.

use super::hypothesis::Hypothesis;
use std::ops::Range;
use vivad_media::{self as media, SAMPLE_RATE};

const fn milliseconds(count: usize) -> usize {
    count * SAMPLE_RATE / 1000
}

/// A token's cross-attention peaks near its start, and the token covers about this much audio after the peak.
const TOKEN: usize = milliseconds(300);
/// Less speech than this between two tokens is one long word, or a breath.
const MIN_UNCOVERED: usize = milliseconds(1200);
/// A cut is moved to the quietest moment within this distance.
const SEARCH: usize = milliseconds(700);

/// Uncovered speech, cut at quiet moments.
pub struct Gap {
    pub samples: Range<usize>,
    /// How many tokens come before it.
    pub tokens_before: usize,
}

/// The gaps that the hypothesis leaves in the segment's speech, in order of time.
pub fn gaps(hypothesis: &Hypothesis, audio: &media::Segment) -> Vec<Gap> {
    let pieces = hypothesis.pieces();
    // Punctuation is ignored, because its cross-attention peaks anywhere in the pause that it stands for.
    let is_spoken = |piece: &[u8]| piece.iter().any(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii());
    let spoken: Vec<_> = (0..hypothesis.peaks.len()).filter(|&token| is_spoken(pieces[token])).collect();
    let mut peaks: Vec<_> = spoken.iter().map(|&token| hypothesis.peaks[token]).collect();
    // A median of three keeps one stray peak from hiding a gap or splitting it in two.
    for index in 1..peaks.len().saturating_sub(1) {
        let mut three = [index - 1, index, index + 1].map(|index| hypothesis.peaks[spoken[index]]);
        three.sort_unstable();
        peaks[index] = three[1];
    }
    peaks.sort_unstable();

    let whole = audio.range();
    let mut gaps = Vec::new();
    for after in (0..=peaks.len()).filter(|_| !peaks.is_empty()) {
        let previous = after.checked_sub(1).map(|index| peaks[index] + TOKEN);
        let next = peaks.get(after).copied();
        if audio.voiced(previous.unwrap_or(whole.start)..next.unwrap_or(whole.end)) < MIN_UNCOVERED {
            continue;
        }
        let start = previous.map_or(whole.start, |previous| audio.quietest(previous..previous + SEARCH));
        let end = next.map_or(whole.end, |next| audio.quietest(next.saturating_sub(SEARCH).max(start)..next));
        let first_after = spoken.get(after).copied().unwrap_or(pieces.len());
        gaps.push(Gap { samples: start..end, tokens_before: nearest_word_start(&pieces, first_after) });
    }
    gaps
}

/// The word boundary nearest to `token`. If none is within three tokens, as in text without spaces, it is the nearest
/// character boundary.
fn nearest_word_start(pieces: &[&[u8]], token: usize) -> usize {
    let nearest = |starts: fn(u8) -> bool| {
        let starts = (0..=pieces.len()).filter(|&at| {
            at == 0 || pieces.get(at).is_none_or(|piece| piece.first().is_some_and(|&byte| starts(byte)))
        });
        starts.min_by_key(|at| at.abs_diff(token)).unwrap_or(token)
    };
    let word = nearest(|byte| byte == b' ');
    if word.abs_diff(token) <= 3 { word } else { nearest(|byte| byte & 0xc0 != 0x80) }
}
