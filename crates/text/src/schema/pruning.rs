//! Leaves out the branches of a union that cannot be enforced, where another remains. Whatever the others allow is
//! valid.

use super::{Node, Schema, unenforceable};
use crate::Result;

const UNIONS: [&str; 2] = ["anyOf", "oneOf"];

impl Schema {
    /// Prunes the branches that have an obstacle, and refuses the schema if one lies outside every branch that can be
    /// pruned.
    pub(super) fn prune_branches(&mut self) -> Result<()> {
        // For each node that cannot be enforced, the node whose obstacle is the cause.
        let mut culprits: Vec<_> =
            self.nodes.iter().enumerate().map(|(id, node)| node.obstacle.as_ref().map(|_| id)).collect();
        let mut changed = culprits.iter().any(Option::is_some);
        while std::mem::take(&mut changed) {
            for (id, node) in self.nodes.iter().enumerate().rev() {
                if culprits[id].is_none() {
                    culprits[id] = self.inherited_culprit(node, &culprits);
                    changed |= culprits[id].is_some();
                }
            }
        }
        if let Some(Node { pointer, obstacle: Some(obstacle), .. }) = culprits[0].map(|id| &self.nodes[id]) {
            return Err(unenforceable(pointer, &obstacle.keyword, obstacle.reason));
        }
        for (node, _) in self.nodes.iter_mut().zip(culprits).filter(|(_, culprit)| culprit.is_some()) {
            *node = Node { never: true, pointer: std::mem::take(&mut node.pointer), ..Node::default() };
        }
        Ok(())
    }

    fn inherited_culprit(&self, node: &Node, culprits: &[Option<usize>]) -> Option<usize> {
        // With only null left, an optional value would silently always be missing.
        let is_a_way_out = |&id: &usize| {
            let is_null =
                self.facets(id).iter().any(|node| node.keywords.get("type").is_some_and(|kind| kind == "null"));
            culprits[id].is_none() && !self.nodes[id].never && !is_null
        };
        let needed = node.children.iter().filter(|(keyword, children)| {
            node.made || !UNIONS.contains(keyword) || !children.ids().iter().any(is_a_way_out)
        });
        needed.flat_map(|(_, children)| children.ids()).chain(node.reference).find_map(|id| culprits[id])
    }
}
