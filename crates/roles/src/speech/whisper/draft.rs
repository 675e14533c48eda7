//! Speculative decoding for Whisper: draft tokens from an earlier transcription of the same speech.
//!
//! One decoder step verifies all of them, and accepts those that it would have written anyway. So the wait after an
//! answer depends on what was said since the last draft, and not on the length of the unsettled segment.

/// Draft tokens in one step. With the token before them they fill one CUDA graph, and a CPU still computes each row as
/// it would alone.
const DRAFT_TOKENS: usize = 7;
const CONTEXT: usize = 4;

/// Proposes up to `room` draft tokens: those that follow the longest match of `text`'s suffix in `draft`. Ties go to
/// the match whose position is nearest the length of `text`.
pub fn propose<'a>(draft: &'a [u32], text: &[u32], room: usize) -> &'a [u32] {
    let alike = |end: usize| {
        draft[..end].iter().rev().zip(text.iter().rev()).take(CONTEXT).take_while(|pair| pair.0 == pair.1).count()
    };
    let best = (1..draft.len()).max_by_key(|&end| (alike(end), std::cmp::Reverse(end.abs_diff(text.len()))));
    best.filter(|&end| alike(end) > 0).map_or(&[], |end| &draft[end..draft.len().min(end + DRAFT_TOKENS.min(room))])
}

#[cfg(test)]
mod tests {
    use super::propose;

    #[test]
    fn a_text_that_strayed_finds_its_way_back_into_the_draft() {
        let draft = [1, 2, 3, 9, 2, 4, 5];
        assert_eq!(propose(&draft, &[1, 2], 3), [3, 9, 2]);
        assert_eq!(propose(&draft, &[8, 9, 2], 9), [4, 5]);
        assert!(propose(&draft, &[1, 7], 9).is_empty() && propose(&draft, &[], 9).is_empty());
    }
}
