//! Finds each bound value of an output in its source.

use super::{Children, Node, Schema, Sources, join};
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
        if self.visits > MAX_VISITS || depth > MAX_DEPTH || !fits(node, value) {
            return None;
        }
        let mut citations = Vec::new();
        if let Some(binding) = node.binding.as_ref().filter(|_| !value.is_null()) {
            let (source, range) = binding.find(value, self.sources)?;
            citations.push(Citation { pointer: pointer.into(), source: source.into(), range });
        }
        for id in node.list("allOf").into_iter().chain(node.reference) {
            citations.extend(self.visit(id, value, pointer, depth + 1)?);
        }
        for branches in ["anyOf", "oneOf"].iter().filter_map(|keyword| node.child(keyword)) {
            let fitting = branches.ids().into_iter().filter_map(|id| self.visit(id, value, pointer, depth + 1));
            citations.extend(fitting.max_by_key(Vec::len)?);
        }
        for (key, id, part) in parts(node, value) {
            citations.extend(self.visit(id, part, &join(pointer, key), depth + 1)?);
        }
        Some(citations)
    }
}

fn fits(node: &Node, value: &Value) -> bool {
    let typed = match value {
        Value::Null => node.allows("null"),
        Value::Bool(_) => node.allows("boolean"),
        Value::Number(_) => node.allows("number") || node.allows("integer"),
        Value::String(_) => node.allows("string"),
        Value::Array(_) => node.allows("array"),
        Value::Object(fields) => node.allows("object") && node.required().all(|name| fields.contains_key(name)),
    };
    let same = |listed: &Value| listed == value || listed.as_f64().is_some_and(|number| Some(number) == value.as_f64());
    let listed = node.keywords.get("enum").and_then(Value::as_array).is_none_or(|values| values.iter().any(same));
    !node.never && typed && listed && node.keywords.get("const").is_none_or(same)
}

/// Each member or item of the value that the node has a schema for.
fn parts<'a>(node: &Node, value: &'a Value) -> Vec<(String, usize, &'a Value)> {
    match value {
        Value::Object(fields) => {
            let patterns =
                if let Some(Children::Named(patterns)) = node.child("patternProperties") { &patterns[..] } else { &[] };
            let schema = |key: &String| {
                let matching =
                    || patterns.iter().find(|(pattern, _)| regex::Regex::new(pattern).is_ok_and(|r| r.is_match(key)));
                let named = node.properties().iter().find(|property| property.0 == *key).or_else(matching);
                named.map(|named| named.1).or(node.list("additionalProperties").pop())
            };
            fields.iter().filter_map(|(key, field)| Some((key.clone(), schema(key)?, field))).collect()
        }
        Value::Array(items) => {
            let (first, rest) = match node.child("items") {
                Some(Children::List(first)) => (first.clone(), node.list("additionalItems").pop()),
                _ => (node.list("prefixItems"), node.list("items").pop()),
            };
            let schemas = first.into_iter().chain(rest.into_iter().cycle());
            items.iter().zip(schemas).enumerate().map(|(index, (item, id))| (index.to_string(), id, item)).collect()
        }
        _ => Vec::new(),
    }
}
