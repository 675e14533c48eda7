//! Finds the keyword that keeps a schema from compiling, since the compiler does not say where it failed.

use super::{Node, Schema, unenforceable};
use crate::{Result, TextError};
use serde_json::Value;
use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

/// The time limit of the search, which compiles parts of the schema repeatedly. After it, the node reached so far is
/// blamed.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Schema {
    /// Checks the schema, its open quotes aside, with `compile`, which gives the compiler's complaint.
    pub fn check(&self, compile: impl Fn(Value) -> Option<String>) -> Result<()> {
        let complaint = |node: &Node| compile(self.standalone(node));
        let Some(mut reason) = complaint(&self.nodes[0]) else { return Ok(()) };
        let mut node = &self.nodes[0];
        let mut visited = HashSet::from([0]);
        let start = Instant::now();
        // An unsatisfiable part is harmless where it is optional, so the search descends only into the same kind of
        // error.
        let same = |a: &str, b: &str| a.contains("nsatisfiable") == b.contains("nsatisfiable");
        loop {
            let mut inner =
                node.successors().filter(|&id| !self.nodes[id].never && !self.nodes[id].made && visited.insert(id));
            let failing = inner.find_map(|id| {
                let found = (start.elapsed() < TIMEOUT).then(|| complaint(&self.nodes[id]))??;
                same(&found, &reason).then_some((id, found))
            });
            match failing {
                Some((id, found)) => (node, reason) = (&self.nodes[id], found),
                None => break,
            }
        }
        let keywords = node.keywords.keys().map(String::as_str).chain(node.children.iter().map(|child| child.0));
        let mut keywords: Vec<_> = keywords.chain(node.reference.map(|_| "$ref")).collect();
        keywords.sort_by_key(|keyword| (!reason.contains(keyword), *keyword == "type"));
        let culprit = keywords.iter().find(|&&keyword| {
            let mut without = node.clone();
            without.keywords.remove(keyword);
            without.children.retain(|child| child.0 != keyword);
            without.reference.take_if(|_| keyword == "$ref");
            start.elapsed() < 2 * TIMEOUT && complaint(&without).is_none()
        });
        Err(match (culprit.or(keywords.first()), &node.binding) {
            (_, Some(binding)) if reason.contains("nsatisfiable") => {
                binding.refusal("no value in its source meets the schema")
            }
            (Some(keyword), _) => unenforceable(&node.pointer, keyword, &reason),
            (None, _) => TextError::Invalid("nothing satisfies the schema".into()),
        })
    }
}
