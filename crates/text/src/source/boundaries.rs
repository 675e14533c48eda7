//! Where in a source a quote may begin and end.

use super::{korean, numerals::Numeral};
use regex::Regex;
use std::sync::LazyLock;

/// A word, or one other symbol. Marks and joiners stay with what they follow. A point, comma or apostrophe stays inside
/// a numeral or word, and so do the signs of C++ and C#, so that no quote turns `1,200` into `200`.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"(?:\p{N}(?:[.,．，]\p{N})+|\p{L}['’]\p{L}|[CcFf](?:\+\+|#)|[\p{L}\p{N}\p{M}_])+";
    Regex::new(&format!(r"{word}|\S(?:[\p{{M}}\p{{Emoji_Modifier}}]|\u{{200d}}\S)*")).expect("the pattern is valid")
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
    // No quote starts or ends inside a numeral. Negative readings are skipped, because their hyphen may be a bullet.
    for numeral in numerals.iter().filter(|numeral| numeral.value >= 0.0) {
        boundaries[numeral.bytes.start + 1..numeral.bytes.end].fill(Boundary::default());
    }
    boundaries
}
