//! One part of a schema.

use super::{Binding, CONDITIONS, names};
use serde_json::{Map, Value};

#[derive(Clone, Default)]
pub struct Node {
    pub pointer: String,
    /// Nothing satisfies it.
    pub never: bool,
    /// Keywords whose values are not schemas.
    pub keywords: Map<String, Value>,
    pub children: Vec<(&'static str, Children)>,
    pub reference: Option<usize>,
    pub binding: Option<Binding>,
    pub obstacle: Option<Obstacle>,
    /// It has `uniqueItems`.
    pub unique: bool,
    /// Whether the node is generated as an object with only its declared properties, so that a model cannot invent keys
    /// without end.
    pub closable: bool,
    /// Whether the node was synthesised to restate a keyword, and so is not in the schema's text.
    pub made: bool,
}

#[derive(Clone)]
pub enum Children {
    One(usize),
    List(Vec<usize>),
    Named(Vec<(String, usize)>),
}

impl Children {
    pub fn ids(&self) -> Vec<usize> {
        match self {
            Self::One(id) => vec![*id],
            Self::List(ids) => ids.clone(),
            Self::Named(named) => named.iter().map(|pair| pair.1).collect(),
        }
    }
}

impl Node {
    pub fn child(&self, keyword: &str) -> Option<&Children> {
        self.children.iter().find(|child| child.0 == keyword).map(|child| &child.1)
    }

    pub fn take_child(&mut self, keyword: &str) -> Option<usize> {
        self.children.extract_if(.., |child| child.0 == keyword).next()?.1.ids().pop()
    }

    pub fn list(&self, keyword: &str) -> Vec<usize> {
        self.child(keyword).map(Children::ids).unwrap_or_default()
    }

    fn named(&self, keyword: &str) -> &[(String, usize)] {
        if let Some(Children::Named(named)) = self.child(keyword) { named } else { &[] }
    }

    pub fn properties(&self) -> &[(String, usize)] {
        self.named("properties")
    }

    pub fn property(&self, key: &str) -> Option<usize> {
        self.properties().iter().find(|property| property.0 == key).map(|property| property.1)
    }

    pub fn required(&self) -> impl Iterator<Item = &str> {
        self.keywords.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    /// The values of its `const` or `enum`.
    pub fn listed(&self) -> Option<&[Value]> {
        let values = || self.keywords.get("enum")?.as_array().map(Vec::as_slice);
        self.keywords.get("const").map(std::slice::from_ref).or_else(values)
    }

    pub fn count(&self, keyword: &str) -> Option<u64> {
        self.keywords.get(keyword)?.as_u64()
    }

    pub fn allows(&self, kind: &str) -> bool {
        self.keywords.get("type").is_none_or(|types| names(types).any(|name| name == kind))
    }

    pub fn successors(&self) -> impl Iterator<Item = usize> {
        self.children.iter().flat_map(|child| child.1.ids()).chain(self.reference)
    }

    /// The nodes that must all hold for this one's value.
    pub fn conjuncts(&self) -> impl Iterator<Item = usize> {
        ["allOf"].iter().chain(&CONDITIONS).flat_map(|keyword| self.list(keyword)).chain(self.reference)
    }

    /// The node's conjuncts, and its `anyOf` and `oneOf` branches: all the nodes that describe the same value.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        self.conjuncts().chain(self.list("anyOf")).chain(self.list("oneOf"))
    }

    /// A shallow check, which is `false` only where the value clearly does not match this node.
    pub fn fits(&self, value: &Value) -> bool {
        let typed = match value {
            Value::Null => self.allows("null"),
            Value::Bool(_) => self.allows("boolean"),
            Value::Number(_) => self.allows("number") || self.allows("integer"),
            Value::String(_) => self.allows("string"),
            Value::Array(_) => self.allows("array"),
            Value::Object(fields) => self.allows("object") && self.required().all(|name| fields.contains_key(name)),
        };
        let same = |listed: &Value| match listed {
            Value::Array(_) | Value::Object(_) => identity(listed) == identity(value),
            _ => listed == value || listed.as_f64().is_some_and(|number| Some(number) == value.as_f64()),
        };
        !self.never && typed && self.listed().is_none_or(|values| values.iter().any(same))
    }

    /// Each member or item of the value, once with each schema that this node has for it.
    pub fn parts<'a>(&self, value: &'a Value) -> Vec<(String, usize, &'a Value)> {
        match value {
            Value::Object(fields) => {
                let patterns = self.named("patternProperties").iter();
                let patterns: Vec<_> =
                    patterns.filter_map(|(pattern, id)| Some((regex::Regex::new(pattern).ok()?, *id))).collect();
                let parts = fields.iter().flat_map(|(key, field)| {
                    let matching = patterns.iter().filter(|pattern| pattern.0.is_match(key)).map(|pattern| pattern.1);
                    let ids: Vec<_> = self.property(key).into_iter().chain(matching).collect();
                    let ids = if ids.is_empty() { self.list("additionalProperties") } else { ids };
                    ids.into_iter().map(move |id| (key.clone(), id, field))
                });
                parts.collect()
            }
            Value::Array(items) => {
                let (first, rest) = match self.child("items") {
                    Some(Children::List(first)) => (first.clone(), self.list("additionalItems").pop()),
                    _ => (self.list("prefixItems"), self.list("items").pop()),
                };
                let schemas = first.into_iter().chain(rest.into_iter().cycle());
                items.iter().zip(schemas).enumerate().map(|(index, (item, id))| (index.to_string(), id, item)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// Why a node cannot be enforced.
#[derive(Clone)]
pub struct Obstacle {
    pub keyword: String,
    pub reason: &'static str,
}

impl Obstacle {
    pub fn new(keyword: &str, reason: &'static str) -> Self {
        Self { keyword: keyword.into(), reason }
    }
}

/// A canonical key for a value. Values that JSON Schema takes as equal, such as 1 and 1.0, get the same key.
pub(super) fn identity(value: &Value) -> String {
    match value {
        Value::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() => format!("{}", float + 0.0),
            _ => number.to_string(),
        },
        Value::Array(items) => format!("[{}]", items.iter().map(identity).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().map(|(key, field)| format!("{key:?}:{}", identity(field))).collect();
            fields.sort();
            format!("{{{}}}", fields.join(","))
        }
        other => other.to_string(),
    }
}
