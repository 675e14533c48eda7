//! What a source text offers to bound values, and where each offer stands in it.

use regex::Regex;
use std::{ops::Range, sync::LazyLock};
use unicode_normalization::UnicodeNormalization;

/// A run of white space, a word, or one other symbol. Marks and joiners stay with what they follow, and a point, comma
/// or apostrophe stays inside a numeral or word, so that no quote turns `1,200` into `200`.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"(?:\p{N}(?:[.,]\p{N})+|\p{L}['’]\p{L}|[\p{L}\p{N}\p{M}_])+";
    Regex::new(&format!(r"\s+|{word}|\S(?:[\p{{M}}\p{{Emoji_Modifier}}]|\u{{200d}}\S)*")).expect("the pattern is valid")
});
static DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]+(?:[.,][0-9]+)*").expect("the pattern is valid"));
static ONE_NUMERAL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?$").expect("the pattern is valid"));

static YEAR_AND_MONTH: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:19|20)[0-9]{2}\.(?:0[1-9]|1[0-2])$").expect("the pattern is valid"));

/// Longer numerals do not survive as JSON numbers.
const MAX_DIGITS: usize = 15;

/// Ranges are code points into the text as it was sent.
pub struct Source {
    /// In NFC, with one space for each run of white space.
    pub pieces: Vec<(String, Range<usize>)>,
    pub numerals: Vec<(f64, Range<usize>)>,
}

/// In order, with their code points. One that can be read in several ways comes once for each.
pub fn numerals(text: &str) -> Vec<(f64, Range<usize>)> {
    Source::new(text).numerals
}

impl Source {
    pub fn new(text: &str) -> Self {
        let mut this = Self { pieces: Vec::new(), numerals: Vec::new() };
        let mut start = 0;
        for found in PIECE.find_iter(text) {
            let (piece, end) = (found.as_str(), start + found.as_str().chars().count());
            // A hyphen is a minus sign only at the start of a word, and even there it may be a bullet.
            let signed = text[..found.start()]
                .strip_suffix(['-', '−'])
                .is_some_and(|before| before.chars().next_back().is_none_or(|c| c.is_whitespace() || c == '('));
            this.add_numerals(piece, start, signed);
            let normal = if piece.starts_with(char::is_whitespace) { " ".into() } else { piece.nfc().collect() };
            this.pieces.push((normal, start..end));
            start = end;
        }
        this
    }

    fn add_numerals(&mut self, piece: &str, first: usize, signed: bool) {
        let (mut counted, mut point) = (0, first);
        for run in DIGITS.find_iter(piece) {
            point += piece[counted..run.start()].chars().count();
            // A date such as 2015.03.01, or a list such as 1,2,3, is several numerals. 2015.03 may be one or two.
            let is_date = YEAR_AND_MONTH.is_match(run.as_str());
            self.numerals
                .extend(run.as_str().parse().ok().filter(|_| is_date).map(|value| (value, point..point + run.len())));
            let whole = !is_date && ONE_NUMERAL.is_match(run.as_str());
            let mut start = point;
            for numeral in run.as_str().split(|c| !whole && (c == '.' || c == ',')) {
                let digits = numeral.replace(',', "");
                if let (Ok(value), true) = (digits.parse::<f64>(), digits.replace('.', "").len() <= MAX_DIGITS) {
                    self.numerals.push((value, start..start + numeral.len()));
                    if signed && start == first && value != 0.0 {
                        self.numerals.push((-value, start - 1..start + numeral.len()));
                    }
                }
                start += numeral.len() + 1;
            }
            (counted, point) = (run.end(), point + run.len());
        }
    }

    pub fn has_words(&self) -> bool {
        self.pieces.iter().any(|(piece, _)| piece.chars().any(|c| c != ' ' && !c.is_ascii_punctuation()))
    }

    /// The first place where the quote stands as whole pieces.
    pub fn find_quote(&self, quote: &str) -> Option<Range<usize>> {
        let quote: String = quote.split_whitespace().collect::<Vec<_>>().join(" ").nfc().collect();
        (0..self.pieces.len()).find_map(|first| {
            let mut rest = quote.as_str();
            for (piece, range) in &self.pieces[first..] {
                rest = rest.strip_prefix(piece.as_str())?;
                if rest.is_empty() {
                    return Some(self.pieces[first].1.start..range.end);
                }
            }
            None
        })
    }

    pub fn find_number(&self, number: f64) -> Option<Range<usize>> {
        self.numerals.iter().find(|numeral| numeral.0 == number).map(|numeral| numeral.1.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_numerals_are_offered() {
        let offered = |text| Source::new(text).numerals.into_iter().map(|numeral| numeral.0).collect::<Vec<_>>();
        assert_eq!(offered("2015년 3월, 1,200명"), [2015.0, 3.0, 1200.0]);
        assert_eq!(offered("학점 3.85/4.5, 2015.03.01 입사."), [3.85, 4.5, 2015.0, 3.0, 1.0]);
        assert_eq!(offered("2019.03 ~ 현재, 2000.5점"), [2019.03, 2019.0, 3.0, 2000.5]);
        assert_eq!(offered("2015-2018, 성장률 -5%"), [2015.0, 2018.0, 5.0, -5.0]);
        assert_eq!(Source::new("총1,200명").find_number(1200.0), Some(1..6));
    }

    #[test]
    fn a_quote_is_whole_words_in_either_normal_form() {
        let source = Source::new(&"기술: Python,\r\n  러스트 1,200명".nfd().collect::<String>());
        assert_eq!(source.find_quote("Python"), Some(7..13));
        assert_eq!(source.find_quote("Python, 러스트"), Some(7..24));
        assert_eq!(["Pyth", "스트", "200명", ""].map(|quote| source.find_quote(quote)), [None, None, None, None]);
    }
}
