//! JSON as cases and outputs are read, compared and hashed.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sha2::{Digest, Sha256};
use std::{collections::HashMap, path::Path};
use unicode_normalization::UnicodeNormalization;
use vivad_engine::read_text;

pub fn nfc(text: &str) -> String {
    text.nfc().collect()
}

/// With every string and key in NFC, and every whole number an integer. Keys keep their order, which a schema needs.
pub fn normal(value: Value) -> Value {
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::String(text) => nfc(&text).into(),
        Value::Array(items) => items.into_iter().map(normal).collect(),
        Value::Object(map) => map.into_iter().map(|(key, value)| (nfc(&key), normal(value))).collect(),
        other => other.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < EXACT).map_or(other, |n| (n as i64).into()),
    }
}

/// Stored runs hold these, so the recipe never changes: SHA-256 of compact JSON with sorted keys.
pub fn hash(mut value: Value) -> String {
    value.sort_all_objects();
    Sha256::digest(value.to_string()).iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn typed<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| match error.path().iter().len() {
        0 => anyhow!("{}", error.inner()),
        _ => anyhow!("`{}`: {}", error.path(), error.inner()),
    })
}

/// JSON Lines whose ids differ. An error names its line.
pub fn read_lines<T>(path: &Path, read: impl Fn(Value) -> Result<T>) -> Result<Vec<T>> {
    let (text, mut seen) = (read_text(path)?, HashMap::new());
    let mut one = |line: &str, number: usize| {
        // Files that were joined have a byte-order mark at each joint.
        let parsed = serde_json::from_str(line.trim_start_matches('\u{feff}'));
        let reason = |error: serde_json::Error| error.to_string().replace("line 1 ", "");
        let value =
            normal(parsed.map_err(|error| anyhow!("{}; each line holds one whole JSON object", reason(error)))?);
        anyhow::ensure!(value.is_object(), "it is not a JSON object");
        let earlier = value["id"].as_str().and_then(|id| seen.insert(id.to_owned(), number));
        earlier.map_or_else(|| read(value), |earlier| Err(anyhow!("`id` is that of line {earlier}")))
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| one(line, number).with_context(|| format!("{}, line {number}", path.display())))
        .collect()
}
