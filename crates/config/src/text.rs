//! The config as text. A line may hold a secret, so nothing here shows a value.

use anyhow::anyhow;
use std::collections::BTreeSet;
use toml::{Table, Value};

/// The error with its line's number and key. The library's own message quotes the line.
pub fn without_values(error: &toml::de::Error, text: &str) -> anyhow::Error {
    let message = error.message().trim_end();
    let cause = match message.rfind(", expected ") {
        Some(comma) if message.starts_with("invalid ") => &message[comma + 2..],
        _ => message,
    };
    let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return anyhow!("{cause}") };
    let index = before.matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default().trim_start();
    let (key, rest) = line.split_at(line.find(|c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c)).unwrap_or(0));
    if key.is_empty() || !rest.trim_start().starts_with(['=', ':', '"']) {
        return anyhow!("line {}: {cause}", index + 1);
    }
    anyhow!("line {}, `{key}`: {cause}", index + 1)
}

/// The dotted keys whose values differ.
pub fn changed_keys(old: &Table, new: &Table) -> Vec<String> {
    let empty = Table::new();
    let mut changed = Vec::new();
    for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        match [old, new].map(|table| table.get(key).map_or(Some(&empty), Value::as_table)) {
            [Some(old), Some(new)] => {
                changed.extend(changed_keys(old, new).iter().map(|inner| format!("{key}.{inner}")))
            }
            _ if old.get(key) != new.get(key) => changed.push(key.clone()),
            _ => {}
        }
    }
    changed
}
