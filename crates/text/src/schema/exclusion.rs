//! Proves that no value generated for one branch of a `oneOf` can match another. Where it cannot tell, the proof fails.

use super::{Node, Schema, TYPES};
use regex::Regex;
use serde_json::Value;
use std::collections::HashMap;

/// These bound the proofs for one schema.
const FUEL: usize = 4_000_000;
const MAX_DEPTH: usize = 16;
const MAX_FACETS: usize = 32;

pub(super) struct Prover {
    fuel: usize,
    patterns: HashMap<String, Option<Regex>>,
}

impl Schema {
    /// The node, and the nodes that always apply to the same value through `allOf` and `$ref`.
    pub(super) fn facets(&self, id: usize) -> Vec<&Node> {
        let mut facets = Vec::new();
        let mut open = vec![id];
        while let Some(node) = open.pop().filter(|_| facets.len() < MAX_FACETS).map(|id| &self.nodes[id]) {
            open.extend(node.list("allOf").into_iter().chain(node.reference));
            facets.push(node);
        }
        facets
    }
}

impl Prover {
    pub fn new() -> Self {
        Self { fuel: FUEL, patterns: HashMap::new() }
    }

    pub fn is_spent(&self) -> bool {
        self.fuel == 0
    }

    fn spend(&mut self, fuel: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(fuel);
        self.fuel > 0
    }

    /// Whether no value generated for `ours` can match `theirs`. `ours` is taken as vivad generates it, with its
    /// objects closed, and `theirs` as a validator reads it.
    pub fn excludes(&mut self, schema: &Schema, ours: usize, theirs: usize, depth: usize) -> bool {
        let a = schema.facets(ours);
        let mut b = schema.facets(theirs);
        if depth > MAX_DEPTH || !self.spend(a.len() + b.len()) {
            return false;
        }
        // A validator knows no sources, so it sees only the type of a bound value.
        let bound: Vec<_> = b.extract_if(.., |node| node.binding.is_some()).collect();
        let shared = |kind: &&str| {
            a.iter()
                .chain(&b)
                .chain(&bound)
                .all(|node| node.allows(kind) || (*kind == "number" && node.allows("integer")))
                && (*kind == "object" || !a.iter().any(|node| node.closable && !node.keywords.contains_key("type")))
        };
        let shared: Vec<_> = TYPES.into_iter().filter(shared).collect();
        let branches = |facets: &[&Node]| -> Vec<Vec<usize>> {
            let lists = facets.iter().flat_map(|node| [node.list("anyOf"), node.list("oneOf")]);
            lists.filter(|list| !list.is_empty()).collect()
        };
        shared.is_empty()
            || a.iter().chain(&b).any(|node| node.never)
            || self.lists_only_misfits(&a, &b)
            || self.lists_only_misfits(&b, &a)
            || (shared == ["object"] && self.differ_in_a_property(schema, &a, &b, depth))
            || branches(&a).iter().any(|ids| ids.iter().all(|&id| self.excludes(schema, id, theirs, depth + 1)))
            || branches(&b).iter().any(|ids| ids.iter().all(|&id| self.excludes(schema, ours, id, depth + 1)))
    }

    fn lists_only_misfits(&mut self, listing: &[&Node], other: &[&Node]) -> bool {
        let mut lists = listing.iter().filter_map(|node| node.listed());
        lists.any(|values| values.iter().all(|value| other.iter().any(|node| self.rejects(node, value))))
    }

    fn rejects(&mut self, node: &Node, value: &Value) -> bool {
        if !self.spend(node.listed().map_or(1, <[_]>::len)) {
            return false;
        }
        // Only ASCII values are tested, because regex dialects differ outside ASCII.
        let texts = node.keywords.get("pattern").and_then(Value::as_str).zip(value.as_str().filter(|s| s.is_ascii()));
        let unmatched = texts.is_some_and(|(pattern, text)| {
            let regex = self.patterns.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).ok());
            regex.as_ref().is_some_and(|regex| !regex.is_match(text))
        });
        unmatched || !node.fits(value)
    }

    fn differ_in_a_property(&mut self, schema: &Schema, a: &[&Node], b: &[&Node], depth: usize) -> bool {
        a.iter().chain(b).flat_map(|node| node.required()).any(|key| {
            let of_key = |node: &&Node| {
                let others =
                    || node.list("additionalProperties").pop().filter(|_| node.child("patternProperties").is_none());
                node.property(key).or_else(others)
            };
            if !self.spend(a.iter().chain(b).map(|node| node.properties().len() / 8).sum::<usize>() + 1) {
                return false;
            }
            let [ours, theirs] = [a, b].map(|facets| facets.iter().filter_map(of_key).collect::<Vec<_>>());
            a.iter().any(|node| node.closable && node.property(key).is_none())
                || ours.iter().chain(&theirs).any(|&id| schema.nodes[id].never && schema.nodes[id].binding.is_none())
                || ours.iter().any(|&ours| theirs.iter().any(|&theirs| self.excludes(schema, ours, theirs, depth + 1)))
        })
    }
}
