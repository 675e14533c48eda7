//! The numerals that `grounded` compares. Any change to this reading changes verdicts, and needs a new `VERSION`.
//!
//! That is why the judge does not share the server's reading of numerals, which is free to improve.

use regex::Regex;
use std::{ops::Range, sync::LazyLock};

/// A run of white space, a word, or one other symbol. A point or comma between digits stays inside the word.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    let word = r"(?:\p{N}(?:[.,]\p{N})+|\p{L}['’]\p{L}|[\p{L}\p{N}\p{M}_])+";
    Regex::new(&format!(r"\s+|{word}|\S(?:[\p{{M}}\p{{Emoji_Modifier}}]|\u{{200d}}\S)*")).expect("the pattern is valid")
});
static DIGITS: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]+(?:[.,][0-9]+)*").expect("the pattern is valid"));
static ONE_NUMERAL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?$").expect("the pattern is valid"));
static YEAR_AND_MONTH: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:19|20)[0-9]{2}\.(?:0[1-9]|1[0-2])$").expect("the pattern is valid"));

/// Longer numerals do not survive as `f64`.
const MAX_DIGITS: usize = 15;

pub struct Numeral {
    pub value: f64,
    /// The numeral's byte range in the text.
    pub place: Range<usize>,
}

/// The text's numerals, in order of position. One with several readings appears once for each.
pub fn numerals(text: &str) -> Vec<Numeral> {
    let mut found = Vec::new();
    for piece in PIECE.find_iter(text) {
        for run in DIGITS.find_iter(piece.as_str()) {
            let start = piece.start() + run.start();
            let minus = if run.start() == 0 { minus_sign(&text[..start]) } else { None };
            read_run(run.as_str(), start, minus, &mut found);
        }
    }
    found
}

/// Where the minus sign at the end of `before` starts. A hyphen is one only at the start of a word.
fn minus_sign(before: &str) -> Option<usize> {
    let rest = before.strip_suffix(['-', '−'])?;
    let starts_word = rest.chars().next_back().is_none_or(|c| c.is_whitespace() || c == '(');
    starts_word.then_some(rest.len())
}

/// A date such as 2015.03.01, or a list such as 1,2,3, is several numerals. 2015.03 may be one or two.
fn read_run(run: &str, run_start: usize, minus: Option<usize>, found: &mut Vec<Numeral>) {
    let is_date = YEAR_AND_MONTH.is_match(run);
    if is_date && let Ok(value) = run.parse::<f64>() {
        found.push(Numeral { value, place: run_start..run_start + run.len() });
    }
    let is_whole = !is_date && ONE_NUMERAL.is_match(run);
    let mut start = run_start;
    for part in run.split(|c: char| !is_whole && (c == '.' || c == ',')) {
        let end = start + part.len();
        let digits = part.replace(',', "");
        if digits.replace('.', "").len() <= MAX_DIGITS
            && let Ok(value) = digits.parse::<f64>()
        {
            // The hyphen may be a bullet, so the positive reading stays.
            found.push(Numeral { value, place: start..end });
            if let Some(sign) = minus
                && start == run_start
                && value != 0.0
            {
                found.push(Numeral { value: -value, place: sign..end });
            }
        }
        start = end + 1;
    }
}

/// The runs of digits that `numerals` leaves out. They are compared as text.
pub fn long_digit_runs(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_ascii_digit()).filter(|digits| digits.len() > MAX_DIGITS).collect()
}
