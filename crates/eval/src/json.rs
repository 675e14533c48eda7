//! JSON as cases and outputs are read, compared and hashed.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sha2::{Digest, Sha256};
use unicode_normalization::UnicodeNormalization;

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

/// The SHA-256 of compact JSON with sorted keys. Stored runs hold these hashes, so the method must never change.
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
