//! Cascade attention: neighbouring sequences whose caches begin with the same blocks read that prefix once between
//! them.

use crate::{BLOCK_TOKENS, Spans, spans::Span};
use candle_core::Result;
use std::ops::Range;

/// The shortest shared prefix, in KV blocks, for which cascade attention saves more than its second pass costs.
const MIN_BLOCKS: usize = 16;
/// A step with more query tokens than this is compute-bound, so cascade attention would not speed it up.
const MAX_TOKENS: usize = 128;

/// A causal batch as two passes over the same queries, whose softmax states are then merged.
pub(crate) struct Cascade {
    /// A span for each run of neighbouring sequences, over the prefix that they share. A run of one sequence has no
    /// keys.
    pub prefixes: Spans,
    /// A span for each sequence, over its keys after the shared prefix.
    pub suffixes: Spans,
}

impl Cascade {
    /// Returns `None` if the batch is too large for cascade attention, or shares no prefix that is long enough.
    pub fn of(batch: &Spans) -> Result<Option<Self>> {
        if batch.tokens() > MAX_TOKENS {
            return Ok(None);
        }
        let common = |[a, b]: &[Span; 2]| {
            batch.past_blocks(a).iter().zip(batch.past_blocks(b)).take_while(|(a, b)| a == b).count()
        };
        let runs = runs(&batch.spans.array_windows().map(common).collect::<Vec<_>>());
        if runs.len() == batch.spans.len() {
            return Ok(None);
        }
        let mut prefixes = Vec::new();
        let mut suffixes = Vec::new();
        for (run, blocks) in runs {
            let run = &batch.spans[run];
            let keys = blocks * BLOCK_TOKENS;
            prefixes.push(Span { queries: run.iter().map(|span| span.queries).sum(), keys, ..run[0] });
            let rest = |span: &Span| Span { keys: span.keys - keys, first_key: span.first_key + blocks, ..*span };
            suffixes.extend(run.iter().map(rest));
        }
        Ok(Some(Self { prefixes: batch.with_spans(prefixes, false)?, suffixes: batch.with_spans(suffixes, true)? }))
    }
}

/// Divides the sequences into the runs that save the most KV reads, and returns each run with its count of shared
/// blocks. `common[i]` is the number of leading blocks that sequences `i` and `i + 1` share.
fn runs(common: &[usize]) -> Vec<(Range<usize>, usize)> {
    // `best[n]` is for the first n sequences: the block reads saved, the last run's start, and its shared blocks.
    let mut best = vec![(0, 0, 0)];
    for last in 0..=common.len() {
        let mut choice = (best[last].0, last, 0);
        let mut blocks = usize::MAX;
        for first in (0..last).rev().take_while(|&first| common[first] >= MIN_BLOCKS) {
            blocks = blocks.min(common[first]);
            choice = choice.max((best[first].0 + (last - first) * blocks, first, blocks));
        }
        best.push(choice);
    }
    let mut runs = Vec::new();
    let mut end = common.len() + 1;
    while end > 0 {
        let (_, first, blocks) = best[end];
        runs.push((first..end, blocks));
        end = first;
    }
    runs.reverse();
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Keys};

    #[test]
    fn a_short_match_does_not_spoil_a_long_one() {
        assert_eq!(runs(&[]), [(0..1, 0)]);
        assert_eq!(runs(&[20, 300, 310, 15, 40]), [(0..1, 0), (1..4, 300), (4..6, 40)]);
        assert_eq!(runs(&[290, 300, 310]), [(0..4, 290)]);
    }

    #[test]
    fn a_block_that_holds_a_query_is_not_shared() {
        let table: Vec<_> = (0..30).collect();
        let sequences = [(3, 322), (1, 400)].map(|(queries, count)| (queries, Keys::Blocks { table: &table, count }));
        let cascade = Spans::causal(sequences, &Device::cpu()).unwrap().cascade.unwrap();
        let shapes = |spans: Spans| spans.spans.iter().map(|span| (span.queries, span.keys)).collect::<Vec<_>>();
        assert_eq!([shapes(cascade.prefixes), shapes(cascade.suffixes)], [vec![(4, 304)], vec![(3, 18), (1, 96)]]);
    }
}
