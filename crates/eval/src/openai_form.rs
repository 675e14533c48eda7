//! Rewrites tools and tool calls from OpenAI's form into the native one, so that both forms have one hash.
//!
//! Whatever is valid in the native form stays as it is, because stored runs hold its hash.

use crate::json::normal;
use serde_json::{Map, Value, json};

pub fn flatten_case(case: &mut Value) {
    for tool in items(case, "/input/tools") {
        if let Some(tool) = flatten(tool) {
            tool.remove("strict");
        }
    }
    for message in items(case, "/input/messages") {
        flatten_calls(message, "/tool_calls");
        if let Some(message) = message.as_object_mut() {
            drop_unused_keys(message);
        }
    }
    flatten_calls(case, "/expect/tools");
}

/// `pointer` leads from `parent` to a list of calls.
pub fn flatten_calls(parent: &mut Value, pointer: &str) {
    for call in items(parent, pointer) {
        let Some(call) = flatten(call) else { continue };
        call.remove("index");
        if let Some(arguments) = call.get_mut("arguments")
            && let Some(parsed) = arguments.as_str().and_then(parse_arguments)
        {
            *arguments = parsed;
        }
    }
}

fn parse_arguments(text: &str) -> Option<Value> {
    if text.trim().is_empty() {
        return Some(json!({}));
    }
    serde_json::from_str(text).ok().map(normal)
}

fn items<'a>(parent: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    match parent.pointer_mut(pointer) {
        Some(Value::Array(list)) => list.as_mut_slice(),
        _ => &mut [],
    }
}

/// Lifts the keys of `function` into the object itself. `None` if the object is not in OpenAI's form.
fn flatten(value: &mut Value) -> Option<&mut Map<String, Value>> {
    let object = value.as_object_mut()?;
    vivad_text::lift_function(object).then_some(object)
}

/// OpenAI's SDK writes `"refusal": null` and the like, and many callers name the tool in its result.
fn drop_unused_keys(message: &mut Map<String, Value>) {
    let is_tool_result = message.get("role").and_then(Value::as_str) == Some("tool");
    message.retain(|key, value| match key.as_str() {
        "tool_calls" | "tool_call_id" | "refusal" | "audio" | "function_call" => !value.is_null(),
        "annotations" => false,
        "name" => !is_tool_result,
        _ => true,
    });
}
