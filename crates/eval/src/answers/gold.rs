//! The answer that a case's own expectations spell out.

use crate::{cases::Expect, judge::Output};
use serde_json::{Value, json};

pub fn answer(expect: &Expect) -> Output {
    let allowed = |phrase: &&String| !expect.excludes.iter().any(|excluded| phrase.contains(excluded));
    let phrases = expect.confirmation.iter().find(allowed).into_iter().chain(&expect.includes);
    let mut text = phrases.cloned().collect::<Vec<_>>().join("; ");
    if !expect.fields.is_empty() {
        let mut json = Value::Null;
        let mut fields: Vec<_> = expect.fields.iter().collect();
        fields.sort_by_key(|(pointer, _)| pointer.len());
        fields
            .into_iter()
            .for_each(|(pointer, value)| *pointer.split('/').skip(1).fold(&mut json, child) = value.clone());
        if json.is_object() && !text.is_empty() {
            json[""] = text.into();
        }
        text = json.to_string();
    }
    Output { text, tool_calls: expect.tools.clone().unwrap_or_default(), cut_off: false }
}

/// The child at one step of a JSON Pointer, which is created if it is missing.
fn child<'a>(parent: &'a mut Value, step: &str) -> &'a mut Value {
    match step.parse::<u8>().ok().filter(|index| index.to_string() == step && !parent.is_object()).map(usize::from) {
        Some(index) => {
            let mut items = parent.as_array().cloned().unwrap_or_default();
            items.resize(items.len().max(index + 1), Value::Null);
            *parent = items.into();
            &mut parent[index]
        }
        None => {
            if !parent.is_object() {
                *parent = json!({});
            }
            &mut parent[step.replace("~1", "/").replace("~0", "~")]
        }
    }
}
