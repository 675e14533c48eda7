//! Tools as OpenAI's APIs write them: `{"type": "function", "function": {…}}`, or with the function's keys at the top.

use super::Tool;
use serde_json::{Map, Value};

/// A field of a tool, and what is wrong with it.
#[derive(Debug, thiserror::Error)]
#[error("`{field}` {complaint}")]
pub struct ToolError {
    pub field: String,
    pub complaint: &'static str,
}

/// Lifts the keys of a tool's or a call's `function` into the object itself. Returns whether it was in OpenAI's form.
pub fn lift_function(object: &mut Map<String, Value>) -> bool {
    let is_function = match object.get("type").unwrap_or(&Value::Null) {
        Value::Null => object.get("function").is_some_and(Value::is_object),
        kind => kind == "function",
    };
    if is_function {
        object.remove("type");
        if let Some(Value::Object(function)) = object.remove("function") {
            object.extend(function);
        }
        object.retain(|_, value| !value.is_null());
    }
    is_function
}

impl Tool {
    /// Takes the tool's own keys out of `object`, and leaves the others. Anthropic's API has another `schema_key` than
    /// `parameters`.
    pub fn take_from(object: &mut Map<String, Value>, schema_key: &str) -> Result<Self, ToolError> {
        let prefix = if object.contains_key("function") { "function." } else { "" };
        let wrong = |key: &str, complaint| ToolError { field: format!("{prefix}{key}"), complaint };
        if !lift_function(object) && object.get("type").is_some_and(|kind| !kind.is_null()) {
            return Err(ToolError { field: "type".into(), complaint: r#"must be one of ["function"]"# });
        }
        let mut text = |key: &str| match object.remove(key).unwrap_or_default() {
            Value::String(text) => Ok(Some(text)),
            Value::Null => Ok(None),
            _ => Err(wrong(key, "must be a string")),
        };
        let name = text("name")?.ok_or_else(|| wrong("name", "is missing"))?;
        let description = text("description")?.unwrap_or_default();
        let parameters = match object.remove(schema_key).unwrap_or_default() {
            Value::Object(schema) => standard(schema).to_string(),
            Value::Null => String::new(),
            _ => return Err(wrong(schema_key, "must be an object")),
        };
        Ok(Self { name, description, parameters })
    }

    /// A list of tools, such as a file holds.
    pub fn list(tools: Vec<Map<String, Value>>) -> Result<Vec<Self>, ToolError> {
        tools.into_iter().map(|mut tool| Self::take_from(&mut tool, "parameters")).collect()
    }
}

/// Ollama's Python client drops the `$` of `$defs`, and writes a union of types as one string.
fn standard(mut schema: Map<String, Value>) -> Value {
    if let Some(definitions) = schema.shift_remove("defs") {
        schema.insert("$defs".into(), definitions);
    }
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten();
    for kind in properties.filter_map(|(_, property)| property.get_mut("type")) {
        if let Some(union) = kind.as_str().filter(|kind| kind.contains(", ")) {
            *kind = union.split(", ").collect();
        }
    }
    schema.into()
}
