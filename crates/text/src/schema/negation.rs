//! Negates a schema: writes the one that holds exactly where it fails. Some keywords cannot be negated.

use super::{Children, Node, Schema, TYPES};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// Each numeric bound, and the keyword that negates it.
const BOUNDS: [[&str; 2]; 4] = [
    ["minimum", "exclusiveMaximum"],
    ["maximum", "exclusiveMinimum"],
    ["exclusiveMinimum", "maximum"],
    ["exclusiveMaximum", "minimum"],
];
/// A longer list of strings is not negated, because the pattern for all other strings grows quadratically.
const MAX_LISTED_BYTES: usize = 1024;

/// Each node's negation. It is `None` while being built, so a recursive node has none.
pub(super) type Opposites = HashMap<usize, Option<usize>>;

impl Schema {
    pub(super) fn opposite(&mut self, id: usize, known: &mut Opposites) -> Option<usize> {
        if let Some(&known) = known.get(&id) {
            return known;
        }
        known.insert(id, None);
        let ways = self.ways_to_fail(&self.nodes[id].clone(), known)?;
        let opposite = self.any_of(ways);
        known.insert(id, Some(opposite));
        Some(opposite)
    }

    fn ways_to_fail(&mut self, node: &Node, known: &mut Opposites) -> Option<Vec<usize>> {
        if node.binding.is_some() || node.unique || node.obstacle.is_some() {
            return None;
        }
        let mut ways = if node.never { vec![self.made(json!({}), [])] } else { Vec::new() };
        for (keyword, value) in &node.keywords {
            match keyword.as_str() {
                "type" if node.allows("integer") && !node.allows("number") => return None,
                "type" => ways.extend(self.of_types(|kind| !node.allows(kind))),
                "const" => ways.extend(self.unlisted(std::slice::from_ref(value))?),
                "enum" => ways.extend(self.unlisted(value.as_array()?)?),
                "required" => ways.extend(node.required().map(|key| self.without(key))),
                _ => {
                    let [_, opposite] = BOUNDS.iter().find(|bound| bound[0] == keyword && value.is_number())?;
                    ways.push(self.made(json!({"type": "number", *opposite: value}), []));
                }
            }
        }
        for (keyword, children) in &node.children {
            match (*keyword, children) {
                ("not", Children::One(id)) => ways.push(*id),
                ("properties", Children::Named(properties)) => {
                    for (key, id) in properties {
                        let wrong = Children::Named(vec![(key.clone(), self.opposite(*id, known)?)]);
                        ways.push(self.made(json!({"type": "object", "required": [key]}), [("properties", wrong)]));
                    }
                }
                ("allOf" | "anyOf", Children::List(ids)) => {
                    let opposites = ids.iter().map(|&id| self.opposite(id, known)).collect::<Option<_>>()?;
                    ways.push(if *keyword == "allOf" { self.any_of(opposites) } else { self.all_of(opposites) });
                }
                _ => return None,
            }
        }
        if let Some(target) = node.reference {
            let opposite = self.opposite(target, known)?;
            let id = self.made(json!({}), []);
            self.nodes[id].reference = Some(opposite);
            ways.push(id);
        }
        Some(ways)
    }

    /// An object that lacks the key.
    pub(super) fn without(&mut self, key: &str) -> usize {
        let absent = Children::Named(vec![(key.into(), self.any_of(Vec::new()))]);
        self.made(json!({"type": "object"}), [("properties", absent)])
    }

    fn of_types(&mut self, wanted: impl Fn(&str) -> bool) -> Option<usize> {
        let types: Vec<_> = TYPES.into_iter().filter(|kind| wanted(kind)).collect();
        (!types.is_empty()).then(|| self.made(json!({"type": types}), []))
    }

    fn unlisted(&mut self, values: &[Value]) -> Option<Vec<usize>> {
        let strings: Vec<_> = values.iter().filter_map(Value::as_str).collect();
        let scalars = [json!(null), json!(true), json!(false)];
        if strings.concat().len() > MAX_LISTED_BYTES
            || !values.iter().all(|one| one.is_string() || scalars.contains(one))
        {
            return None;
        }
        let others = [
            json!({"type": ["number", "array", "object"]}),
            json!({"enum": scalars.iter().filter(|scalar| !values.contains(scalar)).collect::<Vec<_>>()}),
            json!({"type": "string", "pattern": none_of(&strings)}),
        ];
        Some(others.map(|keywords| self.made(keywords, [])).to_vec())
    }
}

/// A pattern for every string not in `strings`: one that is a proper prefix of them, or diverges from them.
fn none_of(strings: &[&str]) -> String {
    let mut next: BTreeMap<&str, BTreeSet<char>> = [("", BTreeSet::new())].into();
    for string in strings {
        next.entry(string).or_default();
        string.char_indices().for_each(|(at, c)| _ = next.entry(&string[..at]).or_default().insert(c));
    }
    let ways = next.iter().map(|(start, next)| {
        let other = format!("[^{}]", regex::escape(&String::from_iter(next)));
        let stray = format!("(?:{}(?s:.)*)", if next.is_empty() { "(?s:.)" } else { &other });
        regex::escape(start) + &stray + if strings.contains(start) { "" } else { "?" }
    });
    format!("^(?:{})$", ways.collect::<Vec<_>>().join("|"))
}
