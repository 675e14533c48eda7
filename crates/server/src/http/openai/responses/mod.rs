//! `/v1/responses`, with no stored state.

mod reply;

use super::{BOOKKEEPING, thinks, tool_choice, verbosity};
use crate::access::Caller;
use crate::http::{Result, Served, body::Object, chat, extensions, fields::Fields, names};
use axum::{Extension, extract::State};
use reply::ResponseWriter;
use serde_json::{Value, json};
use std::num::NonZeroUsize;
use vivad_engine::{Constraint, GenerateRequest, Llm, Message, Rules, ToolCall};

const STORED_STATE: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
/// The request fields that a response echoes.
const ECHOED: [&str; 10] = [
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "temperature",
    "top_p",
    "max_output_tokens",
    "metadata",
];
const TEXT_PARTS: [&str; 3] = ["input_text", "output_text", "text"];

pub async fn create(
    State(engine): Served,
    Extension(caller): Extension<Caller>,
    Object(mut fields, held): Object,
) -> Result {
    let model = names::chat(&engine, &fields.required::<String>("model")?)?;
    if let Some(key) = STORED_STATE.into_iter().find(|key| !fields.peek(key).is_null()) {
        return Err(fields.refuse(key, chat::NEEDS_STATE));
    }
    if fields.strings("include")?.iter().any(|what| what.ends_with("logprobs")) {
        return Err(fields.refuse("include", "is not supported for log-probabilities"));
    }
    let echoed = ECHOED.into_iter().filter(|key| !fields.peek(key).is_null());
    let writer = ResponseWriter::new(model.name, echoed.map(|key| (key.into(), fields.peek(key).clone())).collect());
    let mut text = fields.object("text")?;
    let mut reasoning = fields.object("reasoning")?;
    verbosity(&mut text)?;
    let request = GenerateRequest {
        messages: messages(&mut fields)?,
        adapter: model.adapter,
        rules: Rules {
            constraint: constraint(text.object("format")?)?,
            tools: fields.each("tools", chat::tool)?,
            tool_choice: tool_choice(&mut fields, |mut choice| choice.required("name"))?,
            max_tool_calls: (fields.optional("parallel_tool_calls")? == Some(false)).then_some(1),
            ..Rules::default()
        },
        sampling: chat::sampling(&mut fields)?,
        max_tokens: fields.optional("max_output_tokens")?.map(NonZeroUsize::get),
        think: thinks(&mut reasoning, "effort")? || chat::template_thinks(&mut fields)? == Some(true),
        cache_owner: caller.0,
        ..GenerateRequest::default()
    };
    let request = extensions::read(&mut fields, request)?;
    text.finish("", &Value::Null)?;
    reasoning.finish("summary generate_summary context", &Value::Null)?;
    let streamed = fields.or_default("stream")?;
    // `max_tool_calls` counts only OpenAI's built-in tools.
    let ignored = format!("{BOOKKEEPING} stream_options max_tool_calls");
    fields.finish(&ignored, &chat::neutral_options(json!({"background": false, "truncation": "disabled"})))?;
    let generation = engine.front::<Llm>()?.generate(request).await?;
    drop(held);
    chat::reply(generation, writer, streamed).await
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>> {
    let instructions = fields.optional::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| chat::plain_message("system", text)));
    if fields.peek("input").is_array() {
        fields.each("input", |item| add_item(&mut messages, item))?;
    } else {
        messages.push(chat::plain_message("user", fields.required("input")?));
    }
    Ok(messages)
}

/// Clients send output items back as they got them, so an item's other fields are ignored.
pub(super) fn add_item(messages: &mut Vec<Message>, mut item: Fields) -> Result<()> {
    item.refuse_misspelt("type role content name arguments call_id output")?;
    match item.one_of("type", &["message", "function_call", "function_call_output", "reasoning", "item_reference"])? {
        "message" => {
            let role: String = item.required("role")?;
            messages.push(chat::plain_message(&role, chat::text(&mut item, "content", &TEXT_PARTS)?));
        }
        "function_call" => {
            let call = ToolCall {
                id: item.or_default("call_id")?,
                name: item.required("name")?,
                arguments: item.or_default("arguments")?,
            };
            // An assistant's text and the calls after it are one turn.
            match messages.last_mut().filter(|last| last.role == "assistant") {
                Some(last) => last.tool_calls.push(call),
                None => {
                    messages.push(Message { tool_calls: vec![call], ..chat::plain_message("assistant", String::new()) })
                }
            }
        }
        "function_call_output" => {
            let result = chat::plain_message("tool", chat::text(&mut item, "output", &TEXT_PARTS)?);
            messages.push(Message { tool_call_id: item.required("call_id")?, ..result });
        }
        "item_reference" => {
            let complaint =
                format!("is `item_reference`, which {}, as clients do with `store: false`", chat::NEEDS_STATE);
            return Err(item.refuse("type", &complaint));
        }
        // Earlier reasoning does not reach the model.
        _ => {}
    }
    Ok(())
}

fn constraint(mut format: Fields) -> Result<Option<Constraint>> {
    let constraint = match format.one_of("type", &["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => Some(chat::any_object()),
        _ => Some(chat::json_schema(format.required("schema")?)),
    };
    format.finish("name description strict", &Value::Null).map(|()| constraint)
}
