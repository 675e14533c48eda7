//! `/api/chat` and `/api/generate`

use super::IGNORED_OPTIONS;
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
use axum::{Extension, Json, extract::State, response::IntoResponse};
use serde_json::{Value, json};
use std::time::{Duration, Instant};
use vivad_engine::{
    Constraint, Done, Engine, Finish, GenerateRequest, Generated, Llm, Message, Piece, Rules, Sampling, ToolCall,
    parse_json,
};

/// Ollama's default for `repeat_last_n`.
const REPETITION_WINDOW: i64 = 64;

pub async fn chat(State(engine): Served, Extension(caller): Extension<Caller>, mut body: Object) -> Result {
    let messages = body.0.each("messages", chat::message)?;
    respond(&engine, caller, body, messages, true).await
}

pub async fn generate(State(engine): Served, Extension(caller): Extension<Caller>, mut body: Object) -> Result {
    let system: String = body.0.or_default("system")?;
    let prompt: String = body.0.or_default("prompt")?;
    let turns = if prompt.is_empty() { Vec::new() } else { vec![("system", system), ("user", prompt)] };
    let turns = turns.into_iter().filter(|(_, content)| !content.is_empty());
    let messages = turns.map(|(role, content)| chat::plain_message(role, content));
    respond(&engine, caller, body, messages.collect(), false).await
}

async fn respond(
    engine: &Engine,
    caller: Caller,
    Object(mut fields, held): Object,
    messages: Vec<Message>,
    is_chat: bool,
) -> Result {
    let start = Instant::now();
    let model = names::chat(engine, &fields.required::<String>("model")?)?;
    let mut options = fields.object("options")?;
    let think = match fields.peek("think") {
        Value::String(_) => fields.one_of("think", &["low", "medium", "high", "max"]).map(|_| true)?,
        _ => fields.or_default("think")?,
    };
    let continue_final_message = chat::ends_with_a_prefill(&messages);
    // A negative `repeat_last_n` means the whole context.
    let repetition_window = options.optional("repeat_last_n")?.unwrap_or(REPETITION_WINDOW).try_into().ok();
    let request = GenerateRequest {
        messages,
        adapter: model.adapter,
        rules: Rules {
            constraint: constraint(&mut fields)?,
            tools: if is_chat { fields.each("tools", chat::tool)? } else { Vec::new() },
            ..Rules::default()
        },
        sampling: Sampling { repetition_window, ..chat::sampling(&mut options)? },
        // A negative `num_predict` means as many tokens as the context has room for.
        max_tokens: options
            .optional::<i64>("num_predict")?
            .filter(|&n| n != 0)
            .map(|n| n.try_into().unwrap_or(usize::MAX)),
        stop: options.strings("stop")?,
        // Thinking is off when an assistant's message is continued, because its text already follows any reasoning.
        think: think && !continue_final_message,
        continue_final_message,
        cache_owner: caller.0,
        ..GenerateRequest::default()
    };
    let request = extensions::read(&mut fields, request)?;
    options.finish(IGNORED_OPTIONS, &chat::neutral_options(json!({})))?;
    let streamed = fields.optional("stream")?.unwrap_or(true);
    let writer = Lines { model: model.name, is_chat, start };
    fields.finish(
        "keep_alive",
        &json!({"raw": false, "logprobs": false, "top_logprobs": 0, "truncate": false, "shift": false}),
    )?;
    // This is how Ollama's clients ask for a model to be loaded.
    if request.messages.is_empty() {
        let mut reply = writer.part("", "", &[]);
        reply["done"] = true.into();
        reply["done_reason"] = "load".into();
        return Ok(Json(reply).into_response());
    }
    let generation = engine.front::<Llm>()?.generate(request).await?;
    drop(held);
    chat::reply(generation, writer, streamed).await
}

fn constraint(fields: &mut Fields) -> Result<Option<Constraint>> {
    match fields.value("format").filter(|format| format != "") {
        None => Ok(None),
        Some(format) if format == "json" => Ok(Some(chat::any_object())),
        Some(schema) if schema.is_object() => Ok(Some(Constraint::JsonSchema(schema.to_string()))),
        Some(_) => Err(fields.refuse("format", "must be \"json\" or a JSON Schema")),
    }
}

struct Lines {
    model: String,
    is_chat: bool,
    start: Instant,
}

impl Lines {
    fn part(&self, text: &str, thinking: &str, calls: &[ToolCall]) -> Value {
        let mut part = json!({"model": self.model, "created_at": jiff::Timestamp::now().to_string(), "done": false});
        let (said, key) = if self.is_chat {
            part["message"] = json!({"role": "assistant"});
            (&mut part["message"], "content")
        } else {
            (&mut part, "response")
        };
        said[key] = text.into();
        if !thinking.is_empty() {
            said["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            let call = |(index, call): (usize, &ToolCall)| {
                let arguments = parse_json(call.arguments.as_bytes()).ok();
                json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}})
            };
            said["tool_calls"] = calls.iter().enumerate().map(call).collect();
        }
        part
    }

    fn last(&self, mut part: Value, done: &Done<Generated>) -> Value {
        let Generated { outcome, prompt_tokens, prefill, .. } = &done.value;
        let decode = Duration::from_secs_f32(done.timing.compute_ms() / 1000.0).saturating_sub(*prefill);
        // Durations are at least 1 ns, because clients divide by them.
        let nanoseconds = |time: Duration| (time.as_nanos() as u64).max(1);
        let reason = if matches!(outcome.finish, Finish::Length) { "length" } else { "stop" };
        let end = json!({
            "done": true, "done_reason": reason, "total_duration": nanoseconds(self.start.elapsed()), "load_duration": 0,
            "prompt_eval_count": prompt_tokens, "prompt_eval_duration": nanoseconds(*prefill),
            "eval_count": outcome.tokens, "eval_duration": nanoseconds(decode),
        });
        end.as_object().into_iter().flatten().for_each(|(key, value)| part[key] = value.clone());
        extensions::add_origin(&mut part, done);
        part
    }
}

impl Writer for Lines {
    fn whole(&self, done: &Done<Generated>) -> Value {
        let outcome = &done.value.outcome;
        self.last(self.part(&outcome.text, &outcome.reasoning, &outcome.tool_calls), done)
    }
}

impl Events for Lines {
    type Piece = Piece;
    type Done = Done<Generated>;
    const FRAMING: Framing = Framing::Lines;

    fn piece(&mut self, piece: Piece) -> Vec<Value> {
        vec![match piece {
            Piece::Text(text) => self.part(&text, "", &[]),
            Piece::Reasoning(text) => self.part("", &text, &[]),
        }]
    }

    fn closing(&mut self, done: &Done<Generated>) -> Vec<Value> {
        let calls = Some(&done.value.outcome.tool_calls).filter(|calls| !calls.is_empty());
        calls
            .map(|calls| self.part("", "", calls))
            .into_iter()
            .chain([self.last(self.part("", "", &[]), done)])
            .collect()
    }

    fn failure(&mut self, failure: Failure) -> Value {
        failure.as_ollama()
    }
}
