//! Finds each bound value of an output in its source.

use super::{Binding, Schema, Sources, join};
use crate::Span;
use serde_json::Value;
use std::{cmp::Reverse, ops::Range};

/// Bounds the search where branches overlap or refer to themselves.
const MAX_VISITS: usize = 200_000;
const MAX_DEPTH: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Citation {
    pub pointer: String,
    pub source: String,
    pub span: Span,
    /// The whole sentences or list items that it lies in.
    pub sentence: Span,
    /// Set by a caller whose source is a transcript.
    pub said: Option<Said>,
}

/// Where cited words stand in the audio.
#[derive(Clone, Debug, PartialEq)]
pub struct Said {
    pub time_s: Range<f32>,
    /// Whether any of them is in a doubtful segment.
    pub doubtful: bool,
}

impl Citation {
    fn new(pointer: &str, source: &str, points: Range<usize>, sources: &Sources) -> Self {
        let [span, sentence] = sources[source].spans(points);
        Self { pointer: pointer.into(), source: source.into(), span, sentence, said: None }
    }
}

impl Schema {
    /// The citations of an `output` that satisfies the schema. Their pointers start with `prefix`.
    pub fn cite(&self, output: &str, prefix: &str, sources: &Sources) -> Vec<Citation> {
        if self.nodes.iter().all(|node| node.binding.is_none()) {
            return Vec::new();
        }
        let mut walk = Walk { schema: self, sources, visits: 0 };
        let found = crate::parse_json(output.as_bytes()).ok().and_then(|value| walk.visit(0, &value, prefix, 0));
        let found = found.unwrap_or_default();
        (0..found.len())
            .map(|index| within_a_quote(&found, index, sources).unwrap_or(found[index].citation.clone()))
            .collect()
    }
}

/// A bound value, cited at its first occurrence in the source.
struct Found<'a> {
    citation: Citation,
    binding: &'a Binding,
    number: Option<f64>,
}

/// Cites a number inside a quote of the same output, if one contains it. Of several quotes, the nearest in the output's
/// tree wins, and then the nearest in its text.
fn within_a_quote(found: &[Found], index: usize, sources: &Sources) -> Option<Citation> {
    let Found { citation, binding, number } = &found[index];
    let number = (*number)?;
    let shared_steps =
        |other: &str| citation.pointer.split('/').zip(other.split('/')).take_while(|(own, other)| own == other).count();
    let quotes = found.iter().enumerate().filter(|(_, other)| other.number.is_none());
    let mut quotes: Vec<_> = quotes.map(|(place, quote)| (place, &quote.citation)).collect();
    quotes.sort_by_cached_key(|(place, quote)| (Reverse(shared_steps(&quote.pointer)), place.abs_diff(index)));
    quotes.into_iter().filter(|(_, quote)| binding.sources.contains(&quote.source)).find_map(|(_, quote)| {
        let range = sources[&quote.source].find_number(number, binding.unit, &quote.span.points)?;
        Some(Citation::new(&citation.pointer, &quote.source, range, sources))
    })
}

struct Walk<'a> {
    schema: &'a Schema,
    sources: &'a Sources,
    visits: usize,
}

impl<'a> Walk<'a> {
    /// The bound values under this node. `None` if the value clearly does not match the node, which tells a union's
    /// branches apart.
    fn visit(&mut self, id: usize, value: &Value, pointer: &str, depth: usize) -> Option<Vec<Found<'a>>> {
        let node = &self.schema.nodes[id];
        self.visits += 1;
        if self.visits > MAX_VISITS || depth > MAX_DEPTH || !node.fits(value) {
            return None;
        }
        let mut citations = Vec::new();
        if let Some(binding) = node.binding.as_ref().filter(|_| !value.is_null()) {
            let (source, range) = binding.find(value, self.sources)?;
            let citation = Citation::new(pointer, source, range, self.sources);
            citations.push(Found { citation, binding, number: value.as_f64() });
        }
        for id in node.conjuncts() {
            citations.extend(self.visit(id, value, pointer, depth + 1)?);
        }
        for branches in ["anyOf", "oneOf"].iter().filter_map(|keyword| node.child(keyword)) {
            let fitting = branches.ids().into_iter().filter_map(|id| self.visit(id, value, pointer, depth + 1));
            citations.extend(fitting.max_by_key(Vec::len)?);
        }
        for (key, id, part) in node.parts(value) {
            citations.extend(self.visit(id, part, &join(pointer, key), depth + 1)?);
        }
        Some(citations)
    }
}
