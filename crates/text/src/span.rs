//! A place in a text as it was sent, as Python counts it and as JavaScript does.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    /// Unicode code points.
    pub points: Range<usize>,
    pub utf16: Range<usize>,
}

/// The code points of a text that take two UTF-16 units, in order.
pub struct SurrogatePairs(Vec<usize>);

impl SurrogatePairs {
    pub fn of(text: &str) -> Self {
        Self(text.chars().enumerate().filter(|(_, c)| c.len_utf16() == 2).map(|(point, _)| point).collect())
    }

    pub fn span(&self, points: Range<usize>) -> Span {
        let units = |point: usize| point + self.0.partition_point(|&pair| pair < point);
        Span { utf16: units(points.start)..units(points.end), points }
    }
}
