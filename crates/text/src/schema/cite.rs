//! Finds each bound value of an output in its source.

use super::{Schema, Sources, join};
use serde_json::Value;

/// Bounds the search where branches overlap or refer to themselves.
const MAX_VISITS: usize = 200_000;
const MAX_DEPTH: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Citation {
    pub pointer: String,
    pub source: String,
    /// Code points into the source as it was sent.
    pub range: std::ops::Range<usize>,
}

impl Schema {
    /// `output` satisfies the schema. Pointers start with `prefix`.
    pub fn cite(&self, output: &str, prefix: &str, sources: &Sources) -> Vec<Citation> {
        if self.nodes.iter().all(|node| node.binding.is_none()) {
            return Vec::new();
        }
        let mut walk = Walk { schema: self, sources, visits: 0 };
        serde_json::from_str(output).ok().and_then(|value| walk.visit(0, &value, prefix, 0)).unwrap_or_default()
    }
}

struct Walk<'a> {
    schema: &'a Schema,
    sources: &'a Sources,
    visits: usize,
}

impl Walk<'_> {
    /// `None` where the value is plainly not of this node, which tells a union's branches apart.
    fn visit(&mut self, id: usize, value: &Value, pointer: &str, depth: usize) -> Option<Vec<Citation>> {
        let node = &self.schema.nodes[id];
        self.visits += 1;
        if self.visits > MAX_VISITS || depth > MAX_DEPTH || !node.fits(value) {
            return None;
        }
        let mut citations = Vec::new();
        if let Some(binding) = node.binding.as_ref().filter(|_| !value.is_null()) {
            let (source, range) = binding.find(value, self.sources)?;
            citations.push(Citation { pointer: pointer.into(), source: source.into(), range });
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
