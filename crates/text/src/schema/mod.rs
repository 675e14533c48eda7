//! JSON Schemas, read into a form whose every part knows where it came from.
//!
//! llguidance compiles whatever holds no quote. The parts that lead to a quote are written out as Lark rules.

mod binding;
mod blame;
mod bound_node;
mod cite;
mod exclusion;
mod formats;
mod lark;
mod negation;
mod node;
mod pruning;
mod read;
mod recursion;
mod references;
mod rewrite;
mod sets;

pub use cite::{Citation, Said};
pub(crate) use lark::Lark;
pub(crate) use read::Purpose;

use crate::source::Source;
use binding::Binding;
use node::Obstacle;
use node::{Children, Node};
use serde_json::{Map, Value, json};
use std::collections::HashMap;

const TYPES: [&str; 6] = ["null", "boolean", "number", "string", "array", "object"];
/// Keywords that are restated as one more schema for the same value.
const CONDITIONS: [&str; 5] = ["not", "if", "dependencies", "dependentRequired", "dependentSchemas"];

pub(crate) type Sources = HashMap<String, std::sync::Arc<Source>>;

pub(crate) struct Schema {
    /// The schema's nodes, with the root first.
    nodes: Vec<Node>,
}

impl Schema {
    /// Maps each node from which `edges` reach a node that passes `test` to that node.
    fn leading_to(&self, test: fn(&Node) -> bool, edges: fn(&Node) -> Vec<usize>) -> HashMap<usize, usize> {
        let mut parents = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            edges(node).into_iter().for_each(|child| parents[child].push(id));
        }
        let mut open: Vec<_> = (0..self.nodes.len()).filter(|&id| test(&self.nodes[id])).map(|id| (id, id)).collect();
        let mut found = HashMap::new();
        while let Some((id, goal)) = open.pop() {
            found.entry(id).or_insert_with(|| {
                open.extend(parents[id].iter().map(|&parent| (parent, goal)));
                goal
            });
        }
        found
    }

    /// A node as a schema of its own for llguidance, with the definitions that it needs.
    fn standalone(&self, node: &Node) -> Value {
        let mut wanted = Vec::new();
        let mut definitions = Map::new();
        let mut schema = json!({"allOf": [self.write(node, 0, &mut wanted)]});
        while let Some(id) = wanted.pop() {
            if !definitions.contains_key(&id.to_string()) {
                definitions.insert(id.to_string(), self.write(&self.nodes[id], 0, &mut wanted));
            }
        }
        schema["$defs"] = definitions.into();
        // With its white space fixed, a model cannot pad for ever, and more of each output is forced.
        schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        schema
    }

    fn write(&self, node: &Node, depth: usize, wanted: &mut Vec<usize>) -> Value {
        /// Deeper parts become definitions, because llguidance reads JSON of at most 128 levels.
        const MAX_INLINE_DEPTH: usize = 24;
        if node.never {
            return false.into();
        }
        let mut schema = node.keywords.clone();
        let mut conjuncts = Vec::new();
        formats::translate(&mut schema);
        for (keyword, children) in &node.children {
            let mut write = |&id: &usize| {
                if depth < MAX_INLINE_DEPTH || self.nodes[id].children.is_empty() || self.nodes[id].never {
                    return self.write(&self.nodes[id], depth + 1, wanted);
                }
                wanted.push(id);
                json!({"$ref": format!("#/$defs/{id}")})
            };
            let value = match children {
                Children::One(id) => write(id),
                Children::List(ids) => ids.iter().map(write).collect(),
                Children::Named(named) => named.iter().map(|(name, id)| (name.clone(), write(id))).collect(),
            };
            match (*keyword, value) {
                ("allOf", Value::Array(parts)) => conjuncts.extend(parts),
                ("oneOf", branches) => conjuncts.push(json!({"anyOf": branches})),
                (keyword, condition) if CONDITIONS.contains(&keyword) => conjuncts.push(condition),
                // An empty schema constrains nothing, and beside a recursive reference llguidance would refuse it.
                ("additionalProperties", values) if values == json!({}) => {}
                (keyword, value) => drop(schema.insert(keyword.into(), value)),
            }
        }
        if !conjuncts.is_empty() {
            schema.insert("allOf".into(), conjuncts.into());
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
