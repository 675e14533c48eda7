//! Restates the keywords that llguidance lacks in those that it has.

use super::{CONDITIONS, Children, Node, Obstacle, Schema, exclusion::Prover, negation::Opposites, node::identity};
use serde_json::{Value, json};
use std::collections::HashSet;

const NO_OPPOSITE: &str = "a grammar cannot express what it rules out";
const TOO_MANY_BRANCHES: &str = "it has too many branches to prove that none overlap; use `anyOf`";

impl Schema {
    /// Afterwards a `oneOf` is any of its branches, and each of [`CONDITIONS`] is one more schema that must hold.
    pub(super) fn rewrite(&mut self) {
        let mut opposites = Opposites::new();
        let mut prover = Prover::new();
        let read = self.nodes.len();
        // Every node is restated from the schema as it was written, so none is replaced until all are done.
        let restated = (0..read).map(|id| {
            self.restate(self.nodes[id].clone(), &mut opposites, &mut prover)
                .unwrap_or_else(|obstacle| Node { obstacle: Some(obstacle), ..self.nodes[id].clone() })
        });
        let restated: Vec<_> = restated.collect();
        self.nodes.splice(..read, restated);
    }

    fn restate(&mut self, mut node: Node, opposites: &mut Opposites, prover: &mut Prover) -> Result<Node, Obstacle> {
        let [then, otherwise, names] = ["then", "else", "propertyNames"].map(|keyword| node.take_child(keyword));
        for (keyword, children) in &mut node.children {
            let refusal = |reason| Obstacle::new(keyword, reason);
            *children = match (*keyword, &*children) {
                ("oneOf", Children::List(branches)) => match self.exclusive(branches, opposites, prover) {
                    Some(branches) => Children::List(branches),
                    None if prover.is_spent() => return Err(refusal(TOO_MANY_BRANCHES)),
                    None => return Err(refusal("its branches may overlap")),
                },
                ("not", &Children::One(id)) => {
                    Children::One(self.opposite(id, opposites).ok_or_else(|| refusal(NO_OPPOSITE))?)
                }
                ("if", &Children::One(id)) => {
                    let opposite = self.opposite(id, opposites).ok_or_else(|| refusal(NO_OPPOSITE))?;
                    let cases = [(id, then), (opposite, otherwise)];
                    let cases = cases.map(|(test, rest)| self.all_of([test].into_iter().chain(rest).collect()));
                    Children::One(self.any_of(cases.into()))
                }
                (keyword, Children::Named(dependents)) if CONDITIONS.contains(&keyword) => {
                    let cases = dependents.iter().map(|(key, id)| {
                        let absent = self.without(key);
                        self.any_of(vec![absent, *id])
                    });
                    let cases = cases.collect();
                    Children::One(self.all_of(cases))
                }
                _ => continue,
            };
        }
        if let Some(names) = names {
            let reason = "it takes one of `enum`, `pattern` and lengths, no `x-quote-from`, and no declared properties beside it";
            self.name_properties(&mut node, names).ok_or_else(|| Obstacle::new("propertyNames", reason))?;
        }
        if node.closable {
            node.children.push(("additionalProperties", Children::One(self.any_of(Vec::new()))));
            node.keywords.entry("type").or_insert("object".into());
        }
        Ok(node)
    }

    /// Narrows each branch to the values that match no other branch.
    fn exclusive(&mut self, branches: &[usize], opposites: &mut Opposites, prover: &mut Prover) -> Option<Vec<usize>> {
        if self.list_distinct_values(branches) {
            return Some(branches.to_vec());
        }
        let narrowed = branches.iter().enumerate().map(|(index, &branch)| {
            // A branch that speaks only of properties is met by every value that is not an object.
            let facets = self.facets(branch);
            let typed = facets.iter().any(|node| node.closable || node.keywords.contains_key("type"));
            let own = match !typed && facets.iter().any(|node| node.keywords.contains_key("required")) {
                true => self.made(json!({"type": "object"}), [("allOf", Children::List(vec![branch]))]),
                false => branch,
            };
            let mut parts = vec![own];
            for (_, &other) in branches.iter().enumerate().filter(|other| other.0 != index) {
                if !prover.excludes(self, own, other, 0) {
                    parts.push(self.opposite(other, opposites).filter(|_| !prover.is_spent())?);
                }
            }
            Some(self.all_of(parts))
        });
        narrowed.collect()
    }

    /// Whether each branch lists its values, and no value is listed twice. This needs no proof for each pair.
    fn list_distinct_values(&self, branches: &[usize]) -> bool {
        let mut seen = HashSet::new();
        branches.iter().all(|&branch| {
            let listed = self.facets(branch).into_iter().filter(|node| node.binding.is_none()).find_map(Node::listed);
            listed.is_some_and(|values| values.iter().all(|value| seen.insert(identity(value))))
        })
    }

    fn name_properties(&mut self, node: &mut Node, mut names: usize) -> Option<()> {
        let plain = |node: &Node| {
            node.children.is_empty()
                && !node.never
                && node.obstacle.is_none()
                && node.open_quote().is_none()
                && node.allows("string")
        };
        if let Some(target) = self.nodes[names].reference.filter(|_| self.nodes[names].keywords.is_empty()) {
            names = plain(&self.nodes[names]).then_some(target)?;
        }
        let names = Some(self.nodes[names].clone()).filter(|names| plain(names) && names.reference.is_none())?;
        let mut keywords: Vec<_> = names.keywords.keys().map(String::as_str).filter(|key| *key != "type").collect();
        keywords.sort();
        let (keyword, keys): (_, Vec<String>) = match keywords[..] {
            [] => return Some(()),
            ["enum" | "const"] => {
                ("properties", names.listed()?.iter().filter_map(Value::as_str).map(Into::into).collect())
            }
            ["pattern"] => ("patternProperties", vec![names.keywords["pattern"].as_str()?.into()]),
            ["minLength" | "maxLength"] | ["maxLength", "minLength"] => {
                let most = names.count("maxLength").map_or(String::new(), |most| most.to_string());
                ("patternProperties", vec![format!("^(?s:.){{{},{most}}}$", names.count("minLength").unwrap_or(0))])
            }
            _ => return None,
        };
        if node.child("properties").or(node.child("patternProperties")).is_some() {
            return None;
        }
        let values = node.take_child("additionalProperties").unwrap_or_else(|| self.made(json!({}), []));
        node.children.push((keyword, Children::Named(keys.into_iter().map(|key| (key, values)).collect())));
        node.children.push(("additionalProperties", Children::One(self.any_of(Vec::new()))));
        Some(())
    }

    pub(super) fn made<const N: usize>(&mut self, keywords: Value, children: [(&'static str, Children); N]) -> usize {
        let keywords = if let Value::Object(keywords) = keywords { keywords } else { Default::default() };
        self.nodes.push(Node { keywords, children: children.into(), made: true, ..Node::default() });
        self.nodes.len() - 1
    }

    pub(super) fn all_of(&mut self, ids: Vec<usize>) -> usize {
        if let [only] = ids[..] { only } else { self.made(json!({}), [("allOf", Children::List(ids))]) }
    }

    /// A union of the nodes. With none, it is the schema that nothing satisfies.
    pub(super) fn any_of(&mut self, ids: Vec<usize>) -> usize {
        let never = ids.is_empty();
        let id = self.made(json!({}), [("anyOf", Children::List(ids))]);
        self.nodes[id].never = never;
        id
    }
}
