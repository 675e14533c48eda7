//! Reads a schema's text, and refuses every keyword that would not be enforced.

use super::{
    Binding, CONDITIONS, Children, Node, Obstacle, Schema, Sources, binding, bound_node::Context, formats, join, names,
    references::References, unenforceable,
};
use crate::{JsonShape, Result, json::MAX_JSON_DEPTH, parse_json, refuse};
use serde_json::{Map, Value, json};
use std::collections::HashMap;

const PLAIN: [&str; 17] = [
    "type",
    "format",
    "const",
    "enum",
    "required",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "minLength",
    "maxLength",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];
const CHOICES: [&str; 3] = ["anyOf", "oneOf", "allOf"];
const NAMED: [&str; 2] = ["properties", "patternProperties"];
const NESTED: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
const DEPENDENT: [&str; 3] = ["dependencies", "dependentRequired", "dependentSchemas"];
const UNSUPPORTED: [&str; 9] = [
    "contains",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "divisibleBy",
    "disallow",
    "extends",
    "x-guidance",
];

const MAX_NODES: usize = 100_000;
/// Any optional property may come next, so the time for a token mask grows with their number.
const MAX_OPTIONAL_PROPERTIES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Answer,
    ToolArguments,
}

struct Reader<'a> {
    references: References<'a>,
    sources: &'a Sources,
    max_depth: usize,
    nodes: Vec<Node>,
    read: HashMap<(String, Context), usize>,
    /// The nodes being read, outermost first.
    open: Vec<usize>,
}

impl Schema {
    pub fn read(text: &str, purpose: Purpose, sources: &Sources, max_depth: usize) -> Result<Self> {
        if JsonShape::of(text.as_bytes()).depth > MAX_JSON_DEPTH {
            refuse!("the schema's JSON nests over {MAX_JSON_DEPTH} levels, and `limits.schema_depth` is {max_depth}");
        }
        let mut root = match parse_json(text.as_bytes()) {
            Ok(root) => root,
            Err(error) => refuse!("the schema is not JSON: {error}"),
        };
        if purpose == Purpose::ToolArguments && declares_no_arguments(&root) {
            root = json!({"type": "object", "additionalProperties": false});
        }
        let references = References::new(&root);
        let mut reader =
            Reader { references, sources, max_depth, nodes: Vec::new(), read: HashMap::new(), open: Vec::new() };
        reader.node(&root, String::new(), Context::default(), 1)?;
        let mut schema = Self { nodes: reader.nodes };
        schema.rewrite();
        schema.prune_branches()?;
        schema.check_sets()?;
        schema.cut_endless_parts()?;
        Ok(schema)
    }
}

impl Reader<'_> {
    fn node(&mut self, schema: &Value, pointer: String, context: Context, depth: usize) -> Result<usize> {
        let id = self.nodes.len();
        let key = (pointer.clone(), context.clone());
        if let Some(&id) = self.read.get(&key) {
            return Ok(id);
        }
        let is_scalar = schema.is_boolean()
            || (schema.get("type").is_some()
                && !names(&schema["type"]).any(|name| name == "object" || name == "array"));
        if depth - usize::from(is_scalar) > self.max_depth || self.open.len() > 3 * self.max_depth {
            refuse!(
                "the schema nests {} levels at {pointer}, and `limits.schema_depth` is {}",
                depth.max(self.open.len()),
                self.max_depth
            );
        }
        if id >= MAX_NODES {
            refuse!("the schema unfolds to more than {MAX_NODES} parts");
        }
        self.read.insert(key, id);
        self.nodes.push(Node::default());
        self.open.push(id);
        self.nodes[id] = match schema {
            Value::Bool(allowed) => Node { pointer, never: !allowed, ..Node::default() },
            Value::Object(fields) => self.object(fields, pointer, context, depth)?,
            _ => refuse!("the schema at `{pointer}` is neither an object nor a boolean"),
        };
        self.open.pop();
        Ok(id)
    }

    fn object(
        &mut self,
        fields: &Map<String, Value>,
        pointer: String,
        mut context: Context,
        depth: usize,
    ) -> Result<Node> {
        let (keywords, obstacle) = plain_keywords(fields, &pointer)?;
        let mut node = Node { keywords, obstacle, pointer, ..Node::default() };
        context.binding = Binding::declared(fields, &node.pointer, self.sources)?.or(context.binding);
        let has = |keyword: &&&str| fields.contains_key(**keyword);
        let choices = CHOICES.iter().chain(&["$ref"]).filter(has).count();
        let structured =
            NAMED.iter().chain(&NESTED).chain(&["required", "minProperties", "enum", "const"]).any(|k| has(&k));
        let joined = fields.get("allOf").and_then(Value::as_array).is_some_and(|parts| parts.len() > 1);
        context.merged |=
            joined || CONDITIONS.iter().any(|keyword| has(&keyword)) || choices + usize::from(structured) > 1;
        let branches = ["anyOf", "oneOf"].iter().filter_map(|keyword| fields.get(*keyword)?.as_array()).flatten();
        context.nullable |= branches.flat_map(|branch| names(&branch["type"])).any(|name| name == "null");

        let inner = Context { merged: context.merged, ..Context::default() };
        let cases = ["then", "else"].into_iter().filter(|_| fields.contains_key("if"));
        let conditions = CONDITIONS.into_iter().chain(cases).chain(["propertyNames"]);
        for keyword in NAMED.into_iter().chain(NESTED).chain(CHOICES).chain(conditions) {
            let Some(value) = fields.get(keyword) else { continue };
            let (context, depth) = if CHOICES.contains(&keyword) { (&context, depth) } else { (&inner, depth + 1) };
            let children = self.children(keyword, value, &node.pointer, context, depth)?;
            node.children.push((keyword, children));
        }
        if let Some(reference) = fields.get("$ref") {
            let target = reference.as_str().and_then(|reference| self.references.resolve(reference, &node.pointer));
            let (pointer, target) =
                target.ok_or_else(|| unenforceable(&node.pointer, "$ref", "it points to nothing in this schema"))?;
            node.reference = Some(self.node(target, pointer, context.clone(), depth)?);
        }
        if choices == 0 {
            Binding::apply(&mut node, &context, self.sources)?;
        }
        node.unique =
            fields.get("uniqueItems") == Some(&true.into()) && node.count("maxItems").is_none_or(|most| most > 1);
        if node.properties().len().saturating_sub(node.required().count()) > MAX_OPTIONAL_PROPERTIES {
            let reason = format!("an object may have {MAX_OPTIONAL_PROPERTIES} optional properties");
            return Err(unenforceable(&node.pointer, "properties", &reason));
        }
        node.closable = !context.merged && declares_its_properties(&node);
        Ok(node)
    }

    fn children(
        &mut self,
        keyword: &str,
        value: &Value,
        pointer: &str,
        context: &Context,
        depth: usize,
    ) -> Result<Children> {
        let at = join(pointer, keyword);
        let mut read = |schema: &Value, pointer| -> Result<usize> {
            let id = self.node(schema, pointer, context.clone(), depth)?;
            if self.open.contains(&id) {
                self.nodes.push(Node { reference: Some(id), ..Node::default() });
                return Ok(self.nodes.len() - 1);
            }
            Ok(id)
        };
        Ok(
            match (
                value,
                NAMED.contains(&keyword) || DEPENDENT.contains(&keyword),
                CHOICES.contains(&keyword) || keyword == "prefixItems",
            ) {
                (Value::Object(named), true, _) => {
                    let named = named.iter().map(|(name, schema)| {
                        let required =
                            (schema.is_array() && DEPENDENT.contains(&keyword)).then(|| json!({"required": schema}));
                        Ok((name.clone(), read(required.as_ref().unwrap_or(schema), join(&at, name))?))
                    });
                    Children::Named(named.collect::<Result<_>>()?)
                }
                (Value::Array(items), false, list) if list || keyword == "items" => Children::List(
                    items.iter().enumerate().map(|(i, schema)| read(schema, join(&at, i))).collect::<Result<_>>()?,
                ),
                (_, false, false) => Children::One(read(value, at)?),
                _ => return Err(unenforceable(pointer, keyword, "its value is of the wrong type")),
            },
        )
    }
}

/// Whether the schema has empty `properties` and nothing else, which is how clients describe a function without
/// parameters.
fn declares_no_arguments(schema: &Value) -> bool {
    let others =
        ["additionalProperties", "patternProperties", "propertyNames", "minProperties", "$ref", "enum", "const"];
    schema["properties"] == json!({})
        && names(&schema["required"]).next().is_none()
        && others.iter().chain(&CHOICES).chain(&CONDITIONS).all(|keyword| schema[keyword].is_null())
}

/// Whether the node declares some properties, and nothing in it asks for others.
fn declares_its_properties(node: &Node) -> bool {
    let open = node.child("additionalProperties").or(node.child("patternProperties")).is_some();
    let bounded = ["minProperties", "enum", "const"].iter().any(|keyword| node.keywords.contains_key(*keyword));
    !(open || bounded || node.properties().is_empty()) && node.required().all(|name| node.property(name).is_some())
}

/// Whether the keyword has a number that llguidance, which holds each as a double, might change.
fn is_inexact(keyword: &str, value: &Value) -> bool {
    /// A bound this far out is a type's, such as a 64-bit integer's, and not a value that a caller needs exactly.
    const UNREACHED: f64 = 1e18;
    fn has_large_number(value: &Value) -> bool {
        match value {
            Value::Number(number) => number.as_i64().map_or_else(
                || number.as_f64().is_some_and(|float| float.abs() > (1u64 << 53) as f64),
                |integer| integer.unsigned_abs() > 1 << 53,
            ),
            Value::Array(items) => items.iter().any(has_large_number),
            Value::Object(fields) => fields.values().any(has_large_number),
            _ => false,
        }
    }
    match (keyword, value.as_f64()) {
        ("maximum" | "exclusiveMaximum", Some(bound)) if bound >= UNREACHED => false,
        ("minimum" | "exclusiveMinimum", Some(bound)) if bound <= -UNREACHED => false,
        ("const" | "enum" | "multipleOf" | "maximum" | "exclusiveMaximum" | "minimum" | "exclusiveMinimum", _) => {
            has_large_number(value)
        }
        _ => false,
    }
}

/// The keywords that hold no subschema and can be enforced, and an obstacle if there is one that cannot.
fn plain_keywords(fields: &Map<String, Value>, pointer: &str) -> Result<(Map<String, Value>, Option<Obstacle>)> {
    let mut keywords = Map::new();
    let mut obstacle = None;
    for (keyword, value) in fields {
        match (keyword.as_str(), value) {
            ("unevaluatedItems" | "unevaluatedProperties", Value::Bool(true)) => {}
            (keyword, _) if UNSUPPORTED.contains(&keyword) => {
                obstacle = Some(Obstacle::new(keyword, "it is not supported"));
            }
            ("format", Value::String(format)) if formats::UNSUPPORTED.contains(&format.as_str()) => {
                obstacle = Some(Obstacle::new(keyword, "this format is not supported"));
            }
            ("pattern", Value::String(pattern)) if formats::is_irregular(pattern) => {
                obstacle = Some(Obstacle::new(keyword, "look-around and back-references are not supported"));
            }
            ("format", format) if !format.as_str().is_some_and(formats::is_known) => {}
            ("description", Value::String(text)) if binding::was_moved_into(text) => {
                let reason =
                    "a client has moved a binding into it, as Anthropic's `parse` does; send the schema unchanged";
                return Err(unenforceable(pointer, keyword, reason));
            }
            (keyword, _) if binding::is_misspelt(keyword) => {
                return Err(unenforceable(
                    pointer,
                    keyword,
                    "did you mean `x-quote-from`, `x-quote-unit`, `x-number-from` or `x-number-unit`?",
                ));
            }
            (keyword, value) if PLAIN.contains(&keyword) && is_inexact(keyword, value) => {
                obstacle = Some(Obstacle::new(keyword, "a number past 2^53 would be rounded; make the value a string"));
            }
            // llguidance cannot negate the least 64-bit integer.
            ("minimum", least) if *least == i64::MIN => drop(keywords.insert(keyword.into(), (-9e18).into())),
            (keyword, _) if PLAIN.contains(&keyword) => drop(keywords.insert(keyword.into(), value.clone())),
            _ => {}
        }
    }
    Ok((keywords, obstacle))
}
