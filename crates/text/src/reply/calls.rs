//! Reads the tool calls that the grammar has let through.

use crate::{
    Citation, Grammar, ToolCall,
    chat::{CALL_CLOSE, CALL_OPEN},
};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow)]
    arguments: &'a RawValue,
}

/// Parses the finished calls. Arguments stay as written, except that repeats in a `uniqueItems` array are removed. If a
/// call nests too deep to be checked, the error holds the calls before it.
pub fn parse(mut text: &str, grammar: &Grammar, citations: &mut Vec<Citation>) -> Result<Vec<ToolCall>, Vec<ToolCall>> {
    let mut calls = Vec::new();
    while let Some((written, rest)) = first_call(text) {
        let Some((name, schema)) = grammar.tools.iter().find(|tool| tool.0 == written.name) else { break };
        let Ok(arguments) = schema.settle(written.arguments.get()) else { return Err(calls) };
        citations.extend(schema.cite(&arguments, &format!("/tool_calls/{}/arguments", calls.len()), &grammar.sources));
        calls.push(ToolCall { id: format!("call_{:016x}", rand::random::<u64>()), name: name.clone(), arguments });
        text = rest;
    }
    Ok(calls)
}

fn first_call(text: &str) -> Option<(Written<'_>, &str)> {
    let json = text.trim_start().strip_prefix(CALL_OPEN)?;
    let mut values = serde_json::Deserializer::from_str(json).into_iter();
    let written = values.next()?.ok()?;
    Some((written, json[values.byte_offset()..].trim_start().strip_prefix(CALL_CLOSE)?))
}
