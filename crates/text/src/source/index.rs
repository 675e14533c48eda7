//! A suffix array over the places where a quote may begin. It answers which quotes start with the bytes written so far.
//!
//! A suffix automaton would merge those places, and length bounds need to know them: whether a prefix can still become
//! a quote depends on how far the next allowed end is from each of its starts.

use super::boundaries::Boundary;
use std::ops::Range;
use suffix::SuffixTable;

/// A quote's length, in characters.
#[derive(Clone, Copy, PartialEq)]
pub struct Bounds {
    pub min: u32,
    pub max: u32,
}

/// A range of the suffix array: the starts that share their first `length` bytes.
#[derive(Clone)]
pub struct Prefix {
    starts: Range<usize>,
    length: usize,
}

/// A source's suffix array. Offsets count bytes of `text`.
pub struct Index {
    /// The source with the escapes of a JSON string.
    text: Vec<u8>,
    /// The positions where a quote may start, sorted by the text that follows each.
    starts: Vec<Start>,
    /// For each offset, the number of complete characters before it.
    chars_before: Vec<u32>,
    /// For each character index, the last offset up to it at which a quote may end.
    last_end: Vec<u32>,
    /// For each character index, the index of its code point in the source as it was sent.
    origins: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Start {
    offset: u32,
    /// A quote must be more than punctuation, so it has at least this many characters.
    min_chars: u32,
    /// The longest quote from here, which stops before any character that the model has no tokens for.
    max_chars: u32,
}

impl Index {
    pub(super) fn new(source: &str, byte_origins: &[u32], boundaries: &[Boundary], unspellable: &[u8]) -> Self {
        let mut text = String::new();
        let mut chars_before = Vec::new();
        let mut last_end = Vec::new();
        let mut origins = Vec::new();
        let mut offsets = Vec::new();
        for (count, at) in source.char_indices().map(|(at, _)| at).chain([source.len()]).enumerate() {
            let previous_end = last_end.last().copied().unwrap_or(0);
            last_end.push(if boundaries[at].may_end { text.len() as u32 } else { previous_end });
            origins.push(byte_origins[at]);
            offsets.push(text.len());
            match source[at..].chars().next() {
                Some('\n') => text.push(' '),
                Some(c) => push_escaped(&mut text, c),
                None => {}
            }
            chars_before.resize(text.len() + usize::from(at == source.len()), count as u32);
        }

        let mut by_offset = vec![None; text.len()];
        let mut min_chars = u32::MAX;
        let mut max_chars = 0;
        for ((at, c), ends) in source.char_indices().rev().zip(offsets.windows(2).rev()) {
            let is_spellable = !text.as_bytes()[ends[0]..ends[1]].iter().any(|byte| unspellable.contains(byte));
            min_chars = if c.is_whitespace() || c.is_ascii_punctuation() { min_chars.saturating_add(1) } else { 1 };
            max_chars = if is_spellable { max_chars + 1 } else { 0 };
            by_offset[ends[0]] =
                boundaries[at].may_start.then_some(Start { offset: ends[0] as u32, min_chars, max_chars });
        }
        let starts = SuffixTable::new(&text).table().iter().filter_map(|&offset| by_offset[offset as usize]).collect();
        Self { text: text.into_bytes(), starts, chars_before, last_end, origins }
    }

    pub fn empty_prefix(&self) -> Prefix {
        Prefix { starts: 0..self.starts.len(), length: 0 }
    }

    fn next_byte(&self, start: &Start, length: usize) -> Option<u8> {
        self.text.get(start.offset as usize + length).copied()
    }

    /// The prefix with one more byte.
    pub fn extend(&self, prefix: &Prefix, byte: u8) -> Prefix {
        let starts = &self.starts[prefix.starts.clone()];
        let below = starts.partition_point(|start| self.next_byte(start, prefix.length) < Some(byte));
        let equal = starts[below..].partition_point(|start| self.next_byte(start, prefix.length) == Some(byte));
        let first = prefix.starts.start + below;
        Prefix { starts: first..first + equal, length: prefix.length + 1 }
    }

    /// Each byte that follows the prefix somewhere, in order, with the longer prefix.
    pub fn extensions(&self, prefix: &Prefix) -> impl Iterator<Item = (u8, Prefix)> {
        let mut rest = prefix.clone();
        std::iter::from_fn(move || {
            let byte = self.starts[rest.starts.clone()].iter().find_map(|start| self.next_byte(start, rest.length))?;
            let longer = self.extend(&rest, byte);
            rest.starts.start = longer.starts.end;
            Some((byte, longer))
        })
    }

    /// Whether some quote within the bounds begins with the prefix, or is the prefix.
    pub fn can_finish(&self, prefix: &Prefix, bounds: Bounds) -> bool {
        self.starts[prefix.starts.clone()].iter().any(|start| {
            let first = self.chars_before[start.offset as usize];
            let last_end = self.last_end[(first + bounds.max.min(start.max_chars)) as usize] as usize;
            last_end >= start.offset as usize + prefix.length
                && self.chars_before[last_end] - first >= bounds.min.max(start.min_chars)
        })
    }

    /// Whether the prefix is a quote within the bounds.
    pub fn is_quote(&self, prefix: &Prefix, bounds: Bounds) -> bool {
        self.places(prefix, bounds).next().is_some()
    }

    /// The character ranges at which the prefix is a whole quote within the bounds.
    fn places(&self, prefix: &Prefix, bounds: Bounds) -> impl Iterator<Item = Range<usize>> {
        let length = prefix.length;
        self.starts[prefix.starts.clone()].iter().filter_map(move |start| {
            let end = start.offset as usize + length;
            let chars = self.chars_before[start.offset as usize]..self.chars_before[end];
            let allowed = bounds.min.max(start.min_chars)..=bounds.max.min(start.max_chars);
            let is_quote =
                self.last_end[chars.end as usize] as usize == end && allowed.contains(&(chars.end - chars.start));
            is_quote.then_some(chars.start as usize..chars.end as usize)
        })
    }

    /// The quote's first place, in code points of the source as it was sent.
    pub(super) fn find(&self, quote: &str) -> Option<Range<usize>> {
        let mut escaped = String::new();
        quote.chars().for_each(|c| push_escaped(&mut escaped, c));
        let prefix = escaped.bytes().fold(self.empty_prefix(), |prefix, byte| self.extend(&prefix, byte));
        let chars = self.places(&prefix, Bounds { min: 0, max: u32::MAX }).min_by_key(|chars| chars.start)?;
        Some(self.origins[chars.start] as usize..self.origins[chars.end] as usize)
    }
}

fn push_escaped(text: &mut String, c: char) {
    match c {
        '"' | '\\' => text.extend(['\\', c]),
        ..' ' => *text += &format!("\\u{:04x}", u32::from(c)),
        _ => text.push(c),
    }
}
