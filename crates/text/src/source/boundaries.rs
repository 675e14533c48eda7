//! Where in a source a quote may begin and end.

use super::{korean, numerals::Numeral};
use regex::Regex;
use std::sync::LazyLock;

/// A word, or one other symbol. Marks and joiners stay with what they follow. A point, comma or apostrophe stays inside
/// a numeral or word, and so do the signs of C++ and C#, so that no quote turns `1,200` into `200`.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    // Unicode takes the dot of Korean lists for a letter, and a circled bullet for a digit.
    let letter = r"[[\p{L}\p{N}\p{M}_]--[ㆍᆞ①-⓿❶-➓㈠-㈩㉑-㉟㊀-㊉㊱-㊿]]";
    let word = format!(r"(?:\d(?:[.,．，]\d)+|\p{{L}}['’]\p{{L}}|[CcFf](?:\+\+|#)|{letter})+");
    Regex::new(&format!(r"{word}|\S(?:[\p{{M}}\p{{Emoji_Modifier}}]|\u{{200d}}\S)*")).expect("the pattern is valid")
});

/// A Latin name with a point or hyphen in it. Between two whole words, as in `Python-based`, a hyphen still separates.
static JOINED_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let version = "[.][0-9]+|-[0-9]+[A-Za-z]*";
    let suffix = r"[.](?:[a-z]{2,3}|NET)\b|-[A-Z]\b";
    let initial = r"\b[A-Z]-[A-Z][A-Za-z]*";
    Regex::new(&format!("(?-u){initial}|[A-Za-z][A-Za-z0-9]*(?:{version}|{suffix})+")).expect("the pattern is valid")
});

/// Whether a quote may start or end at a position. There is one for each byte of the text, and one for its end.
#[derive(Clone, Copy, Default)]
pub struct Boundary {
    pub may_start: bool,
    pub may_end: bool,
}

pub fn find(text: &str, numerals: &[Numeral]) -> Vec<Boundary> {
    let mut boundaries = vec![Boundary::default(); text.len() + 1];
    for piece in PIECE.find_iter(text) {
        // A particle after a closing bracket or quotation mark starts no quote, as in `Python(3년)에서`.
        let is_particle = text[..piece.start()].ends_with([')', ']', '%', '"', '”', '’', '」', '』'])
            && korean::is_ending(piece.as_str());
        boundaries[piece.start()].may_start = !is_particle;
        boundaries[piece.end()].may_end = true;
        for length in korean::stem_lengths(piece.as_str()) {
            boundaries[piece.start() + length].may_end = true;
        }
    }
    for name in JOINED_NAME.find_iter(text) {
        // `Java-3년` and `Sep.2019` are a word and a number.
        let next_numeral = numerals.partition_point(|numeral| numeral.bytes.start < name.start());
        if numerals.get(next_numeral).is_none_or(|numeral| numeral.bytes.start >= name.end()) {
            boundaries[name.start() + 1..name.end()].fill(Boundary::default());
        }
    }
    // No quote starts or ends inside a numeral. Negative readings are skipped, because their hyphen may be a bullet.
    for numeral in numerals.iter().filter(|numeral| numeral.value >= 0.0) {
        boundaries[numeral.bytes.start + 1..numeral.bytes.end].fill(Boundary::default());
    }
    boundaries
}
