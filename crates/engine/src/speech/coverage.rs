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
/// So many tokens of the next phrase may peak in a phrase that is skipped.
const STRAY_PEAKS: usize = 2;
/// A gap's edge is moved to the quietest moment within this distance.
const SEARCH: usize = milliseconds(700);
/// Each side of a cut keeps at least this much speech.
const MIN_SIDE: usize = milliseconds(300);

/// The stretches of speech that the hypothesis leaves out, in order of time. Each is cut at quiet moments.
pub fn gaps(hypothesis: &Hypothesis, audio: &media::Segment) -> Vec<Range<usize>> {
    let peaks = spoken_peaks(hypothesis);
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

/// Whether some stretch of speech has so few tokens that they may be strays, which hide a gap. Slow speech and numerals
/// look the same, so this proves no loss.
pub fn is_sparse(hypothesis: &Hypothesis, audio: &media::Segment) -> bool {
    let whole = audio.range();
    let peaks = spoken_peaks(hypothesis);
    let edges = [&[whole.start], &peaks[..], &[whole.end]].concat();
    let is_long = |run: &[usize]| audio.voiced(run[0]..run[STRAY_PEAKS + 1]) >= MIN_UNCOVERED + TOKEN;
    edges.windows(STRAY_PEAKS + 2).any(is_long)
}

/// The peaks in order of time. Punctuation is ignored, because it peaks anywhere in the pause that it stands for.
fn spoken_peaks(hypothesis: &Hypothesis) -> Vec<usize> {
    let is_spoken = |piece: &[u8]| piece.iter().any(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii());
    let tokens = hypothesis.pieces().into_iter().zip(&hypothesis.peaks);
    let raw: Vec<_> = tokens.filter(|(piece, _)| is_spoken(piece)).map(|(_, peak)| *peak).collect();
    let mut peaks = raw.clone();
    // A median of three keeps one stray peak from hiding a gap or splitting it in two.
    for (index, three) in raw.array_windows::<3>().enumerate() {
        let mut three = *three;
        three.sort_unstable();
        peaks[index + 1] = three[1];
    }
    peaks.sort_unstable();
    peaks
}

/// Where to cut the audio in two, so that each side is whole phrases. That is the pause nearest to a gap's edge, or
/// with no gap to the middle. Speech with no pause is cut only at a gap's edge.
pub fn cut(gaps: &[Range<usize>], audio: &media::Segment) -> Option<usize> {
    let whole = audio.range();
    let has_two_sides = |&at: &usize| audio.voiced(whole.start..at).min(audio.voiced(at..whole.end)) >= MIN_SIDE;
    let pauses = audio.intervals.array_windows().map(|[before, after]| before.end..after.start);
    let middle = audio.speech().start.midpoint(audio.speech().end);
    let edges = gaps.iter().flat_map(|gap| [gap.start, gap.end]).filter(has_two_sides);
    let edge = edges.min_by_key(|edge| edge.abs_diff(middle));
    let aim = edge.unwrap_or(middle);
    let distance = |pause: &Range<usize>| aim.abs_diff(aim.clamp(pause.start, pause.end));
    let nearest = pauses.filter(|pause| has_two_sides(&pause.start)).min_by_key(distance);
    nearest.map(|pause| audio.quietest(pause)).or(edge)
}
