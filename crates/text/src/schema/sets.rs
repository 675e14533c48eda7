//! `uniqueItems`. No grammar can remember earlier items, so repeated ones are taken out of the finished output.

use super::{Children, Node, Schema, node::identity, unenforceable};
use crate::{Result, chat::to_json};
use serde_json::Value;
use std::collections::{HashMap, HashSet};

/// Where a value stands in the one around it.
#[derive(Eq, Hash, PartialEq)]
enum Place<'a> {
    Root,
    Item,
    Key(&'a str),
    AnyKey,
}

impl Schema {
    pub fn has_sets(&self) -> bool {
        self.nodes.iter().any(|node| node.unique)
    }

    /// Refuses `uniqueItems` where removing repeats could break another keyword, such as `minItems`.
    pub(super) fn check_sets(&self) -> Result<()> {
        let Some(first) = self.nodes.iter().find(|node| node.unique) else { return Ok(()) };
        let counted = |node: &Node| {
            let tuple = matches!(node.child("prefixItems").or(node.child("items")), Some(Children::List(_)));
            tuple || node.count("minItems") > Some(1)
        };
        let [sets, fixed] = [|node: &Node| node.unique, counted].map(|test| self.places(test));
        let is_key = |place: &Place| matches!(place, Place::Key(_) | Place::AnyKey);
        let clash = sets.iter().filter(|(place, _)| {
            fixed.contains_key(place)
                || (is_key(place) && fixed.contains_key(&Place::AnyKey))
                || (**place == Place::AnyKey && fixed.keys().any(is_key))
        });
        let listed = self.nodes.iter().filter_map(Node::listed).flatten().any(repeats_an_item);
        match clash.map(|set| *set.1).min().map(|id| &self.nodes[id]).or(listed.then_some(first)) {
            Some(set) => {
                Err(unenforceable(&set.pointer, "uniqueItems", "it cannot go with a tuple, or `minItems` over 1"))
            }
            None => Ok(()),
        }
    }

    /// The places at which a node that passes the test can hold, each with one such node.
    fn places(&self, test: fn(&Node) -> bool) -> HashMap<Place<'_>, usize> {
        let found = self.leading_to(test, |node| node.peers().collect());
        let mut edges = vec![(Place::Root, 0)];
        for node in &self.nodes {
            edges.extend(node.properties().iter().map(|(key, id)| (Place::Key(key), *id)));
            let ids = |keywords: &[&str]| keywords.iter().flat_map(|keyword| node.list(keyword)).collect::<Vec<_>>();
            edges.extend(ids(&["patternProperties", "additionalProperties"]).into_iter().map(|id| (Place::AnyKey, id)));
            edges.extend(ids(&["items", "prefixItems", "additionalItems"]).into_iter().map(|id| (Place::Item, id)));
        }
        edges.into_iter().filter_map(|(place, id)| Some((place, *found.get(&id)?))).collect()
    }

    /// Removes repeated items from the output's `uniqueItems` arrays. An output with none is returned as written.
    pub fn settle(&self, output: &str) -> Result<String, serde_json::Error> {
        if !self.has_sets() {
            return Ok(output.into());
        }
        let written = serde_json::from_str(output)?;
        let settled = self.without_repeats(vec![0], &written);
        Ok(if settled == written { output.into() } else { to_json(&settled) })
    }

    fn without_repeats(&self, mut open: Vec<usize>, value: &Value) -> Value {
        let mut seen = HashSet::new();
        let mut is_set = false;
        let mut inner = HashMap::<_, Vec<_>>::new();
        while let Some(id) = open.pop() {
            let node = &self.nodes[id];
            if seen.insert(id) && node.fits(value) {
                is_set |= node.unique;
                open.extend(node.peers());
                node.parts(value).into_iter().for_each(|(key, id, _)| inner.entry(key).or_default().push(id));
            }
        }
        let mut settle = |key: &str, part| self.without_repeats(inner.remove(key).unwrap_or_default(), part);
        match value {
            Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), settle(key, field))).collect(),
            Value::Array(items) => {
                let items = items.iter().enumerate().map(|(i, item)| settle(&i.to_string(), item));
                let mut kept = HashSet::new();
                items.filter(|item| !is_set || kept.insert(identity(item))).collect()
            }
            scalar => scalar.clone(),
        }
    }
}

fn repeats_an_item(value: &Value) -> bool {
    match value {
        Value::Array(items) => {
            items.iter().map(identity).collect::<HashSet<_>>().len() < items.len() || items.iter().any(repeats_an_item)
        }
        Value::Object(fields) => fields.values().any(repeats_an_item),
        _ => false,
    }
}
