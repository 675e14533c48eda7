//! A Messages request to a `GenerateRequest`.

use crate::http::{Result, chat, extensions, fields::Fields};
use serde_json::{Value, json};
use std::num::NonZeroUsize;
use vivad_engine::{GenerateRequest, Message, Rules, Tool, ToolCall, ToolChoice};

const IGNORED: &str = "metadata cache_control inference_geo speed";

pub fn read(mut fields: Fields, adapter: Option<String>) -> Result<GenerateRequest> {
    if !fields.peek("thread").is_null() {
        // With this code, the SDK's tool runner sends the whole conversation instead.
        return Err(fields.refuse("thread", chat::NEEDS_STATE).with_code("thread_unsupported_request"));
    }
    let system = chat::text(&mut fields, "system", &["text"])?;
    let mut messages = Vec::from_iter((!system.is_empty()).then(|| chat::plain_message("system", system)));
    for message in fields.each("messages", turn)?.into_iter().flatten() {
        // Anthropic takes turns of one role in a row as one.
        match messages.last_mut().filter(|last| last.role == message.role && last.role != "tool") {
            Some(last) => {
                let separator = if last.content.is_empty() || message.content.is_empty() { "" } else { "\n" };
                last.content.extend([separator, &message.content]);
                last.tool_calls.extend(message.tool_calls);
            }
            None => messages.push(message),
        }
    }
    let continue_final_message = chat::ends_with_a_prefill(&messages);

    let mut thinking = fields.object("thinking")?;
    let mode = thinking.one_of("type", &["disabled", "enabled", "adaptive", "between_tools"])?;
    let mut choice = fields.object("tool_choice")?;
    let mut output = fields.object("output_config")?;
    let mut format = match fields.peek("output_format") {
        Value::Null => output.object("format")?,
        _ => fields.object("output_format")?,
    };
    format.one_of("type", &["json_schema"])?;
    let request = GenerateRequest {
        messages,
        adapter,
        rules: Rules {
            constraint: format.optional("schema")?.map(chat::json_schema),
            tools: fields.each("tools", tool)?,
            tool_choice: match choice.one_of("type", &["auto", "any", "tool", "none"])? {
                "auto" => ToolChoice::Auto,
                "any" => ToolChoice::Required,
                "tool" => ToolChoice::Named(choice.required("name")?),
                _ => ToolChoice::None,
            },
            max_tool_calls: choice.or_default::<bool>("disable_parallel_tool_use")?.then_some(1),
            ..Rules::default()
        },
        sampling: chat::sampling(&mut fields)?,
        max_tokens: fields.optional::<u32>("max_tokens")?.map(|count| count as usize),
        stop: fields.strings("stop_sequences")?,
        think: mode != "disabled",
        max_reasoning_tokens: thinking.optional("budget_tokens")?.map(NonZeroUsize::get),
        continue_final_message,
        ..GenerateRequest::default()
    };
    let request = extensions::read(&mut fields, request)?;
    for (options, ignored) in [(thinking, "display"), (choice, ""), (output, "effort task_budget"), (format, "")] {
        options.finish(ignored, &Value::Null)?;
    }
    fields.finish(IGNORED, &json!({"stream": false})).map(|()| request)
}

/// Each tool result is a message of its own, and comes before the turn's text.
fn turn(mut fields: Fields) -> Result<Vec<Message>> {
    fields.refuse_misspelt("role content")?;
    if fields.peek("role").is_null() {
        return Err(fields.refuse("role", "is missing"));
    }
    let role = fields.one_of("role", &["user", "assistant", "system"])?;
    if !fields.peek("content").is_array() {
        return Ok(vec![chat::plain_message(role, fields.required("content")?)]);
    }
    let mut messages = Vec::new();
    let mut texts: Vec<String> = Vec::new();
    let mut tool_calls = Vec::new();
    fields.each("content", |mut block| {
        block.refuse_misspelt("type text name input content is_error tool_use_id")?;
        match block.one_of("type", &["text", "tool_use", "tool_result", "thinking", "redacted_thinking"])? {
            "text" => texts.push(block.required("text")?),
            "tool_use" => tool_calls.push(ToolCall {
                id: block.or_default("id")?,
                name: block.required("name")?,
                arguments: block.value("input").map(|input| input.to_string()).unwrap_or_default(),
            }),
            "tool_result" => {
                let prefix = if block.or_default("is_error")? { "Error: " } else { "" };
                let content = prefix.to_owned() + &chat::text(&mut block, "content", &["text"])?;
                messages.push(Message {
                    tool_call_id: block.required("tool_use_id")?,
                    ..chat::plain_message("tool", content)
                });
            }
            // Earlier reasoning does not reach the model.
            _ => {}
        }
        Ok(())
    })?;
    if messages.is_empty() || !texts.is_empty() || !tool_calls.is_empty() {
        messages.push(Message { tool_calls, ..chat::plain_message(role, texts.join("\n")) });
    }
    Ok(messages)
}

fn tool(mut fields: Fields) -> Result<Tool> {
    fields.one_of("type", &["custom"])?;
    chat::function(fields, "input_schema")
}
