//! Finds the parts of a schema that refer to themselves with no way out. A model that entered one could never finish.

use super::{Node, Schema, unenforceable};
use crate::Result;

impl Schema {
    /// Marks the endlessly recursive nodes as unsatisfiable, and refuses a schema that requires one.
    pub(super) fn cut_endless_parts(&mut self) -> Result<()> {
        let mut ends = vec![false; self.nodes.len()];
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (id, node) in self.nodes.iter().enumerate().rev() {
                if !ends[id] && self.can_end(node, &ends) {
                    ends[id] = true;
                    changed = true;
                }
            }
        }
        if !ends[0] {
            let culprit =
                self.nodes.iter().zip(&ends).find(|(node, ends)| !**ends && !node.made && node.reference.is_some());
            let reason = "it refers to itself with no way out, so nothing satisfies it";
            return Err(unenforceable(culprit.map_or("", |found| &found.0.pointer), "$ref", reason));
        }
        self.nodes.iter_mut().zip(ends).for_each(|(node, ends)| node.never |= !ends);
        Ok(())
    }

    /// Whether a value of this node can be finished. `ends` marks the nodes already known to be finishable.
    fn can_end(&self, node: &Node, ends: &[bool]) -> bool {
        let some_branch = |keyword| {
            let mut possible = node.list(keyword);
            possible.retain(|&id| !self.nodes[id].never);
            possible.is_empty() || possible.iter().any(|&id| ends[id])
        };
        let object = || {
            let mut endless = node.properties().iter().filter(|property| !ends[property.1]);
            !endless.any(|(name, _)| node.required().any(|required| required == name))
        };
        let array = || {
            let items = node.list("prefixItems").into_iter().chain(node.list("items"));
            items.take(node.count("minItems").unwrap_or(0) as usize).all(|id| ends[id])
        };
        let scalar = ["null", "boolean", "number", "integer", "string"].iter().any(|kind| node.allows(kind));
        let nested = [("object", &object as &dyn Fn() -> bool), ("array", &array)];
        let mut nested = nested.iter().filter(|kind| node.allows(kind.0)).peekable();
        node.conjuncts().all(|id| ends[id])
            && ["anyOf", "oneOf"].into_iter().all(some_branch)
            && (scalar || nested.peek().is_none() || nested.any(|kind| kind.1()))
    }
}
