//! Holds a node to the values that its binding's sources offer.

use super::{
    Node, Sources,
    binding::{Binding, Kind},
    names,
};
use crate::{
    Result,
    source::{Bounds, QuoteUnit},
};
use serde_json::Value;
use std::collections::HashSet;

impl Binding {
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
                let mut indexes = binding.sources.iter().map(|name| sources[name].index(binding.quote_unit));
                (!indexes.any(|index| index.can_finish(&index.empty_prefix(), node.length_bounds()))).then(Vec::new)
            }
        };
        match offered {
            None if context.merged => return Err(binding.refusal("a quote cannot stand where schemas are merged")),
            None => {}
            Some(mut values) => {
                values.extend((nullable && null_listed).then_some(Value::Null));
                if values.is_empty() && !context.nullable {
                    let value =
                        if binding.quote_unit == QuoteUnit::Sentence { "sentence within the bounds" } else { "value" };
                    let reason = format!("its source offers no such {value}, and the type does not allow null");
                    return Err(binding.refusal(&reason));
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

/// What a subschema inherits.
#[derive(Clone, Default, Eq, Hash, PartialEq)]
pub(super) struct Context {
    /// Other subschemas constrain the same value.
    pub merged: bool,
    /// Another branch allows null.
    pub nullable: bool,
    pub binding: Option<Binding>,
}
