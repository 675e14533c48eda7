//! Tokens to text and times. Times are seconds from the start of the recording or stream.

use super::{
    Decoding, Heard,
    decoding::{POSITIONS_PER_SECOND, Times},
};
use std::{collections::BTreeMap, ops::Range, sync::Arc};
use vivad_media::{self as media, seconds};

/// Speech is noticed a little after it starts, and lost a little before it ends.
const MARGIN_S: f32 = 0.1;
/// These are written without spaces, so each token that ends a character ends a word.
const UNSPACED: [&str; 6] = ["zh", "ja", "th", "lo", "my", "yue"];

#[derive(Clone, Debug, Default)]
pub struct Transcript {
    pub text: String,
    pub language: String,
    pub segments: Vec<Segment>,
    pub duration_s: f32,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub text: String,
    pub time_s: Range<f32>,
    pub avg_logprob: f32,
    pub words: Vec<Word>,
    pub tokens: Arc<[u32]>,
}

#[derive(Clone, Debug)]
pub struct Word {
    pub text: String,
    pub time_s: Range<f32>,
}

impl Transcript {
    /// The language is that of most of the speech, or `asked` if there is none.
    pub(crate) fn join(mut heard: Vec<Heard>, asked: String, duration_s: f32) -> Self {
        heard.retain(|heard| !heard.segment.text.is_empty());
        let mut spoken: BTreeMap<&str, f32> = BTreeMap::new();
        heard.iter().for_each(|heard| {
            *spoken.entry(&heard.language).or_default() += heard.segment.time_s.end - heard.segment.time_s.start
        });
        let language = spoken.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(asked, |most| most.0.into());
        let segments: Vec<_> = heard.into_iter().map(|heard| heard.segment).collect();
        let text = segments.iter().map(|segment| segment.text.as_str()).collect::<Vec<_>>().join(" ");
        Self { text, language, segments, duration_s }
    }
}

impl Segment {
    pub(super) fn new(mut decoding: Decoding, audio: &media::Segment, language: &str) -> Self {
        let (first, length) = (seconds(audio.start), seconds(audio.samples.len()));
        let time_s = (seconds(audio.speech.start) - MARGIN_S).max(first)
            ..(seconds(audio.speech.end) + MARGIN_S).min(first + length);
        let times = decoding.times.take();
        let pieces: Vec<_> = decoding.text.iter().map(|&token| decoding.tokens.vocabulary.bytes(token)).collect();
        let words = times.map_or_else(Vec::new, |times| {
            let starts = match times {
                Times::Attention(alignment, row) => alignment.starts(row, (length * POSITIONS_PER_SECOND) as usize),
                Times::Starts(starts) => starts,
            };
            let time = |token: usize| {
                (first + starts.get(token).map_or(length, |&at| at as f32 / POSITIONS_PER_SECOND))
                    .clamp(time_s.start, time_s.end)
            };
            let words = words(&pieces, UNSPACED.contains(&language)).into_iter();
            let words =
                words.map(|tokens| Word { time_s: time(tokens.start)..time(tokens.end), text: text(&pieces[tokens]) });
            words.filter(|word| !word.text.is_empty()).collect()
        });
        Self {
            text: text(&pieces),
            time_s,
            avg_logprob: decoding.mean_logprob(),
            words,
            tokens: decoding.text[..].into(),
        }
    }
}

/// Bytes that make no character are left out.
fn text(pieces: &[&[u8]]) -> String {
    pieces.concat().utf8_chunks().map(|chunk| chunk.valid()).collect::<String>().replace('\u{fffd}', "").trim().into()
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
