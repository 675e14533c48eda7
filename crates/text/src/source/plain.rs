//! A source as a person sees it, whatever a PDF or an editor has put between its letters.

use super::korean;
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

/// The text in NFC, with ligatures spelt out and without unseen characters. Each run of white space is one byte: a line
/// feed for a blank line or a tab, which part paragraphs and cells, and otherwise a space.
///
/// For each byte and for the end, it also gives the code point of the original that it comes from.
pub fn normalize(original: &str) -> (String, Vec<u32>) {
    const VOWEL_AND_FINAL_JAMO: std::ops::RangeInclusive<char> = '\u{1160}'..='\u{11ff}';
    const SOFT_HYPHEN: char = '\u{ad}';
    let mut text = String::new();
    let mut origins = Vec::new();
    let mut point = 0;
    let mut rest = original;
    while let Some(first) = rest.chars().next() {
        let continues = |c: char| match first {
            // The line was broken inside a word.
            SOFT_HYPHEN => c == '\r' || c == '\n',
            _ if is_space(first) => is_space(c) || is_unseen(c, " "),
            _ => is_combining_mark(c) || (VOWEL_AND_FINAL_JAMO.contains(&c) && c != 'ᆞ'),
        };
        let (cluster, later) = rest.split_at(rest.len() - rest[first.len_utf8()..].trim_start_matches(continues).len());
        match first {
            _ if is_unseen(first, &text) => {}
            _ if is_space(first) => text.push(if is_a_break(cluster) { '\n' } else { ' ' }),
            'ﬀ'..='ﬆ' => text.extend(cluster.nfkc()),
            _ => text.extend(cluster.nfc()),
        }
        origins.resize(text.len(), point);
        point += cluster.chars().count() as u32;
        rest = later;
    }
    origins.push(point);
    (text, origins)
}

/// Word's bullets come out of a PDF as private characters of its symbol fonts.
pub fn is_a_bullet(c: char) -> bool {
    ('\u{f020}'..='\u{f0ff}').contains(&c)
}

/// The Hangul fillers are blanks too.
fn is_space(c: char) -> bool {
    c.is_whitespace() || is_a_bullet(c) || matches!(c, '\u{3164}' | '\u{ffa0}')
}

fn is_a_break(space: &str) -> bool {
    space.contains(['\t', '\u{2029}'])
        || space.contains(is_a_bullet)
        || space.matches('\n').count().max(space.matches('\r').count()) > 1
}

fn is_unseen(c: char, before: &str) -> bool {
    match c {
        '\u{ad}'
        | '\u{200b}'
        | '\u{200e}'
        | '\u{200f}'
        | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{2069}'
        | '\u{feff}' => true,
        // Joiners shape emoji, and the letters of some scripts.
        '\u{200c}' | '\u{200d}' => before.ends_with(|last: char| last.is_ascii() || korean::is_syllable(last)),
        _ => false,
    }
}
