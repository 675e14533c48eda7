//! A segment's text and times, as callers get them. Times are seconds from the start of the recording or stream.

use super::{attempt::Attempt, hypothesis::text, judge::Verdict};
use std::{ops::Range, sync::Arc};
use vivad_media::{self as media, SAMPLE_RATE, seconds};

/// The VAD detects speech a little after it starts and loses it a little before it ends, so times are padded by this.
const MARGIN: usize = SAMPLE_RATE / 10;
/// Whisper may give speech that breaks off an ending of its own. Such tokens are aligned with the last `NO_ROOM` samples of
/// the speech or later, and are less likely than `HEARD`.
const NO_ROOM: usize = SAMPLE_RATE / 5;
const HEARD: f32 = 0.7;
/// These languages are written without spaces, so each token that ends a character ends a word.
const UNSPACED: [&str; 6] = ["zh", "ja", "th", "lo", "my", "yue"];

#[derive(Clone, Debug, Default)]
pub struct Segment {
    pub text: String,
    pub language: String,
    pub channel: usize,
    pub time_s: Range<f32>,
    /// The speech between its pauses.
    pub intervals_s: Vec<Range<f32>>,
    pub avg_logprob: f32,
    pub doubtful: bool,
    pub words: Vec<Word>,
    /// Its last syllables may not have been said. This is known only with word times.
    pub has_unheard_ending: bool,
    pub tokens: Arc<[u32]>,
}

#[derive(Clone, Debug)]
pub struct Word {
    pub text: String,
    pub time_s: Range<f32>,
    pub probability: f32,
}

/// Sound that the VAD took for speech, and that gave no credible text.
#[derive(Clone, Debug)]
pub struct Rejected {
    pub channel: usize,
    pub time_s: Range<f32>,
}

impl Rejected {
    pub(super) fn new(audio: &media::Segment, samples: &Range<usize>) -> Self {
        Self { channel: audio.channel, time_s: in_seconds(samples) }
    }
}

impl Segment {
    pub(super) fn new(Attempt { hypothesis: heard, verdict, gaps, .. }: &Attempt, audio: &media::Segment) -> Self {
        let range = audio.range();
        let pieces = heard.pieces();
        let language = heard.vocabulary.code(heard.language);
        // Speech that gave no text adds to no speaking time or rate.
        let mut intervals = Vec::new();
        let mut start = range.start;
        for gap in gaps.iter().cloned().chain(std::iter::once(range.end..range.end)) {
            intervals.extend(clip(&audio.intervals, &(start..gap.start)));
            start = gap.end;
        }
        if intervals.is_empty() {
            intervals.push(audio.speech());
        }
        let first = intervals[0].start.saturating_sub(MARGIN).max(range.start);
        let last = (intervals[intervals.len() - 1].end + MARGIN).min(range.end).max(first);
        let word = |tokens: Range<usize>| {
            let [start, end] = [tokens.start, tokens.end].map(|token| heard.starts[token].clamp(first, last));
            let probabilities = heard.logprobs[tokens.clone()].iter().map(|logprob| logprob.exp());
            Word {
                probability: probabilities.sum::<f32>() / tokens.len() as f32,
                time_s: in_seconds(&without_pauses(start..end, &intervals)),
                text: text(&pieces[tokens]),
            }
        };
        let is_unheard = |token: usize| {
            let is_late =
                heard.starts.get(token).is_some_and(|start| start + NO_ROOM > intervals[intervals.len() - 1].end);
            is_late && heard.logprobs[token].exp() < HEARD && !pieces[token].iter().all(u8::is_ascii_punctuation)
        };
        let timed =
            if heard.starts.is_empty() { Vec::new() } else { words(&pieces, UNSPACED.contains(&language.as_str())) };
        Self {
            text: text(&pieces),
            channel: audio.channel,
            time_s: in_seconds(&(first..last)),
            intervals_s: intervals.iter().map(in_seconds).collect(),
            avg_logprob: heard.mean_logprob(),
            doubtful: *verdict < Verdict::Spoken,
            words: timed.into_iter().map(word).filter(|word| !word.text.is_empty()).collect(),
            has_unheard_ending: (0..pieces.len()).any(is_unheard),
            tokens: heard.tokens[..].into(),
            language,
        }
    }
}

pub(super) fn in_seconds(samples: &Range<usize>) -> Range<f32> {
    seconds(samples.start)..seconds(samples.end)
}

fn clip(intervals: &[Range<usize>], range: &Range<usize>) -> Vec<Range<usize>> {
    let clipped = intervals.iter().map(|interval| interval.start.max(range.start)..interval.end.min(range.end));
    clipped.filter(|interval| !interval.is_empty()).collect()
}

/// Trims a word to its longest stretch of speech, because alignment adds a pause to the word before or after it.
fn without_pauses(word: Range<usize>, intervals: &[Range<usize>]) -> Range<usize> {
    match clip(intervals, &word).into_iter().max_by_key(ExactSizeIterator::len) {
        Some(speech) => speech.start.saturating_sub(MARGIN).max(word.start)..(speech.end + MARGIN).min(word.end),
        // The word was too quiet for the VAD, so at most its last half second is kept.
        None => word.start.max(word.end.saturating_sub(5 * MARGIN))..word.end,
    }
}

/// The tokens of each word.
fn words(pieces: &[&[u8]], unspaced: bool) -> Vec<Range<usize>> {
    let mut words: Vec<Range<usize>> = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        let starts_character = piece.first().is_some_and(|byte| *byte >= 0xc0);
        match words.last_mut().filter(|_| !(piece.starts_with(b" ") || (unspaced && starts_character))) {
            Some(word) => word.end += 1,
            None => words.push(index..index + 1),
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syllables_that_span_tokens_come_out_whole() {
        let bytes = " 표범 똠얌".as_bytes();
        let pieces = [&bytes[..3], &bytes[3..7], &bytes[7..9], &bytes[9..10], &bytes[10..], &bytes[1..3]];
        assert_eq!(
            words(&pieces, false).into_iter().map(|word| text(&pieces[word])).collect::<Vec<_>>(),
            ["표범", "똠얌"]
        );
    }
}
