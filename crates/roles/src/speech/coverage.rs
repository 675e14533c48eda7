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
/// A phrase that stands between two pauses is skipped if it has this much speech and no token.
const MIN_PHRASE: usize = milliseconds(600);
/// A written syllable accounts for this much speech, or for a slow speaker `SLOWER` times the segment's average.
const SYLLABLE: usize = milliseconds(300);
const SLOWER: f32 = 1.3;
/// A gap's edge is moved to the quietest moment within this distance.
const SEARCH: usize = milliseconds(700);
/// Each side of a cut keeps at least this much speech.
const MIN_SIDE: usize = milliseconds(300);

/// The stretches of speech that the hypothesis leaves out, in order of time. Each is cut at quiet moments.
pub fn gaps(hypothesis: &Hypothesis, audio: &media::Segment) -> Vec<Range<usize>> {
    let peaks: Vec<_> = spoken_tokens(hypothesis).iter().map(|token| token.peak).collect();
    if peaks.is_empty() {
        return Vec::new();
    }
    let whole = audio.range();
    let mut gaps = Vec::new();
    for after in 0..=peaks.len() {
        let previous = after.checked_sub(1).map(|index| peaks[index] + TOKEN);
        let next = peaks.get(after).copied();
        let between = previous.unwrap_or(whole.start)..next.unwrap_or(whole.end);
        let is_skipped_phrase = |phrase: &&Range<usize>| {
            between.start <= phrase.start && phrase.end <= between.end && audio.voiced((*phrase).clone()) >= MIN_PHRASE
        };
        if audio.voiced(between.clone()) >= MIN_UNCOVERED {
            let start = previous.map_or(whole.start, |previous| audio.quietest(previous - TOKEN..previous + SEARCH));
            let end =
                next.map_or(whole.end, |next| audio.quietest(next.saturating_sub(SEARCH).max(start)..next + TOKEN));
            gaps.push(start..end);
        } else if let Some(phrase) = audio.intervals.iter().find(is_skipped_phrase) {
            let margin = media::SHORTEST_PAUSE / 2;
            gaps.push(phrase.start.saturating_sub(margin).max(whole.start)..whole.end.min(phrase.end + margin));
        }
    }
    gaps
}

/// The stretch with the most speech that its syllables cannot account for, if that is enough for a phrase. The first
/// token after a skipped phrase often peaks within it, which hides a short one from [`gaps`]. A drawn-out word looks
/// the same, so this proves no loss.
pub fn thin_stretch(hypothesis: &Hypothesis, audio: &media::Segment) -> Option<Range<usize>> {
    let tokens = spoken_tokens(hypothesis);
    let syllables: f32 = tokens.iter().map(|token| token.syllables).sum();
    if syllables == 0.0 {
        return None;
    }
    let whole = audio.range();
    let syllable = (SLOWER * audio.voiced(whole.clone()) as f32 / syllables).max(SYLLABLE as f32);
    // The first token often peaks most of a second late, so the speech before it is left to `gaps`.
    let tokens = [&tokens[..], &[SpokenToken { peak: whole.end, syllables: 0.0 }]].concat();

    let mut thinnest = None;
    let mut most = MIN_PHRASE as f32;
    let mut start = tokens[0].peak;
    let mut unaccounted = 0.0;
    for [token, next] in tokens.array_windows() {
        unaccounted += audio.voiced(token.peak..next.peak) as f32 - token.syllables * syllable;
        if unaccounted <= 0.0 {
            unaccounted = 0.0;
            start = next.peak;
        } else if unaccounted >= most {
            most = unaccounted;
            thinnest = Some(start..next.peak);
        }
    }
    thinnest
}

#[derive(Clone, Copy)]
struct SpokenToken {
    peak: usize,
    syllables: f32,
}

/// The tokens in order of time. Punctuation is ignored, because it peaks anywhere in the pause that it stands for.
fn spoken_tokens(hypothesis: &Hypothesis) -> Vec<SpokenToken> {
    let mut raw = Vec::new();
    for (piece, &peak) in hypothesis.pieces().into_iter().zip(&hypothesis.peaks) {
        let syllables: f32 = piece.iter().map(|&byte| share_of_a_syllable(byte)).sum();
        if syllables > 0.0 {
            raw.push(SpokenToken { peak, syllables });
        }
    }
    let mut peaks: Vec<_> = raw.iter().map(|token| token.peak).collect();
    // A median of three keeps one stray peak from hiding a gap or splitting it in two.
    for (index, three) in raw.array_windows::<3>().enumerate() {
        let mut three = three.map(|token| token.peak);
        three.sort_unstable();
        peaks[index + 1] = three[1];
    }
    peaks.sort_unstable();
    raw.into_iter().zip(peaks).map(|(token, peak)| SpokenToken { peak, ..token }).collect()
}

/// A token may end within a character, so syllables are counted in bytes: three for Hangul, and two letters of slow speech.
fn share_of_a_syllable(byte: u8) -> f32 {
    match byte {
        b'%' => 3.0,
        b'0'..=b'9' => 4.0 / 3.0,
        b'a'..=b'z' | b'A'..=b'Z' => 0.5,
        0x80.. => 1.0 / 3.0,
        _ => 0.0,
    }
}

/// Where to cut the audio in two, so that each side is whole phrases. That is the pause nearest to the edge of a gap or of
/// the `thin` stretch, or else to the middle. Speech with no pause is cut only at a gap's edge.
pub fn cut(gaps: &[Range<usize>], thin: Option<&Range<usize>>, audio: &media::Segment) -> Option<usize> {
    let whole = audio.range();
    let has_two_sides = |&at: &usize| audio.voiced(whole.start..at).min(audio.voiced(at..whole.end)) >= MIN_SIDE;
    let pauses = audio.intervals.array_windows().map(|[before, after]| before.end..after.start);
    let middle = audio.speech().start.midpoint(audio.speech().end);
    let suspects = gaps.iter().chain(thin.filter(|_| gaps.is_empty()));
    let edges = suspects.flat_map(|gap| [gap.start, gap.end]).filter(has_two_sides);
    let edge = edges.min_by_key(|edge| edge.abs_diff(middle));
    let aim = edge.unwrap_or(middle);
    let distance = |pause: &Range<usize>| aim.abs_diff(aim.clamp(pause.start, pause.end));
    let nearest = pauses.filter(|pause| has_two_sides(&pause.start)).min_by_key(distance);
    match nearest {
        Some(pause) => Some(audio.quietest(pause)),
        None if gaps.is_empty() => None,
        None => edge,
    }
}
