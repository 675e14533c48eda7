//! Cuts a document into the passages that a reader would: at blank lines and headings, and then between sentences.

use crate::{
    Passage, Result, SentenceTokenizer,
    source::{
        normalize,
        sentences::{self, Shape},
    },
};
use std::ops::Range;

/// A sentence, an item or a line.
struct Unit {
    points: Range<usize>,
    shape: Shape,
    starts_a_paragraph: bool,
}

fn units(document: &str) -> Vec<Unit> {
    let mut units: Vec<Unit> = Vec::new();
    let (text, origins) = normalize(document);
    for sentence in sentences::find(document, &text, &origins, false) {
        // A word is more likely content where it comes under a heading, or goes on a list of such words.
        let is_content = match units.last().map(|last| last.shape) {
            Some(Shape::Heading) => true,
            Some(Shape::Title) => !sentence.follows_a_blank_line,
            _ => false,
        };
        let shape = match sentence.shape(&text) {
            Shape::Heading if is_content && text[sentence.start..].starts_with(char::is_alphanumeric) => Shape::Title,
            shape => shape,
        };
        let [start, end] = [sentence.start, sentence.bytes.end].map(|at| origins[at] as usize);
        units.push(Unit { points: start..end, shape, starts_a_paragraph: sentence.follows_a_blank_line });
    }
    units
}

impl SentenceTokenizer {
    /// The first `most` passages, each of which fits a window. A text with no words has none.
    pub fn outline(&self, document: &str, most: usize) -> Result<Vec<Passage>> {
        let letters: Vec<_> = document.chars().collect();
        let units = units(document);
        let stays_with = |unit: &Unit, next: &Unit| match unit.shape {
            Shape::Heading => true,
            Shape::Title => next.shape == Shape::Body && (unit.starts_a_paragraph || !next.starts_a_paragraph),
            Shape::Body => false,
        };
        // A wrapped line or a heading's end is no place to cut a window.
        let text = |points: &Range<usize>| -> String {
            letters[points.clone()].iter().map(|&c| if c.is_whitespace() { ' ' } else { c }).collect()
        };
        let points_of = |group: &[Unit]| group[0].points.start..group[group.len() - 1].points.end;
        let goes_on = |group: &&[Unit]| !group[0].starts_a_paragraph && group[0].shape != Shape::Heading;

        let mut passages = Vec::new();
        let mut groups = units.chunk_by(stays_with).peekable();
        while let Some(group) = groups.next().filter(|_| passages.len() < most) {
            let mut points = points_of(group);
            let mut tokens = self.first(&text(&points))?.1;
            while let Some(next) = groups.peek().copied().filter(goes_on).map(points_of) {
                tokens += self.first(&text(&next))?.1 - self.added_tokens();
                if tokens > self.max_tokens() {
                    break;
                }
                points.end = next.end;
                groups.next();
            }
            for window in self.passages(&text(&points)).take(most - passages.len()) {
                let Passage { tokens, range } = window?;
                passages.push(Passage { tokens, range: points.start + range.start..points.start + range.end });
            }
        }
        Ok(passages)
    }
}
