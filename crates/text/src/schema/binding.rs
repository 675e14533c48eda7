//! `x-quote-from`, `x-quote-unit`, `x-number-from` and `x-number-unit`.

use super::{Sources, names, unenforceable};
use crate::{Result, source::QuoteUnit};
use serde_json::{Map, Value};
use std::ops::Range;

const UNIT: &str = "x-number-unit";
const QUOTE_UNIT: &str = "x-quote-unit";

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
    pub quote_unit: QuoteUnit,
    /// The JSON pointer of the schema that declares the binding, which applies to that schema's branches too.
    pub(super) pointer: String,
}

impl Kind {
    pub(super) fn keyword(self) -> &'static str {
        if self == Self::Quote { "x-quote-from" } else { "x-number-from" }
    }

    pub(super) fn types(self) -> &'static [&'static str] {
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
        && ![Kind::Quote.keyword(), Kind::Number.keyword(), UNIT, QUOTE_UNIT].contains(&keyword)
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
        let quote_unit = match (fields.get(QUOTE_UNIT).map(Value::as_str), fields.contains_key(Kind::Quote.keyword())) {
            (None, _) | (Some(Some("word")), true) => QuoteUnit::Word,
            (Some(Some("sentence")), true) => QuoteUnit::Sentence,
            _ => {
                return Err(unenforceable(pointer, QUOTE_UNIT, "it takes `word` or `sentence`, beside `x-quote-from`"));
            }
        };
        let Some((kind, value)) = declared.next() else { return Ok(None) };
        let binding = Self {
            kind,
            sources: names(value).map(str::to_owned).collect(),
            unit,
            quote_unit,
            pointer: pointer.into(),
        };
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
                Kind::Quote => sources.get(name)?.find_quote(value.as_str()?, self.quote_unit),
                Kind::Number => sources.get(name)?.find_number(value.as_f64()?, self.unit, &(0..usize::MAX)),
            };
            Some((name.as_str(), range?))
        })
    }
}
