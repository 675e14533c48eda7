//! `/v1/chat/completions`

use crate::http::{
    Failure, Result, Served,
    body::Object,
    chat::{self, Writer},
    fields::Fields,
    names,
};
use axum::extract::State;
use serde_json::{Map, Value, json};
use std::num::NonZeroUsize;
use vivad_engine::{Constraint, Done, Finish, GenerateRequest, Generated, Piece, Rules, ToolChoice};

const IGNORED: &str = "user metadata store service_tier prompt_cache_key prompt_cache_retention safety_identifier";

pub async fn create(State(engine): Served, Object(mut fields, held): Object) -> Result {
    let model = names::chat(&engine, &fields.required::<String>("model")?)?;
    let max_tokens = fields.optional("max_completion_tokens")?.or(fields.optional("max_tokens")?);
    let request = GenerateRequest {
        messages: fields.each("messages", chat::message)?,
        adapter: model.adapter,
        rules: Rules {
            constraint: constraint(fields.object("response_format")?)?,
            tools: fields.each("tools", chat::tool)?,
            tool_choice: tool_choice(&mut fields)?,
            max_tool_calls: (fields.optional("parallel_tool_calls")? == Some(false)).then_some(1),
            sources: fields.or_default("sources")?,
        },
        sampling: chat::sampling(&mut fields)?,
        max_tokens: max_tokens.map(NonZeroUsize::get),
        stop: fields.strings("stop")?,
        think: fields.one_of("reasoning_effort", &["none", "minimal", "low", "medium", "high"])? != "none",
        ..GenerateRequest::default()
    };
    let (streamed, with_usage) =
        (fields.or_default("stream")?, fields.object("stream_options")?.or_default("include_usage")?);
    let neutral = json!({"n": 1, "frequency_penalty": 0, "logprobs": false, "top_logprobs": 0, "modalities": ["text"]});
    fields.finish(IGNORED, &neutral)?;
    let generation = engine.generate(request).await?;
    drop(held);
    let (id, created) = (format!("chatcmpl-{:016x}", rand::random::<u64>()), jiff::Timestamp::now().as_second());
    chat::reply(generation, Completion { id, created, model: model.name, with_usage }, streamed).await
}

fn constraint(mut format: Fields) -> Result<Option<Constraint>> {
    let constraint = match format.one_of("type", &["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => Some(chat::any_object()),
        _ => {
            let schema: Map<_, _> = format.object("json_schema")?.required("schema")?;
            Some(Constraint::JsonSchema(Value::from(schema).to_string()))
        }
    };
    format.finish("", &Value::Null).map(|()| constraint)
}

fn tool_choice(fields: &mut Fields) -> Result<ToolChoice> {
    if fields.peek("tool_choice").is_object() {
        let mut choice = fields.object("tool_choice")?;
        choice.one_of("type", &["function"])?;
        return Ok(ToolChoice::Named(choice.object("function")?.required("name")?));
    }
    Ok(match fields.one_of("tool_choice", &["auto", "required", "none"])? {
        "auto" => ToolChoice::Auto,
        "required" => ToolChoice::Required,
        _ => ToolChoice::None,
    })
}

struct Completion {
    id: String,
    created: i64,
    model: String,
    with_usage: bool,
}

impl Completion {
    fn envelope(&self, object: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    fn chunk(&self, delta: Value, finish: Option<&str>) -> Value {
        self.envelope("chat.completion.chunk", json!([{"index": 0, "delta": delta, "finish_reason": finish}]))
    }
}

impl Writer for Completion {
    const STREAM_TYPE: &str = "text/event-stream";

    fn whole(&self, done: &Done<Generated>) -> Value {
        let outcome = &done.value.outcome;
        let content = Some(&outcome.text).filter(|text| !text.is_empty() || outcome.tool_calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content});
        if !outcome.reasoning.is_empty() {
            message["reasoning_content"] = json!(outcome.reasoning);
        }
        if !outcome.tool_calls.is_empty() {
            message["tool_calls"] = tool_calls(&done.value).collect();
        }
        let choice = json!({"index": 0, "message": message, "finish_reason": finish_reason(&done.value)});
        let mut reply = self.envelope("chat.completion", json!([choice]));
        reply["usage"] = usage(&done.value);
        chat::add_origin(&mut reply, done);
        reply
    }

    fn opening(&self) -> String {
        event(self.chunk(json!({"role": "assistant", "content": ""}), None))
    }

    fn piece(&self, piece: Piece) -> String {
        let delta = match piece {
            Piece::Text(text) => json!({"content": text}),
            Piece::Reasoning(text) => json!({"reasoning_content": text}),
        };
        event(self.chunk(delta, None))
    }

    fn closing(&self, done: &Done<Generated>) -> String {
        let calls = tool_calls(&done.value).enumerate().map(|(index, mut call)| {
            call["index"] = index.into();
            self.chunk(json!({"tool_calls": [call]}), None)
        });
        let mut last = self.chunk(json!({}), Some(finish_reason(&done.value)));
        chat::add_origin(&mut last, done);
        let mut counts = self.envelope("chat.completion.chunk", json!([]));
        counts["usage"] = usage(&done.value);
        calls.chain([last]).chain(self.with_usage.then_some(counts)).map(event).chain([event("[DONE]")]).collect()
    }

    fn failure(&self, failure: Failure) -> String {
        event(failure.as_openai())
    }
}

fn event(data: impl std::fmt::Display) -> String {
    format!("data: {data}\n\n")
}

fn tool_calls(generated: &Generated) -> impl Iterator<Item = Value> {
    generated.outcome.tool_calls.iter().map(
        |call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}),
    )
}

fn finish_reason(generated: &Generated) -> &'static str {
    match generated.outcome.finish {
        Finish::Stop => "stop",
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
    }
}

fn usage(Generated { outcome, prompt_tokens, cached_tokens, .. }: &Generated) -> Value {
    json!({
        "prompt_tokens": prompt_tokens, "completion_tokens": outcome.tokens, "total_tokens": prompt_tokens + outcome.tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}
