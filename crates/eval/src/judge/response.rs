//! The axes that read an answer's text.

use super::{
    Reason,
    numerals::{long_digit_runs, numerals},
};
use crate::{
    cases::{Case, Expect, Input},
    json::normal,
};
use serde_json::{Value, json};
use std::collections::HashSet;

/// `None` if the axis does not apply.
pub fn confirmation(expect: &Expect, text: &str) -> Option<Vec<Reason>> {
    if expect.confirmation.is_empty() {
        return None;
    }
    if expect.confirmation.iter().any(|phrase| text.contains(phrase.as_str())) {
        return Some(Vec::new());
    }
    Some(vec![Reason::new(format!("text with one of {}", json!(expect.confirmation)), quoted(text))])
}

/// `None` if the axis does not apply.
pub fn response(case: &Case, text: &str) -> Option<Vec<Reason>> {
    let expect = &case.expect;
    if !expect.grounded && expect.includes.is_empty() && expect.excludes.is_empty() && expect.fields.is_empty() {
        return None;
    }
    let mut reasons = Vec::new();
    let absent: Vec<&String> = expect.includes.iter().filter(|phrase| !text.contains(phrase.as_str())).collect();
    if !absent.is_empty() {
        reasons.push(Reason::new(format!("text with {}", json!(absent)), quoted(text)));
    }
    let present: Vec<&String> = expect.excludes.iter().filter(|phrase| text.contains(phrase.as_str())).collect();
    if !present.is_empty() {
        reasons.push(Reason::new(format!("text without {}", json!(present)), quoted(text)));
    }
    reasons.extend(wrong_fields(expect, text));
    if expect.grounded {
        let invented = invented_numerals(&case.input, text);
        if !invented.is_empty() {
            reasons.push(Reason::new("only numerals that the input has", json!(invented)));
        }
    }
    Some(reasons)
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn wrong_fields(expect: &Expect, text: &str) -> Vec<Reason> {
    if expect.fields.is_empty() {
        return Vec::new();
    }
    let Ok(output) = serde_json::from_str::<Value>(text).map(normal) else {
        let expected = format!("JSON with {}", json!(expect.fields));
        return vec![Reason::new(expected, format!("text that is not JSON: {}", quoted(text)))];
    };
    let mut reasons = Vec::new();
    for (pointer, wanted) in &expect.fields {
        let got = match output.pointer(pointer) {
            Some(value) if value == wanted => continue,
            Some(value) => format!("{pointer} = {value}"),
            None => format!("no {pointer} in {output}"),
        };
        reasons.push(Reason::new(format!("{pointer} = {wanted}"), got));
    }
    reasons
}

/// The value's scalars, one to a line, so that `[12,345]` is not read as one numeral.
fn leaves(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{text}\n"),
        Value::Array(items) => items.iter().map(leaves).collect(),
        Value::Object(map) => map.values().map(leaves).collect(),
        other => format!("{other}\n"),
    }
}

/// Everything in the input that can ground a numeral. Call ids cannot.
fn facts(input: &Input) -> String {
    let mut said = Vec::new();
    for message in &input.messages {
        let arguments: Vec<&Value> = message.tool_calls.iter().map(|call| &call.arguments).collect();
        said.push(json!([message.content, arguments]));
    }
    leaves(&json!([said, input.tools, input.schema, input.sources]))
}

/// The numerals of `text` that the input lacks, as they are written.
fn invented_numerals(input: &Input, text: &str) -> Vec<String> {
    let facts = facts(input);
    let text = match serde_json::from_str::<Value>(text) {
        Ok(json) => leaves(&json),
        Err(_) => text.to_owned(),
    };
    let known: HashSet<u64> = numerals(&facts).iter().map(|numeral| numeral.value.to_bits()).collect();
    let found = numerals(&text);
    let mut invented: Vec<String> = Vec::new();
    for (index, numeral) in found.iter().enumerate() {
        // A numeral's readings are adjacent in `found` and overlap in the text. It is grounded if any of them is known.
        let place = &numeral.place;
        let near = found.iter().skip(index.saturating_sub(2)).take(5);
        let mut readings = near.filter(|other| other.place.start < place.end && place.start < other.place.end);
        if !readings.any(|reading| known.contains(&reading.value.to_bits())) {
            invented.push(text[place.clone()].to_owned());
        }
    }
    let known_runs = long_digit_runs(&facts);
    for run in long_digit_runs(&text) {
        if !known_runs.contains(&run) {
            invented.push(run.to_owned());
        }
    }
    invented
}
