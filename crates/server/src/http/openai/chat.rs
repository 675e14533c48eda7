//! `/v1/chat/completions`

use super::{BOOKKEEPING, thinks, tool_choice, verbosity};
use crate::access::Caller;
use crate::http::{
    Failure, Result, Served,
    body::Object,
    chat::{self, Writer},
    extensions,
    fields::Fields,
    names,
    stream::{Events, Framing},
};
use axum::{Extension, extract::State};
use serde_json::{Value, json};
use std::num::NonZeroUsize;
use vivad_engine::{Constraint, Done, Finish, GenerateRequest, Generated, Llm, Piece, Rules};

pub async fn create(
    State(engine): Served,
    Extension(caller): Extension<Caller>,
    Object(mut fields, held): Object,
) -> Result {
    let model = names::chat(&engine, &fields.required::<String>("model")?)?;
    let max_tokens = fields.optional("max_completion_tokens")?.or(fields.optional("max_tokens")?);
    let has_effort = thinks(&mut fields, "reasoning_effort")?;
    let request = GenerateRequest {
        messages: fields.each("messages", chat::message)?,
        adapter: model.adapter,
        rules: Rules {
            constraint: constraint(fields.object("response_format")?)?,
            tools: fields.each("tools", chat::tool)?,
            tool_choice: tool_choice(&mut fields, |mut choice| choice.object("function")?.required("name"))?,
            max_tool_calls: (fields.optional("parallel_tool_calls")? == Some(false)).then_some(1),
            ..Rules::default()
        },
        sampling: chat::sampling(&mut fields)?,
        max_tokens: max_tokens.map(NonZeroUsize::get),
        stop: fields.strings("stop")?,
        think: chat::template_thinks(&mut fields)?.unwrap_or(has_effort),
        logprobs: fields.or_default("logprobs")?,
        cache_owner: caller.0,
        continue_final_message: fields.or_default("continue_final_message")?,
        ..GenerateRequest::default()
    };
    let request = extensions::read(&mut fields, request)?;
    let streamed = fields.or_default("stream")?;
    let mut stream_options = fields.object("stream_options")?;
    let with_usage = stream_options.or_default("include_usage")?;
    stream_options.finish("include_obfuscation continuous_usage_stats", &Value::Null)?;
    verbosity(&mut fields)?;
    let neutral = json!({"modalities": ["text"], "add_generation_prompt": !request.continue_final_message});
    fields.finish(BOOKKEEPING, &chat::neutral_options(neutral))?;
    let generation = engine.front::<Llm>()?.generate(request).await?;
    drop(held);
    let id = chat::new_id("chatcmpl-");
    let created = jiff::Timestamp::now().as_second();
    chat::reply(generation, Completion { id, created, model: model.name, with_usage }, streamed).await
}

fn constraint(mut format: Fields) -> Result<Option<Constraint>> {
    let constraint = match format.one_of("type", &["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => Some(chat::any_object()),
        _ => {
            let mut named = format.object("json_schema")?;
            let schema = named.required("schema")?;
            named.finish("name description strict", &Value::Null)?;
            Some(chat::json_schema(schema))
        }
    };
    format.finish("", &Value::Null).map(|()| constraint)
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
    fn whole(&self, done: &Done<Generated>) -> Value {
        let outcome = &done.value.outcome;
        let content = chat::has_text(&done.value).then_some(&outcome.text);
        let mut message = json!({"role": "assistant", "content": content});
        if !outcome.reasoning.is_empty() {
            message["reasoning_content"] = json!(outcome.reasoning);
        }
        if !outcome.tool_calls.is_empty() {
            message["tool_calls"] = tool_calls(&done.value).collect();
        }
        let choice = json!({"index": 0, "message": message, "logprobs": logprobs(&done.value), "finish_reason": finish_reason(&done.value)});
        let mut reply = self.envelope("chat.completion", json!([choice]));
        reply["usage"] = usage(&done.value);
        extensions::add_origin(&mut reply, done);
        reply
    }
}

impl Events for Completion {
    type Piece = Piece;
    type Done = Done<Generated>;
    const FRAMING: Framing = Framing::ServerSent;

    fn opening(&mut self) -> Vec<Value> {
        vec![self.chunk(json!({"role": "assistant", "content": ""}), None)]
    }

    fn piece(&mut self, piece: Piece) -> Vec<Value> {
        let delta = match piece {
            Piece::Text(text) => json!({"content": text}),
            Piece::Reasoning(text) => json!({"reasoning_content": text}),
        };
        vec![self.chunk(delta, None)]
    }

    fn closing(&mut self, done: &Done<Generated>) -> Vec<Value> {
        let calls = tool_calls(&done.value).enumerate().map(|(index, mut call)| {
            call["index"] = index.into();
            self.chunk(json!({"tool_calls": [call]}), None)
        });
        let mut last = self.chunk(json!({}), Some(finish_reason(&done.value)));
        last["choices"][0]["logprobs"] = logprobs(&done.value);
        extensions::add_origin(&mut last, done);
        let mut counts = self.envelope("chat.completion.chunk", json!([]));
        counts["usage"] = usage(&done.value);
        calls.chain([last]).chain(self.with_usage.then_some(counts)).chain(["[DONE]".into()]).collect()
    }

    fn failure(&mut self, failure: Failure) -> Value {
        failure.as_openai()
    }
}

fn tool_calls(generated: &Generated) -> impl Iterator<Item = Value> {
    generated.outcome.tool_calls.iter().map(
        |call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}),
    )
}

/// Null unless they were asked for.
fn logprobs(generated: &Generated) -> Value {
    let Some(tokens) = &generated.outcome.logprobs else { return Value::Null };
    let entry = |one: &vivad_engine::TokenLogprob| json!({"token": String::from_utf8_lossy(&one.bytes), "bytes": one.bytes, "logprob": one.logprob, "top_logprobs": []});
    json!({"content": tokens.iter().map(entry).collect::<Value>()})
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
