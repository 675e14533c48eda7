//! JSON Schemas, read into a form whose every part knows where it came from.
//!
//! llguidance compiles whatever holds no quote. The parts that lead to a quote are written out as Lark rules.

mod binding;
mod blame;
mod cite;
mod lark;
mod read;
mod recursion;
mod references;

pub use cite::Citation;
pub(crate) use lark::Lark;

use crate::source::Source;
use binding::Binding;
use serde_json::{Map, Value, json};
use std::collections::HashMap;

pub(crate) type Sources = HashMap<String, Source>;

pub(crate) struct Schema {
    /// The root is the first.
    nodes: Vec<Node>,
}

#[derive(Clone, Default)]
struct Node {
    pointer: String,
    /// Nothing satisfies it.
    never: bool,
    /// Keywords whose values are not schemas.
    keywords: Map<String, Value>,
    children: Vec<(&'static str, Children)>,
    reference: Option<usize>,
    binding: Option<Binding>,
}

#[derive(Clone)]
enum Children {
    One(usize),
    List(Vec<usize>),
    Named(Vec<(String, usize)>),
}

impl Children {
    fn ids(&self) -> Vec<usize> {
        match self {
            Self::One(id) => vec![*id],
            Self::List(ids) => ids.clone(),
            Self::Named(named) => named.iter().map(|pair| pair.1).collect(),
        }
    }
}

impl Node {
    fn child(&self, keyword: &str) -> Option<&Children> {
        self.children.iter().find(|child| child.0 == keyword).map(|child| &child.1)
    }

    fn list(&self, keyword: &str) -> Vec<usize> {
        self.child(keyword).map(Children::ids).unwrap_or_default()
    }

    fn properties(&self) -> &[(String, usize)] {
        if let Some(Children::Named(properties)) = self.child("properties") { properties } else { &[] }
    }

    fn required(&self) -> impl Iterator<Item = &str> {
        self.keywords.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    fn count(&self, keyword: &str) -> Option<u64> {
        self.keywords.get(keyword)?.as_u64()
    }

    fn allows(&self, kind: &str) -> bool {
        self.keywords.get("type").is_none_or(|types| names(types).any(|name| name == kind))
    }

    fn successors(&self) -> impl Iterator<Item = usize> {
        self.children.iter().flat_map(|child| child.1.ids()).chain(self.reference)
    }
}

impl Schema {
    /// A node as a schema of its own for llguidance, with the definitions that it needs.
    fn standalone(&self, node: &Node) -> Value {
        let (mut wanted, mut definitions) = (Vec::new(), Map::new());
        let mut schema = json!({"allOf": [self.write(node, &mut wanted)]});
        while let Some(id) = wanted.pop() {
            if !definitions.contains_key(&id.to_string()) {
                definitions.insert(id.to_string(), self.write(&self.nodes[id], &mut wanted));
            }
        }
        schema["$defs"] = definitions.into();
        // With its white space fixed, a model cannot pad for ever, and more of each output is forced.
        schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        schema
    }

    fn write(&self, node: &Node, wanted: &mut Vec<usize>) -> Value {
        if node.never {
            return false.into();
        }
        let mut schema = node.keywords.clone();
        for (keyword, children) in &node.children {
            let mut write = |id: &usize| self.write(&self.nodes[*id], wanted);
            let value = match children {
                Children::One(id) => write(id),
                Children::List(ids) => ids.iter().map(write).collect(),
                Children::Named(named) => named.iter().map(|(name, id)| (name.clone(), write(id))).collect(),
            };
            schema.insert((*keyword).into(), value);
        }
        if let Some(id) = node.reference {
            schema.insert("$ref".into(), format!("#/$defs/{id}").into());
            wanted.push(id);
        }
        schema.into()
    }
}

/// The strings of a value that is one string or a list of them.
fn names(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}

fn join(pointer: &str, key: impl ToString) -> String {
    format!("{pointer}/{}", key.to_string().replace('~', "~0").replace('/', "~1"))
}

fn unenforceable(pointer: &str, keyword: &str, reason: &str) -> crate::TextError {
    crate::TextError::Invalid(format!("`{keyword}` at {} cannot be enforced: {reason}", join(pointer, keyword)))
}
