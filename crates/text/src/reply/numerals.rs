//! Follows JSON as it is written, to end a numeral that a model would go on with for ever.

/// These keep an integer within 64 bits, and a fraction and its exponent within what a double tells apart.
const INTEGER_DIGITS: usize = 18;
const FRACTION_DIGITS: usize = 12;
const EXPONENT_DIGITS: usize = 2;

#[derive(Clone, Copy, Default)]
pub enum Numerals {
    #[default]
    Outside,
    InString,
    Escaped,
    /// Inside a number, with this many more digits allowed.
    InNumber(usize),
}

impl Numerals {
    pub fn push(&mut self, bytes: &[u8]) {
        for byte in bytes {
            *self = match (*self, byte) {
                (Self::InString, b'\\') => Self::Escaped,
                (Self::InString, b'"') => Self::Outside,
                (Self::InString | Self::Escaped, _) | (_, b'"') => Self::InString,
                (Self::Outside, b'0'..=b'9') => Self::InNumber(INTEGER_DIGITS - 1),
                (Self::InNumber(left), b'0'..=b'9') => Self::InNumber(left.saturating_sub(1)),
                (Self::InNumber(_), b'.') => Self::InNumber(FRACTION_DIGITS),
                (Self::InNumber(_), b'e' | b'E' | b'+' | b'-') => Self::InNumber(EXPONENT_DIGITS),
                _ => Self::Outside,
            };
        }
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::InNumber(0))
    }
}
