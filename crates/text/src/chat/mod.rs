//! A conversation to a prompt, through the model's own template.

mod jinja;
mod openai_tools;
mod plain_tools;
mod tool_results;

pub(crate) use jinja::to_json;
pub use openai_tools::{ToolError, lift_function};

use crate::{Memo, Result, TextError, Vocabulary, parse_json, refuse};
use minijinja::Environment;
use serde_json::{Value, json};
use std::{collections::HashSet, sync::Arc};

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";
pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

const MAX_ARGUMENT_BYTES_A_TOKEN: usize = 16;
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

#[derive(Clone, Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: String,
    /// The tool that gave this result. Ollama's API has it in place of an id.
    pub tool_name: String,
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

/// All that a prompt is made from.
#[derive(Clone, Copy, Default)]
pub struct Chat<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    /// Whether the prompt ends with an open `<think>` block.
    pub think: bool,
    /// The prompt ends with the last message's text, and not with a new turn.
    pub continue_final_message: bool,
    /// What earlier forms of this chat have prepared.
    pub memo: Option<&'a Memo>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    vocabulary: Arc<Vocabulary>,
    bos: String,
    eos: String,
    knows_tools: bool,
    knows_reasoning: bool,
    longest_token_bytes: usize,
}

impl ChatTemplate {
    pub fn new(source: String, bos: &str, eos: &str, vocabulary: Arc<Vocabulary>) -> Result<Self> {
        let knows_tools = source.contains(CALL_OPEN);
        let knows_reasoning = source.contains(THINK_CLOSE);
        let environment = jinja::environment(source, bos, eos);
        let environment =
            environment.map_err(|error| TextError::Model(format!("the chat template cannot be read: {error}")))?;
        Ok(Self {
            environment,
            longest_token_bytes: vocabulary.longest_token_bytes(),
            vocabulary,
            bos: bos.into(),
            eos: eos.into(),
            knows_tools,
            knows_reasoning,
        })
    }

    /// Another template for the same model.
    pub fn with_source(&self, source: String) -> Result<Self> {
        Self::new(source, &self.bos, &self.eos, self.vocabulary.clone())
    }

    /// The prompt's tokens, of which there are at most `context`.
    pub fn prompt(&self, chat: Chat, context: usize) -> Result<Vec<u32>> {
        let is_continuable = |last: &Message| last.role == "assistant" && last.tool_calls.is_empty() && !chat.think;
        if chat.continue_final_message && !chat.messages.last().is_none_or(is_continuable) {
            refuse!("only an assistant's text can be continued, with no tool calls in it and with thinking off");
        }
        self.encode(chat, context)
    }

    /// The prompt's tokens up to the end of the last message's text, whatever that message's role is.
    pub fn unfinished_prompt(&self, chat: Chat, context: usize) -> Result<Vec<u32>> {
        self.encode(Chat { continue_final_message: true, ..chat }, context)
    }

    fn encode(&self, chat: Chat, context: usize) -> Result<Vec<u32>> {
        self.check_size(chat, context)?;
        let (text, shield) = self.render(chat)?;
        let memo = chat.memo.cloned().unwrap_or_default();
        let count = match self.vocabulary.encode_with_special_tokens(&text, shield, context, &memo.tokens)? {
            Ok(tokens) if tokens.is_empty() => refuse!("the model's chat template made an empty prompt"),
            Ok(tokens) if tokens.len() <= context => return Ok(tokens),
            Ok(tokens) => tokens.len().to_string(),
            Err(counted) => format!("more than {counted}"),
        };
        Err(TextError::TooLong(format!("it has {count} tokens, and `llm.context` is {context}")))
    }

    /// Refuses a chat that cannot fit the context before it is rendered, because rendering takes many times its memory.
    fn check_size(&self, Chat { messages, tools, .. }: Chat, context: usize) -> Result<()> {
        let calls = || messages.iter().flat_map(|message| &message.tool_calls);
        let contents: usize = messages.iter().map(|message| message.content.len()).sum();
        let descriptions: usize = tools.iter().map(|tool| tool.description.len()).sum();
        for (count, what, most_for_a_token) in [
            (messages.len() + calls().count(), "messages and tool calls", 1),
            (calls().map(|call| call.arguments.len()).sum(), "bytes of arguments", MAX_ARGUMENT_BYTES_A_TOKEN),
            (contents + descriptions, "bytes of text", self.longest_token_bytes),
        ] {
            if count / most_for_a_token > context {
                let cause = format!("its {count} {what} are more than the {context} tokens of `llm.context`");
                return Err(TextError::TooLong(cause));
            }
        }
        Ok(())
    }

    fn render(&self, Chat { messages, tools, think, continue_final_message, .. }: Chat) -> Result<(String, char)> {
        if messages.is_empty() {
            refuse!("`messages` is empty");
        }
        let ordered = tool_results::order(messages)?.into_iter().map(|index| message_json(index, &messages[index]));
        let mut messages = ordered.collect::<Result<Vec<_>>>()?;
        if self.knows_reasoning {
            let finished = messages.len() - usize::from(continue_final_message);
            messages[..finished].iter_mut().for_each(split_reasoning);
        }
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

        if continue_final_message {
            return Ok((self.render_to_end_of_last_message(context, shield)?, shield));
        }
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

    fn render_to_end_of_last_message(&self, mut context: Value, shield: char) -> Result<String> {
        // Two shields mark the end of the message. Shielding itself never puts two side by side.
        let end = String::from_iter([shield, shield]);
        let last = context["messages"].as_array_mut().and_then(|messages| messages.last_mut());
        if let Some(Value::String(content)) = last.map(|last| &mut last["content"]) {
            *content += &end;
        }
        match jinja::render(&self.environment, &context)?.split_once(&end) {
            Some((text, _)) => Ok(text.into()),
            None => refuse!("the model's chat template leaves the last message out"),
        }
    }
}

/// Moves an assistant's opening `<think>` block to the field that templates read. In shielded text they would not find it.
fn split_reasoning(message: &mut Value) {
    let content = message["content"].as_str().unwrap_or_default().to_owned();
    if message["role"] == "assistant"
        && let Some(block) = content.trim_start().strip_prefix(THINK_OPEN)
        && let Some((reasoning, answer)) = block.split_once(THINK_CLOSE)
    {
        message["reasoning_content"] = reasoning.trim_matches('\n').into();
        message["content"] = answer.trim_start_matches('\n').into();
    }
}

fn message_json(index: usize, message: &Message) -> Result<Value> {
    if !ROLES.contains(&message.role.as_str()) {
        refuse!("the role of message {index} is not one of {ROLES:?}");
    }
    let mut json = json!({"role": message.role, "content": message.content});
    if !message.tool_call_id.is_empty() {
        json["tool_call_id"] = message.tool_call_id.as_str().into();
    }
    let call = |call: &ToolCall| {
        let arguments = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
        let Ok(arguments) = parse_json(arguments.as_bytes()) else {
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
    let parameters = match parse_json(tool.schema().as_bytes()) {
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
