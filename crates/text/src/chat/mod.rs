//! A conversation to a prompt, through the model's own template.

mod jinja;
mod plain_tools;

pub(crate) use jinja::to_json;

use crate::{Result, TextError, Vocabulary, refuse};
use minijinja::Environment;
use serde_json::{Value, json};
use std::{collections::HashSet, sync::Arc};

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

const MOST_ARGUMENT_BYTES_A_TOKEN: usize = 16;
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

#[derive(Clone, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: String,
}

#[derive(Clone, Debug, Default)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Default)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema. Empty means no arguments.
    pub parameters: String,
}

impl Tool {
    pub(crate) fn schema(&self) -> &str {
        match self.parameters.trim() {
            "" => r#"{"type": "object", "properties": {}, "additionalProperties": false}"#,
            schema => schema,
        }
    }
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    vocabulary: Arc<Vocabulary>,
    knows_tools: bool,
}

impl ChatTemplate {
    pub fn new(source: String, bos: &str, eos: &str, vocabulary: Arc<Vocabulary>) -> Result<Self> {
        let knows_tools = source.contains(CALL_OPEN);
        let environment = jinja::environment(source, bos, eos);
        let environment =
            environment.map_err(|error| TextError::Model(format!("the chat template cannot be read: {error}")))?;
        Ok(Self { environment, vocabulary, knows_tools })
    }

    /// The prompt's tokens, of which there are at most `context`. With `think`, the reasoning has been opened.
    pub fn prompt(&self, messages: &[Message], tools: &[Tool], think: bool, context: usize) -> Result<Vec<u32>> {
        // They are parsed before any token is counted, and a parsed value is many times its text.
        let arguments: usize = messages.iter().flat_map(|one| &one.tool_calls).map(|call| call.arguments.len()).sum();
        if arguments / MOST_ARGUMENT_BYTES_A_TOKEN > context {
            refuse!(
                "the prompt's tool calls have {arguments} bytes of arguments, too many for an `llm.context` of {context}"
            );
        }
        let (text, shield) = self.render(messages, tools, think)?;
        let count = match self.vocabulary.encode_markup(&text, shield, context)? {
            Ok(tokens) if tokens.is_empty() => refuse!("the model's chat template made an empty prompt"),
            Ok(tokens) if tokens.len() <= context => return Ok(tokens),
            Ok(tokens) => tokens.len().to_string(),
            Err(counted) => format!("more than {counted}"),
        };
        refuse!("the prompt has {count} tokens, and `llm.context` is {context}")
    }

    fn render(&self, messages: &[Message], tools: &[Tool], think: bool) -> Result<(String, char)> {
        if messages.is_empty() {
            refuse!("`messages` is empty");
        }
        let mut messages = messages.iter().enumerate().map(message_json).collect::<Result<Vec<_>>>()?;
        let mut tools = tools.iter().map(tool_json).collect::<Result<Vec<_>>>()?;
        if !self.knows_tools {
            messages = plain_tools::rewrite(messages, std::mem::take(&mut tools));
        }
        let mut context = json!({"messages": messages, "add_generation_prompt": true, "enable_thinking": think});
        if !tools.is_empty() {
            context["tools"] = tools.into();
        }
        let shield = unused_character(&mut context)?;
        for_each_text(&mut context, &mut |text| *text = self.vocabulary.shield(text, shield));

        let mut text = jinja::render(&self.environment, &context)?;
        let thinks = self.vocabulary.markup(THINK_OPEN).and(self.vocabulary.markup(THINK_CLOSE)).is_some();
        match (think, text.trim_end().ends_with(THINK_OPEN)) {
            (true, _) if !thinks => refuse!("thinking was asked for, but this model has no {THINK_OPEN} token"),
            (true, false) => text += "<think>\n",
            (false, true) => text += "\n</think>\n\n",
            _ => {}
        }
        Ok((text, shield))
    }
}

fn message_json((index, message): (usize, &Message)) -> Result<Value> {
    if !ROLES.contains(&message.role.as_str()) {
        refuse!("the role of message {index} is not one of {ROLES:?}");
    }
    let mut json = json!({"role": message.role, "content": message.content});
    if !message.tool_call_id.is_empty() {
        json["tool_call_id"] = message.tool_call_id.as_str().into();
    }
    let call = |call: &ToolCall| {
        let arguments = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
        let Ok(arguments) = serde_json::from_str::<Value>(arguments) else {
            refuse!("a tool call in message {index} has arguments that are not JSON");
        };
        Ok(json!({"type": "function", "id": call.id, "function": {"name": call.name, "arguments": arguments}}))
    };
    if !message.tool_calls.is_empty() {
        json["tool_calls"] = message.tool_calls.iter().map(call).collect::<Result<_>>()?;
    }
    Ok(json)
}

fn tool_json(tool: &Tool) -> Result<Value> {
    let parameters = match serde_json::from_str::<Value>(tool.schema().trim_start_matches('\u{feff}')) {
        Ok(parameters) => parameters,
        Err(error) => refuse!("the parameters of tool `{}` are not JSON: {error}", tool.name),
    };
    Ok(
        json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": parameters}}),
    )
}

fn unused_character(context: &mut Value) -> Result<char> {
    const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10ffff}';
    let mut used = HashSet::new();
    for_each_text(context, &mut |text| used.extend(text.chars().filter(|c| PRIVATE_USE.contains(c))));
    match PRIVATE_USE.into_iter().find(|c| !used.contains(c)) {
        Some(unused) => Ok(unused),
        None => refuse!("the messages use every private-use character"),
    }
}

/// Visits every string, keys included.
fn for_each_text(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_text(item, visit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                visit(&mut key);
                for_each_text(&mut field, visit);
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}
