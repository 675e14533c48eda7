//! `x-quote-from`, `x-number-from` and `x-number-unit`.

use super::{Node, Sources, names, read::Context, unenforceable};
use crate::{Result, source::Bounds};
use serde_json::{Map, Value};
use std::{collections::HashSet, ops::Range};

const UNIT: &str = "x-number-unit";

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Kind {
    Quote,
    Number,
}

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Binding {
    pub kind: Kind,
    pub sources: Vec<String>,
    /// A number is written as its count of this unit.
    pub unit: u64,
    /// The JSON pointer of the schema that declares the binding, which applies to that schema's branches too.
    pointer: String,
}

impl Kind {
    fn keyword(self) -> &'static str {
        if self == Self::Quote { "x-quote-from" } else { "x-number-from" }
    }

    fn types(self) -> &'static [&'static str] {
        if self == Self::Quote { &["string"] } else { &["number", "integer"] }
    }
}

/// Whether the keyword looks like a misspelt binding. Ignored as an annotation, it would leave a value unbound that
/// looks bound.
pub fn is_misspelt(keyword: &str) -> bool {
    let lower = keyword.to_lowercase();
    let has = |words: [&str; 2]| words.iter().any(|word| lower.contains(word));
    has(["quot", "number"])
        && (has(["from", "form"]) || has(["unit", "unti"]))
        && !lower.contains("format")
        && ![Kind::Quote.keyword(), Kind::Number.keyword(), UNIT].contains(&keyword)
}

/// Anthropic's SDK lists the keywords that it does not know at the end of a description, as `{x-quote-from: resume}`.
pub fn was_moved_into(description: &str) -> bool {
    let listed = description.rsplit('\n').next().and_then(|line| line.strip_prefix('{')).unwrap_or_default();
    [Kind::Quote, Kind::Number].iter().any(|kind| listed.contains(&format!("{}: ", kind.keyword())))
}

impl Binding {
    pub fn declared(fields: &Map<String, Value>, pointer: &str, sources: &Sources) -> Result<Option<Self>> {
        let mut declared =
            [Kind::Quote, Kind::Number].into_iter().filter_map(|kind| Some((kind, fields.get(kind.keyword())?)));
        let unit = match fields.get(UNIT).map(Value::as_f64) {
            None => 1,
            Some(Some(unit)) if unit >= 1.0 && unit.fract() == 0.0 && fields.contains_key(Kind::Number.keyword()) => {
                unit as u64
            }
            Some(_) => {
                return Err(unenforceable(pointer, UNIT, "it takes a whole number from 1, beside `x-number-from`"));
            }
        };
        let Some((kind, value)) = declared.next() else { return Ok(None) };
        let binding = Self { kind, sources: names(value).map(str::to_owned).collect(), unit, pointer: pointer.into() };
        if declared.next().is_some() {
            return Err(binding.refusal("a value cannot be both a quote and a number"));
        }
        if binding.sources.len() != value.as_array().map_or(1, |names| names.len().max(1)) {
            return Err(binding.refusal("it takes a source's name or a list of names"));
        }
        match binding.sources.iter().find(|name| !sources.contains_key(*name)) {
            Some(name) => {
                Err(binding.refusal(&format!("the request has no source `{name}`, only {:?}", sources.keys())))
            }
            None => Ok(Some(binding)),
        }
    }

    pub fn refusal(&self, reason: &str) -> crate::TextError {
        unenforceable(&self.pointer, self.kind.keyword(), reason)
    }

    /// The source in which the value stands, and where.
    pub fn find(&self, value: &Value, sources: &Sources) -> Option<(&str, Range<usize>)> {
        self.sources.iter().find_map(|name| {
            let range = match self.kind {
                Kind::Quote => sources.get(name)?.find_quote(value.as_str()?),
                Kind::Number => sources.get(name)?.find_number(value.as_f64()?, self.unit, &(0..usize::MAX)),
            };
            Some((name.as_str(), range?))
        })
    }

    /// Binds a node that has no branches. Numbers, and quotes from a list, become an `enum`.
    pub(super) fn apply(node: &mut Node, context: &Context, sources: &Sources) -> Result<()> {
        let Some(binding) = &context.binding else { return Ok(()) };
        let types: Vec<_> =
            node.keywords.get("type").map_or(binding.kind.types()[..1].to_vec(), |types| names(types).collect());
        if types == ["null"] {
            return Ok(());
        }
        if !types.iter().all(|name| *name == "null" || binding.kind.types().contains(name)) {
            return Err(binding.refusal(&format!(
                "it needs the type {}, in every branch of a union but null; for a list, put it on `items`",
                binding.kind.types().join(" or ")
            )));
        }
        let nullable = types.contains(&"null");
        let fractions = types.contains(&"number");
        let types = Value::from(types);
        let listed = node.listed().map(<[_]>::to_vec);
        let is_pending = binding.sources.iter().any(|name| sources[name].is_pending);
        if is_pending && (listed.is_some() || binding.kind == Kind::Number) {
            node.keywords.insert("type".into(), types);
            return Ok(());
        }
        node.keywords.retain(|keyword, _| keyword != "enum" && keyword != "const");
        let null_listed = listed.as_ref().is_none_or(|values| values.contains(&Value::Null));
        let offered = match (listed, binding.kind) {
            (Some(values), _) => {
                Some(values.into_iter().filter(|value| binding.find(value, sources).is_some()).collect())
            }
            (None, Kind::Number) => Some(binding.numerals(sources, fractions)),
            (None, Kind::Quote) if is_pending => None,
            (None, Kind::Quote) => {
                let mut indexes = binding.sources.iter().map(|name| sources[name].index());
                (!indexes.any(|index| index.can_finish(&index.empty_prefix(), node.length_bounds()))).then(Vec::new)
            }
        };
        match offered {
            None if context.merged => return Err(binding.refusal("a quote cannot stand where schemas are merged")),
            None => {}
            Some(mut values) => {
                values.extend((nullable && null_listed).then_some(Value::Null));
                if values.is_empty() && !context.nullable {
                    return Err(binding.refusal("its source offers no such value, and the type does not allow null"));
                }
                node.never = values.is_empty();
                node.keywords.insert("enum".into(), values.into());
            }
        }
        node.keywords.insert("type".into(), types);
        node.binding = Some(binding.clone());
        Ok(())
    }

    fn numerals(&self, sources: &Sources, fractions: bool) -> Vec<Value> {
        let mut seen = HashSet::new();
        let values = self.sources.iter().flat_map(|name| sources[name].numbers()).map(|value| value / self.unit as f64);
        let values = values.filter(|value| (fractions || value.fract() == 0.0) && seen.insert(value.to_bits()));
        values.map(|value| if value.fract() == 0.0 { (value as i64).into() } else { value.into() }).collect()
    }
}

impl Node {
    pub(super) fn length_bounds(&self) -> Bounds {
        let bound = |keyword| Some(self.keywords.get(keyword)?.as_f64()? as u32);
        Bounds { min: bound("minLength").unwrap_or(0), max: bound("maxLength").unwrap_or(u32::MAX) }
    }

    /// The binding of a quote that has not become an `enum`, and so must be matched against the source's suffix array.
    pub(super) fn open_quote(&self) -> Option<&Binding> {
        self.binding.as_ref().filter(|_| !self.keywords.contains_key("enum"))
    }
}
