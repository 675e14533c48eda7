//! The records of a file of cases or outputs: JSON objects, each with an `id` of its own.

use crate::json::normal;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use std::{collections::HashMap, path::Path};

pub struct Record {
    /// Such as "line 3" or "row 3".
    pub place: String,
    pub value: Value,
}

pub fn json_lines(path: &Path, text: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for (index, line) in text.lines().enumerate() {
        if line.trim().is_empty() {
            continue;
        }
        let place = format!("line {}", index + 1);
        let value = json_line(line).with_context(|| format!("{}, {place}", path.display()))?;
        records.push(Record { place, value });
    }
    Ok(records)
}

fn json_line(line: &str) -> Result<Value> {
    // Files that were joined have a byte-order mark at each joint.
    let line = line.trim_start_matches('\u{feff}');
    let value: Value = serde_json::from_str(line).map_err(|error| {
        let reason = error.to_string().replace("line 1 ", "");
        anyhow!("{reason}; each line holds one whole JSON object")
    })?;
    ensure!(value.is_object(), "it is not a JSON object");
    Ok(value)
}

/// Gives `read` each record in normal form, with a numeric `id` as text. An error names the record's place.
pub fn read_each<T>(path: &Path, records: Vec<Record>, read: impl Fn(Value) -> Result<T>) -> Result<Vec<T>> {
    let mut places: HashMap<String, String> = HashMap::new();
    let mut items = Vec::new();
    for Record { place, value } in records {
        let whereabouts = format!("{}, {place}", path.display());
        let mut value = normal(value);
        if value["id"].is_number() {
            let id = value["id"].to_string();
            value["id"] = Value::String(id);
        }
        if let Some(id) = value["id"].as_str()
            && let Some(earlier) = places.insert(id.to_owned(), place)
        {
            bail!("{whereabouts}: `id` is that of {earlier}");
        }
        items.push(read(value).context(whereabouts)?);
    }
    Ok(items)
}
