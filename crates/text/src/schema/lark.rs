//! Writes schemas as Lark rules. Each piece of JSON punctuation is a lexeme of its own, because the lexer is greedy.

use super::{Node, Schema, binding::Binding, unenforceable};
use crate::{
    Result,
    matcher::MAX_QUOTES,
    refuse,
    source::{Bounds, QuoteUnit},
};
use serde_json::Value;
use std::collections::{HashMap, HashSet};

const MAX_BYTES: usize = 32 << 20;

/// A grammar being written.
#[derive(Default)]
pub struct Lark {
    pub text: String,
    /// The rule or terminal that has each body.
    names: HashMap<String, String>,
    schemas: usize,
    first_marker: u32,
    /// The sources, unit and bounds of each distinct quote, in the order of their markers.
    pub quotes: Vec<(Vec<String>, QuoteUnit, Bounds)>,
}

impl Lark {
    pub fn new(first_marker: u32) -> Self {
        Self { first_marker, ..Self::default() }
    }

    pub fn literal(text: &str) -> String {
        Value::from(text).to_string()
    }

    fn define(&mut self, prefix: &str, body: String) -> Result<String> {
        if self.text.len() > MAX_BYTES {
            refuse!("the schemas unfold to a grammar of more than {MAX_BYTES} bytes");
        }
        let name = format!("{prefix}{}", self.names.len());
        let entry = self.names.entry(body).or_insert_with_key(|body| {
            self.text += &format!("{name}: {body}\n");
            name
        });
        Ok(entry.clone())
    }

    /// Adds a schema's rules, and returns the name of its root rule.
    pub(crate) fn add(&mut self, schema: &Schema) -> Result<String> {
        self.schemas += 1;
        let quoting = schema.leading_to(|node| node.open_quote().is_some(), |node| node.successors().collect());
        Writer { quoting, lark: self, schema, written: HashSet::new() }.rule(0)
    }
}

struct Writer<'a> {
    lark: &'a mut Lark,
    schema: &'a Schema,
    quoting: HashMap<usize, usize>,
    written: HashSet<usize>,
}

impl Writer<'_> {
    fn rule(&mut self, id: usize) -> Result<String> {
        let node = &self.schema.nodes[id];
        if !self.quoting.contains_key(&id) {
            return self.lark.define("json", format!("%json {}", self.schema.standalone(node)));
        }
        if node.made {
            let quote = &self.schema.nodes[self.quoting[&id]].pointer;
            return Err(unenforceable(quote, "x-quote-from", "the branches of a `oneOf` around it may overlap"));
        }
        let name = format!("node{}_{id}", self.lark.schemas);
        if self.written.insert(id) {
            let body = self.body(node)?;
            self.lark.text += &format!("{name}: {body}\n");
        }
        Ok(name)
    }

    fn possible(&self, ids: Vec<usize>) -> Vec<usize> {
        ids.into_iter().filter(|&id| !self.schema.nodes[id].never).collect()
    }

    fn body(&mut self, node: &Node) -> Result<String> {
        let branches: Vec<_> =
            ["anyOf", "oneOf", "allOf"].iter().flat_map(|keyword| node.list(keyword)).chain(node.reference).collect();
        let (body, handled): (_, &[&str]) = if let Some(binding) = node.open_quote() {
            (self.quote(node, binding)?, &["type", "minLength", "maxLength"])
        } else if !branches.is_empty() {
            let rules = self.possible(branches).into_iter().map(|id| self.rule(id)).collect::<Result<Vec<_>>>()?;
            return refuse_others(node, &["anyOf", "oneOf", "allOf"]).map(|()| rules.join(" | "));
        } else if node.allows("array") && node.child("items").or(node.child("prefixItems")).is_some() {
            (self.array(node)?, &["type", "items", "prefixItems", "minItems", "maxItems"])
        } else if node.allows("object") {
            (self.object(node)?, &["type", "properties", "required", "additionalProperties"])
        } else {
            (String::new(), &[])
        };
        refuse_others(node, handled)?;
        Ok(if node.keywords.contains_key("type") && node.allows("null") { format!("{body} | \"null\"") } else { body })
    }

    fn quote(&mut self, node: &Node, binding: &Binding) -> Result<String> {
        let quotes = &mut self.lark.quotes;
        let quote = (binding.sources.clone(), binding.quote_unit, node.length_bounds());
        let index = quotes.iter().position(|known| *known == quote).unwrap_or(quotes.len());
        if index == MAX_QUOTES as usize {
            return Err(binding
                .refusal(&format!("a request may have {MAX_QUOTES} quotes that differ in sources, unit or lengths")));
        }
        quotes.extend((index == quotes.len()).then_some(quote));
        // With the spare marker as an alternative, the quote's marker is never forced, so llguidance looks no further
        // ahead than the quote's start.
        let [marker, spare] = [index as u32, MAX_QUOTES].map(|index| self.lark.first_marker + index);
        Ok(format!(r#""\"" <[{marker},{spare}]> "\"""#))
    }

    fn array(&mut self, node: &Node) -> Result<String> {
        let (first, rest) = match (node.list("prefixItems"), node.child("items")) {
            (_, Some(tuple @ super::Children::List(_))) => (tuple.ids(), None),
            (first, _) => (first, self.possible(node.list("items")).pop()),
        };
        let least = node.count("minItems").unwrap_or(0);
        let most = node.count("maxItems");
        let most = if rest.is_some() { most } else { most.or(Some(u64::MAX)).min(Some(first.len() as u64)) };
        if most.is_some_and(|most| most < least) {
            return Err(unenforceable(&node.pointer, "minItems", "beside a quote, every item needs a schema"));
        }
        let mut items = first.into_iter().chain(rest).map(|id| self.rule(id)).collect::<Result<Vec<_>>>()?;
        items.truncate(most.unwrap_or(u64::MAX) as usize);
        let mut tail = String::new();
        if let Some(last) = items.last().filter(|_| most != Some(items.len() as u64)) {
            let more = |count: u64| count.saturating_sub(items.len() as u64).to_string();
            tail = format!(r#"(", " {last}){{{},{}}}"#, more(least), most.map(more).unwrap_or_default());
        }
        for (index, item) in items.iter().enumerate().rev() {
            let body = format!("{} {item} {tail}", if index > 0 { r#"", ""# } else { "" });
            tail = self.lark.define("items", body)? + if (index as u64) < least { "" } else { "?" };
        }
        Ok(format!(r#""[" {tail} "]""#))
    }

    fn object(&mut self, node: &Node) -> Result<String> {
        let possible = |name| node.property(name).is_some_and(|id| !self.schema.nodes[id].never);
        if !node.required().all(possible) {
            return Err(unenforceable(
                &node.pointer,
                "required",
                "beside a quote, every required property must be declared, and allow some value",
            ));
        }
        if let ([], [values]) = (node.properties(), &node.list("additionalProperties")[..]) {
            let key = self
                .lark
                .define("json", r#"%json {"type": "string", "x-guidance": {"whitespace_flexible": false}}"#.into())?;
            let member = format!(r#"{key} ": " {}"#, self.rule(*values)?);
            return Ok(format!(r#""{{" ({member} (", " {member})*)? "}}""#));
        }
        // The rules for what may follow `{` and what may follow a member, built from the last property backwards.
        let mut opening = r#""}""#.to_owned();
        let mut following = r#""}""#.to_owned();
        for (name, id) in node.properties().iter().rev().filter(|property| !self.schema.nodes[property.1].never) {
            let member = format!(r#"{} ": " {} {following}"#, Lark::literal(&Lark::literal(name)), self.rule(*id)?);
            let optional = !node.required().any(|required| required == name);
            let or = |skipped: &str| if optional { format!(" | {skipped}") } else { String::new() };
            opening = self.lark.define("members", format!("{member}{}", or(&opening)))?;
            following = self.lark.define("members", format!(r#"", " {member}{}"#, or(&following)))?;
        }
        Ok(format!(r#""{{" {opening}"#))
    }
}

fn refuse_others(node: &Node, handled: &[&str]) -> Result<()> {
    let mut keywords = node.keywords.keys().map(String::as_str).chain(node.children.iter().map(|child| child.0));
    match keywords.find(|keyword| !handled.contains(keyword)) {
        Some(keyword) => Err(unenforceable(&node.pointer, keyword, "it is not supported on or around `x-quote-from`")),
        None => Ok(()),
    }
}
