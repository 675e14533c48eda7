//! What OpenAI's and Ollama's chat routes have in common.

use super::{Failure, Result, fields::Fields};
use crate::{
    guard::Status,
    streams::{Step, UNREAD, follow},
};
use axum::{
    Extension,
    body::Body,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use serde_json::{Map, Value, json};
use std::convert::Infallible;
use tokio::sync::mpsc;
use vivad_engine::{Constraint, Done, Generated, Generation, Message, Piece, Sampling, Tool, ToolCall};

pub fn any_object() -> Constraint {
    Constraint::JsonSchema(r#"{"type": "object"}"#.into())
}

pub fn sampling(fields: &mut Fields) -> Result<Sampling> {
    Ok(Sampling {
        temperature: fields.optional("temperature")?,
        top_p: fields.optional("top_p")?,
        top_k: fields.optional("top_k")?,
        presence_penalty: fields.optional("presence_penalty")?,
        // -1 asks for a random one.
        seed: fields.optional::<i64>("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned),
    })
}

pub fn message(mut fields: Fields) -> Result<Message> {
    let part = |mut part: Fields| part.one_of("type", &["text"]).and_then(|_| part.required::<String>("text"));
    let content = match fields.peek("content") {
        Value::Array(_) => fields.each("content", part)?.join("\n"),
        _ => fields.or_default("content")?,
    };
    let role: String = fields.required("role")?;
    let message = Message {
        role: if role == "developer" { "system".into() } else { role },
        content,
        tool_calls: fields.each("tool_calls", tool_call)?,
        tool_call_id: fields.or_default("tool_call_id")?,
    };
    // Clients send a reply back as they got it.
    let echoed = "name tool_name thinking reasoning reasoning_content refusal annotations parsed";
    fields.finish(echoed, &Value::Null).map(|()| message)
}

/// OpenAI's arguments are JSON in a string, and Ollama's are an object.
fn tool_call(mut fields: Fields) -> Result<ToolCall> {
    let mut function = fields.object("function")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) => text,
        other => other.map(|object| object.to_string()).unwrap_or_default(),
    };
    Ok(ToolCall { id: fields.or_default("id")?, name: function.required("name")?, arguments })
}

pub fn tool(mut fields: Fields) -> Result<Tool> {
    fields.one_of("type", &["function"])?;
    let mut function = fields.object("function")?;
    let parameters = function.optional("parameters")?.map(|schema| standard(schema).to_string());
    Ok(Tool {
        name: function.required("name")?,
        description: function.or_default("description")?,
        parameters: parameters.unwrap_or_default(),
    })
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

/// Adds what vivad says beyond either API.
pub fn add_origin(reply: &mut Value, done: &Done<Generated>) {
    let citations = done.value.outcome.citations.iter().map(
        |one| json!({"pointer": one.pointer, "source": one.source, "start": one.range.start, "end": one.range.end}),
    );
    (reply["citations"], reply["provenance"]) = (citations.collect(), json!(done.provenance));
}

/// One API's way to write a reply.
pub trait Writer: Send + 'static {
    const STREAM_TYPE: &str;

    fn whole(&self, done: &Done<Generated>) -> Value;
    fn opening(&self) -> String;
    fn piece(&self, piece: Piece) -> String;
    fn closing(&self, done: &Done<Generated>) -> String;
    fn failure(&self, failure: Failure) -> String;
}

pub async fn reply<W: Writer>(generation: Generation, writer: W, streamed: bool) -> Result<Response> {
    if !streamed {
        let done = generation.run(None).await?;
        return Ok(axum::Json(writer.whole(&done)).into_response());
    }
    let ((sender, pieces), opening) = (mpsc::channel(UNREAD), writer.opening());
    let status = Status::default();
    let extension = Extension(status.clone());
    let rest = follow(pieces, generation.run(Some(sender))).map(move |step| {
        let (code, text) = match step {
            Step::Event(piece) => return writer.piece(piece),
            Step::End(Ok(Ok(done))) => (StatusCode::OK, writer.closing(&done)),
            Step::End(Ok(Err(error)) | Err(error)) => {
                let failure = Failure::from(error);
                (failure.status, writer.failure(failure))
            }
        };
        status.get_or_init(|| code.as_str().into());
        text
    });
    let body = Body::from_stream(futures::stream::iter([opening]).chain(rest).map(Ok::<_, Infallible>));
    Ok(([(CONTENT_TYPE, W::STREAM_TYPE), (CACHE_CONTROL, "no-cache")], extension, body).into_response())
}
