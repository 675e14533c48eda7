//! What the chat routes of all the APIs have in common.

use super::{
    Result,
    fields::Fields,
    stream::{Events, stream},
};
use axum::response::{IntoResponse, Response};
use serde_json::{Map, Value, json};
use vivad_engine::{Constraint, Done, Generated, Generation, Message, Piece, Sampling, Tool, ToolCall};

pub const NEEDS_STATE: &str = "needs stored state, and vivad keeps none; send the whole conversation";

/// A tool's fields that cannot change what a call may be. Every call is held to its schema, strict or not.
const TOOL_HINTS: &str = "strict cache_control defer_loading eager_input_streaming input_examples allowed_callers \
                          output_schema items";

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", rand::random::<u64>())
}

pub fn any_object() -> Constraint {
    Constraint::JsonSchema(r#"{"type": "object"}"#.into())
}

pub fn json_schema(schema: Map<String, Value>) -> Constraint {
    Constraint::JsonSchema(Value::from(schema).to_string())
}

pub fn sampling(fields: &mut Fields) -> Result<Sampling> {
    // vLLM's clients send -1 to turn top-k off.
    if fields.peek("top_k") == -1 {
        fields.value("top_k");
        return Ok(Sampling { top_k: Some(0), ..sampling(fields)? });
    }
    Ok(Sampling {
        temperature: fields.optional("temperature")?,
        top_p: fields.optional("top_p")?,
        top_k: fields.optional("top_k")?,
        presence_penalty: fields.optional("presence_penalty")?,
        frequency_penalty: fields.optional("frequency_penalty")?,
        repetition_penalty: fields.optional("repetition_penalty")?.or(fields.optional("repeat_penalty")?),
        repetition_window: None,
        // A seed of -1 asks for a random one.
        seed: fields.optional::<i64>("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned),
    })
}

/// Adds to `more` the options of OpenAI, vLLM, llama.cpp and Ollama that vivad lacks, each with the value at which it
/// does nothing.
pub fn neutral_options(mut more: Value) -> Value {
    let zero =
        "top_logprobs min_p min_tokens top_a mirostat dry_multiplier xtc_probability dynatemp_range n_probs priority";
    let one = "n best_of length_penalty typical_p tfs_z";
    let off = "logprobs echo ignore_eos use_beam_search include_stop_str_in_output add_special_tokens return_token_ids";
    let on = "skip_special_tokens spaces_between_special_tokens cache_prompt";
    for (keys, value) in [(zero, json!(0)), (one, json!(1)), (off, json!(false)), (on, json!(true))] {
        keys.split(' ').for_each(|key| more[key] = value.clone());
    }
    more
}

/// vLLM's way to turn thinking on or off.
pub fn template_thinks(fields: &mut Fields) -> Result<Option<bool>> {
    let mut arguments = fields.object("chat_template_kwargs")?;
    let thinks = arguments.optional("enable_thinking")?;
    arguments.finish("", &Value::Null).map(|()| thinks)
}

/// A string, or a list of parts of these types.
pub fn text(fields: &mut Fields, key: &str, types: &[&'static str]) -> Result<String> {
    let part = |mut part: Fields| part.one_of("type", types).and_then(|_| part.required::<String>("text"));
    match fields.peek(key) {
        Value::Array(_) => Ok(fields.each(key, part)?.join("\n")),
        _ => fields.or_default(key),
    }
}

pub fn plain_message(role: &str, content: String) -> Message {
    Message { role: if role == "developer" { "system" } else { role }.into(), content, ..Message::default() }
}

/// Whether the last message is an assistant's text, which Anthropic and Ollama continue.
pub fn ends_with_a_prefill(messages: &[Message]) -> bool {
    messages.last().is_some_and(|last| last.role == "assistant" && last.tool_calls.is_empty())
}

pub fn message(mut fields: Fields) -> Result<Message> {
    let content = text(&mut fields, "content", &["text"])?;
    let message = Message {
        tool_calls: fields.each("tool_calls", tool_call)?,
        tool_call_id: fields.or_default("tool_call_id")?,
        tool_name: fields.or_default("tool_name")?,
        ..plain_message(&fields.required::<String>("role")?, content)
    };
    // These fields are ignored, because clients send an assistant's message back as they got it.
    let echoed = "name thinking reasoning reasoning_content refusal annotations parsed";
    fields.finish(echoed, &Value::Null).map(|()| message)
}

/// OpenAI's arguments are JSON in a string, and Ollama's are an object.
fn tool_call(mut fields: Fields) -> Result<ToolCall> {
    let mut function = fields.object("function")?;
    function.refuse_misspelt("name arguments")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) => text,
        other => other.map(|object| object.to_string()).unwrap_or_default(),
    };
    Ok(ToolCall { id: fields.or_default("id")?, name: function.required("name")?, arguments })
}

pub fn tool(fields: Fields) -> Result<Tool> {
    function(fields, "parameters")
}

pub fn function(mut fields: Fields, schema_key: &str) -> Result<Tool> {
    let is_nested = fields.has("function");
    let tool =
        Tool::take_from(&mut fields.map, schema_key).map_err(|error| fields.refuse(&error.field, error.complaint))?;
    if is_nested {
        fields.path += "function.";
    }
    fields.finish(TOOL_HINTS, &Value::Null).map(|()| tool)
}

/// Whether the reply has a text part. Empty text counts, unless there are tool calls instead.
pub fn has_text(generated: &Generated) -> bool {
    !generated.outcome.text.is_empty() || generated.outcome.tool_calls.is_empty()
}

/// One API's way to write a reply.
pub trait Writer: Events<Piece = Piece, Done = Done<Generated>> {
    fn whole(&self, done: &Done<Generated>) -> Value;
}

pub async fn reply(generation: Generation, writer: impl Writer, streamed: bool) -> Result<Response> {
    if streamed {
        return Ok(stream(writer, |pieces| generation.run(Some(pieces))));
    }
    let done = generation.run(None).await?;
    Ok(axum::Json(writer.whole(&done)).into_response())
}
