//! Finds what a `$ref` points to. Nothing is ever fetched.

use super::join;
use serde_json::Value;
use std::collections::HashMap;

pub struct References<'a> {
    root: &'a Value,
    /// The pointer of each `$id`, and of each anchor as `#name`.
    named: HashMap<String, String>,
    /// The pointers of the subschemas that have an `$id`, and so begin a document of their own.
    documents: Vec<String>,
}

impl<'a> References<'a> {
    pub fn new(root: &'a Value) -> Self {
        let mut this = Self { root, named: HashMap::new(), documents: Vec::new() };
        this.collect(root, String::new());
        this
    }

    fn collect(&mut self, value: &Value, pointer: String) {
        if let Some(anchor) = value["$anchor"].as_str() {
            self.named.insert(format!("#{anchor}"), pointer.clone());
        }
        if let Some(id) = value["$id"].as_str().or(value["id"].as_str()).map(|id| id.trim_end_matches('#')) {
            self.named.entry(id.into()).or_insert(pointer.clone());
            self.documents.extend((!id.starts_with('#')).then(|| pointer.clone()));
        }
        match value {
            Value::Object(fields) => fields.iter().for_each(|(key, field)| self.collect(field, join(&pointer, key))),
            Value::Array(items) => items.iter().enumerate().for_each(|(i, item)| self.collect(item, join(&pointer, i))),
            _ => {}
        }
    }

    /// The pointer and value that `reference` means where it stands at `from`.
    pub fn resolve(&self, reference: &str, from: &str) -> Option<(String, &'a Value)> {
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
        let find = |pointer: String| Some((pointer.clone(), self.root.pointer(&pointer)?));
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return find(self.named.get(&format!("#{fragment}"))?.clone());
        }
        if document.is_empty() {
            let enclosing = self.documents.iter().filter(|base| format!("{from}/").starts_with(&format!("{base}/")));
            return enclosing
                .rev()
                .find_map(|base| find(format!("{base}{fragment}")))
                .or_else(|| find(fragment.into()));
        }
        let relative =
            || self.named.iter().filter(|(id, _)| id.ends_with(&format!("/{document}"))).map(|named| named.1).min();
        find(format!("{}{fragment}", self.named.get(document).or_else(relative)?))
    }
}
