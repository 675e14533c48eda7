//! Cuts a document into the passages that a reader would: at blank lines and headings, and then between sentences.

use crate::{
    Passage, Result, SentenceTokenizer,
    source::{
        normalize,
        sentences::{self, Shape},
    },
};
use regex::Regex;
use std::{ops::Range, sync::LazyLock};

static BLANK_LINE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\n\s*\n|\r\s*\r|[\x0c\u{2029}]").expect("the pattern is valid"));

/// A sentence, an item or a line.
struct Unit {
    points: Range<usize>,
    shape: Shape,
    starts_a_paragraph: bool,
}

fn units(document: &str) -> Vec<Unit> {
    let mut units: Vec<Unit> = Vec::new();
    let (mut byte, mut point) = (0, 0);
    for end in BLANK_LINE.find_iter(document).map(|blank| blank.end()).chain([document.len()]) {
        let paragraph = &document[byte..end];
        let (text, origins) = normalize(paragraph);
        for (index, sentence) in sentences::find(paragraph, &text, &origins).into_iter().enumerate() {
            // A word under a heading is more likely its content.
            let is_under_a_heading = units.last().is_some_and(|last| last.shape == Shape::Heading);
            let shape = match sentence.shape(&text) {
                Shape::Heading if is_under_a_heading && !text[sentence.start..].starts_with('#') => Shape::Title,
                shape => shape,
            };
            let [start, end] = [sentence.start, sentence.bytes.end].map(|at| point + origins[at] as usize);
            units.push(Unit { points: start..end, shape, starts_a_paragraph: index == 0 });
        }
        byte = end;
        point += paragraph.chars().count();
    }
    units
}

impl SentenceTokenizer {
    /// Each passage fits a window. A text with no words has none.
    pub fn outline<'a>(&'a self, document: &str) -> impl Iterator<Item = Result<Passage>> + use<'a> {
        let letters: Vec<_> = document.chars().collect();
        let units = units(document);
        let stays_with = |unit: &Unit, next: &Unit| match unit.shape {
            Shape::Heading => true,
            Shape::Title => next.shape == Shape::Body,
            Shape::Body => false,
        };
        let groups: Vec<_> = (units.chunk_by(stays_with))
            .map(|group| {
                let starts_a_passage = group[0].starts_a_paragraph || group[0].shape == Shape::Heading;
                (group[0].points.start..group[group.len() - 1].points.end, starts_a_passage)
            })
            .collect();
        let mut groups = groups.into_iter().peekable();
        let mut next_passages = move || -> Result<Vec<Passage>> {
            // A wrapped line or a heading's end is no place to cut a window.
            let text = |points: &Range<usize>| -> String {
                letters[points.clone()].iter().map(|&c| if c.is_whitespace() { ' ' } else { c }).collect()
            };
            let Some((mut points, _)) = groups.next() else { return Ok(Vec::new()) };
            let mut tokens = self.first(&text(&points))?.1;
            while let Some((next, false)) = groups.peek() {
                tokens += self.first(&text(next))?.1 - self.added_tokens();
                if tokens > self.max_tokens() {
                    break;
                }
                points.end = next.end;
                groups.next();
            }
            let place = |Passage { tokens, range }| Passage {
                tokens,
                range: points.start + range.start..points.start + range.end,
            };
            self.passages(&text(&points)).map(|passage| passage.map(place)).collect()
        };
        let mut ready = Vec::new().into_iter();
        std::iter::from_fn(move || {
            if ready.len() == 0 {
                match next_passages() {
                    Ok(passages) => ready = passages.into_iter(),
                    Err(error) => return Some(Err(error)),
                }
            }
            ready.next().map(Ok)
        })
    }
}
