//! String formats, and the patterns that stand in for them.

use serde_json::{Map, Value};

const BUILT_IN: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Pairs of a format and a narrower built-in format whose values all satisfy it.
const NARROWER: [[&str; 2]; 6] = [
    ["uri-reference", "uri"],
    ["iri", "uri"],
    ["iri-reference", "uri"],
    ["idn-email", "email"],
    ["idn-hostname", "hostname"],
    ["url", "uri"],
];
pub const UNSUPPORTED: [&str; 4] = ["regex", "uri-template", "json-pointer", "relative-json-pointer"];
/// The pattern that Pydantic writes for a `Decimal`, and a subset of it that needs no look-ahead.
const DECIMAL: [&str; 2] = [r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^-?[0-9]{1,18}(\.[0-9]{1,12})?$"];

/// Whether the pattern has look-around or a back-reference, which no automaton can follow.
pub fn is_irregular(pattern: &str) -> bool {
    let is_the_cause =
        |error: regex::Error| ["look-around", "backreferences"].iter().any(|cause| error.to_string().contains(cause));
    let is_suspect = ["(?", r"\1"].iter().any(|start| pattern.contains(start));
    is_suspect && pattern != DECIMAL[0] && regex::Regex::new(pattern).is_err_and(is_the_cause)
}

/// Whether the format is enforced. An unknown format is only an annotation.
pub fn is_known(format: &str) -> bool {
    BUILT_IN.contains(&format) || NARROWER.iter().any(|pair| pair[0] == format) || uuid_version(format).is_some()
}

fn uuid_version(format: &str) -> Option<&str> {
    format.strip_prefix("uuid").filter(|version| matches!(*version, "1" | "3" | "4" | "5" | "6" | "7" | "8"))
}

/// Puts a schema's `format` and `pattern` in llguidance's terms.
pub fn translate(schema: &mut Map<String, Value>) {
    if let Some(pattern) = schema.get_mut("pattern").filter(|pattern| **pattern == DECIMAL[0]) {
        *pattern = DECIMAL[1].into();
    }
    let Some(Value::String(format)) = schema.shift_remove("format") else { return };
    let format = NARROWER.iter().find(|pair| pair[0] == format).map_or(format.as_str(), |pair| pair[1]);
    if BUILT_IN.contains(&format) {
        schema.insert("format".into(), format.into());
    } else if let Some(version) = uuid_version(format) {
        let pattern = format!("^X{{8}}-X{{4}}-{version}X{{3}}-[89ab]X{{3}}-X{{12}}$").replace('X', "[0-9a-f]");
        schema.entry("pattern").or_insert(pattern.into());
    }
}
