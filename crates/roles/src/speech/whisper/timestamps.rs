//! The rules for Whisper's timestamp tokens, which come before and after each phrase.
//!
//! A model that must say when each phrase begins seldom skips one. The times themselves are not used.

use super::Tokens;
use std::ops::Range;
use vivad_ops::{Sample, log_sum_exp};

/// The first phrase starts within this many timestamps of 20 ms, which covers the silence that leads a segment.
const LATEST_START: usize = 125;

/// The greedy choice after `written`. The logits of the tokens that the rules forbid become negative infinity.
pub fn choose(logits: &mut [f32], written: &[u32], tokens: &Tokens, first_time: usize) -> Sample {
    let end = tokens.end as usize;
    let all = logits.len();
    let forbid = |logits: &mut [f32], range: Range<usize>| logits[range].fill(f32::NEG_INFINITY);
    let is_time = |token: &u32| *token as usize >= first_time;
    let latest = written.iter().copied().rfind(is_time).map(|token| token as usize);
    match (written, latest) {
        (_, None) => {
            forbid(logits, 0..first_time);
            forbid(logits, all.min(first_time + LATEST_START)..all);
        }
        // A phrase has ended. The next starts no earlier, or the text is over.
        ([.., before, last], Some(latest)) if is_time(last) && !is_time(before) => {
            forbid(logits, 0..end);
            forbid(logits, first_time..latest);
        }
        // A phrase has started.
        ([.., last], _) if is_time(last) => forbid(logits, first_time..all),
        (_, Some(latest)) => forbid(logits, first_time..latest + 1),
    }
    // A time's probability is spread over its neighbours, so their sum is what competes with a word.
    let (words, times) = logits.split_at(first_time);
    if log_sum_exp(times) > largest(words) {
        forbid(logits, 0..first_time);
    }
    let best = largest(logits);
    let token = logits.iter().position(|&logit| logit == best).unwrap_or(end);
    Sample { token: token as u32, logprob: best - log_sum_exp(logits) }
}

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::MIN, f32::max)
}
