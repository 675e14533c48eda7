//! A request's fields, taken one by one. serde's own messages would quote a value, which may be a prompt.

use super::{Failure, Result};
use crate::MAX_ENTRIES;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::num::NonZeroUsize;

pub trait Kind: DeserializeOwned {
    const WANTED: &str;
}

macro_rules! kinds {
    ($($type:ty => $wanted:literal),*) => { $(impl Kind for $type { const WANTED: &str = $wanted; })* };
}

kinds!(
    String => "a string", bool => "true or false", f32 => "a number", i64 => "a whole number",
    u32 => "a whole number from 0", NonZeroUsize => "a whole number from 1", Vec<Value> => "a list",
    Vec<String> => "a string or a list of strings",
    Map<String, Value> => "an object"
);

#[derive(Default)]
pub struct Fields {
    /// The prefix for field names in errors. It is empty, or ends in a dot.
    pub path: String,
    pub map: Map<String, Value>,
}

impl From<Map<String, Value>> for Fields {
    fn from(map: Map<String, Value>) -> Self {
        Self { path: String::new(), map }
    }
}

impl Fields {
    pub fn refuse(&self, key: &str, complaint: &str) -> Failure {
        Failure::of_field(format!("{}{}", self.path, &key[..key.floor_char_boundary(64)]), complaint)
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.map.get(key).unwrap_or(&Value::Null)
    }

    /// Whether the field is present, even if it is null.
    pub fn has(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    /// Takes a field's value. A null counts as absent.
    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.map.remove(key).filter(|value| !value.is_null())
    }

    fn read<T: Kind>(&self, key: &str, value: Value) -> Result<T> {
        serde_json::from_value(value).map_err(|_| self.refuse(key, &format!("must be {}", T::WANTED)))
    }

    pub fn optional<T: Kind>(&mut self, key: &str) -> Result<Option<T>> {
        self.value(key).map(|value| self.read(key, value)).transpose()
    }

    pub fn or_default<T: Kind + Default>(&mut self, key: &str) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    pub fn required<T: Kind>(&mut self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    pub fn strings(&mut self, key: &str) -> Result<Vec<String>> {
        if self.peek(key).is_string() { Ok(vec![self.required(key)?]) } else { self.or_default(key) }
    }

    /// Takes a field that must be one of `choices`. The first is the default.
    pub fn one_of(&mut self, key: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.value(key);
        let found = choices.iter().copied().find(|&choice| given.as_ref().is_none_or(|given| given == choice));
        found.ok_or_else(|| self.refuse(key, &format!("must be one of {choices:?}")))
    }

    /// Takes a nested object, which is empty if the field is absent.
    pub fn object(&mut self, key: &str) -> Result<Self> {
        Ok(Self { map: self.or_default(key)?, path: format!("{}{key}.", self.path) })
    }

    pub fn each<T>(&mut self, key: &str, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.or_default::<Vec<Value>>(key)?.into_iter().enumerate();
        if items.len() > MAX_ENTRIES {
            return Err(self.refuse(key, &format!("has {} entries, and the limit is {MAX_ENTRIES}", items.len())));
        }
        items
            .map(|(index, item)| {
                let key = format!("{key}[{index}]");
                read(Self { map: self.read(&key, item)?, path: format!("{}{key}.", self.path) })
            })
            .collect()
    }

    /// For an object that clients send back with whatever fields it had. Only a key that is nearly one of `known` is
    /// refused.
    pub fn refuse_misspelt(&self, known: &str) -> Result<()> {
        for key in self.map.keys().filter(|key| key.len() <= 64 && !known.split(' ').any(|name| name == *key)) {
            let is_near = |name: &&str| strsim::damerau_levenshtein(key, name) <= name.len() / 4;
            if let Some(name) = known.split(' ').find(is_near) {
                return Err(self.refuse(key, &format!("is not supported; did you mean `{name}`?")));
            }
        }
        Ok(())
    }

    /// Drops the fields whose names start with `prefix`.
    pub fn ignore_all(&mut self, prefix: &str) {
        self.map.retain(|key, _| !key.starts_with(prefix));
    }

    /// Refuses what has not been taken, unless it cannot change the result: it is empty, among the `ignored` names,
    /// or has its `neutral` value.
    pub fn finish(self, ignored: &str, neutral: &Value) -> Result<()> {
        for (key, value) in &self.map {
            // A form gives every value as text.
            let spelt = value.as_str().filter(|text| text.len() < 32).and_then(|text| serde_json::from_str(text).ok());
            let value = spelt.as_ref().unwrap_or(value);
            let neutral = &neutral[key];
            let empty = value.is_null()
                || value == ""
                || value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(Map::is_empty);
            let same = value == neutral || (neutral.is_number() && value.as_f64() == neutral.as_f64());
            if !(empty || same || ignored.split_whitespace().any(|name| name == key)) {
                let but = if neutral.is_null() { String::new() } else { format!(", except as {neutral}") };
                return Err(self.refuse(key, &format!("is not supported{but}")));
            }
        }
        Ok(())
    }
}
