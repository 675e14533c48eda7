//! A reply as a response object, or as its events.

use crate::http::{
    Failure,
    chat::{self, Writer},
    extensions,
    stream::{Events, Framing},
};
use serde_json::{Map, Value, json};
use vivad_engine::{Done, Finish, Generated, Piece, ToolCall};

/// An output item that holds one part of text.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

impl Kind {
    fn part_type(self) -> &'static str {
        if self == Self::Reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(self, text: &str) -> Value {
        match self {
            Self::Reasoning => json!({"type": self.part_type(), "text": text}),
            Self::Message => json!({"type": self.part_type(), "text": text, "annotations": [], "logprobs": []}),
        }
    }
}

pub struct ResponseWriter {
    /// The shared suffix of the ids of the response and its items.
    id: String,
    created: i64,
    model: String,
    echoed: Map<String, Value>,
    events: usize,
    finished_items: usize,
    /// The item being streamed, with its text so far.
    open: Option<(Kind, String)>,
}

impl ResponseWriter {
    pub fn new(model: String, echoed: Map<String, Value>) -> Self {
        let created = jiff::Timestamp::now().as_second();
        Self { id: chat::new_id(""), created, model, echoed, events: 0, finished_items: 0, open: None }
    }

    fn response(&self, status: &str, output: Vec<Value>) -> Value {
        let mut response = json!({
            "id": format!("resp_{}", self.id), "object": "response", "created_at": self.created, "model": self.model,
            "status": status, "output": output, "error": null, "incomplete_details": null, "store": false,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        self.echoed.iter().for_each(|(key, value)| response[key] = value.clone());
        response
    }

    fn item(&self, kind: Kind, text: Option<&str>, status: &str) -> Value {
        let content = Vec::from_iter(text.map(|text| kind.part(text)));
        let mut item = match kind {
            Kind::Reasoning => json!({"id": format!("rs_{}", self.id), "type": "reasoning", "summary": []}),
            Kind::Message => json!({"id": format!("msg_{}", self.id), "type": "message", "role": "assistant"}),
        };
        item["status"] = status.into();
        item["content"] = content.into();
        item
    }

    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        fields["type"] = name.into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        fields
    }

    /// An event about the item that is being streamed.
    fn item_event(&mut self, name: &str, mut fields: Value) -> Value {
        fields["output_index"] = self.finished_items.into();
        self.event(&format!("response.{name}"), fields)
    }

    fn part_event(&mut self, kind: Kind, name: &str, mut fields: Value) -> Value {
        fields["item_id"] = self.item(kind, None, "")["id"].take();
        fields["content_index"] = 0.into();
        self.item_event(name, fields)
    }

    fn close_item(&mut self, status: &str) -> Vec<Value> {
        let Some((kind, text)) = self.open.take() else { return Vec::new() };
        let item = self.item(kind, Some(&text), status);
        let events = vec![
            self.part_event(kind, &format!("{}.done", kind.part_type()), json!({"text": text, "logprobs": []})),
            self.part_event(kind, "content_part.done", json!({"part": kind.part(&text)})),
            self.item_event("output_item.done", json!({"item": item})),
        ];
        self.finished_items += 1;
        events
    }

    fn call_events(&mut self, call: &ToolCall) -> [Value; 4] {
        let item = call_item(call, &call.arguments, "completed");
        let arguments = json!({"item_id": item["id"], "name": call.name, "arguments": call.arguments});
        let events = [
            self.item_event("output_item.added", json!({"item": call_item(call, "", "in_progress")})),
            self.item_event("function_call_arguments.delta", json!({"item_id": item["id"], "delta": call.arguments})),
            self.item_event("function_call_arguments.done", arguments),
            self.item_event("output_item.done", json!({"item": item})),
        ];
        self.finished_items += 1;
        events
    }
}

impl Writer for ResponseWriter {
    fn whole(&self, done: &Done<Generated>) -> Value {
        let Generated { outcome, prompt_tokens, cached_tokens, .. } = &done.value;
        let status = status(&done.value);
        let reasoning =
            (!outcome.reasoning.is_empty()).then(|| self.item(Kind::Reasoning, Some(&outcome.reasoning), "completed"));
        let message = chat::has_text(&done.value).then(|| self.item(Kind::Message, Some(&outcome.text), status));
        let calls = outcome.tool_calls.iter().map(|call| call_item(call, &call.arguments, "completed"));
        let mut response = self.response(status, reasoning.into_iter().chain(message).chain(calls).collect());
        if outcome.finish == Finish::Length {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": prompt_tokens, "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.tokens, "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": prompt_tokens + outcome.tokens,
        });
        extensions::add_origin(&mut response, done);
        response
    }
}

impl Events for ResponseWriter {
    type Piece = Piece;
    type Done = Done<Generated>;
    const FRAMING: Framing = Framing::ServerSent;

    fn opening(&mut self) -> Vec<Value> {
        let fields = json!({"response": self.response("in_progress", Vec::new())});
        vec![self.event("response.created", fields.clone()), self.event("response.in_progress", fields)]
    }

    fn piece(&mut self, piece: Piece) -> Vec<Value> {
        let (kind, delta) = match piece {
            Piece::Reasoning(text) => (Kind::Reasoning, text),
            Piece::Text(text) => (Kind::Message, text),
        };
        let mut events = Vec::new();
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            events = self.close_item("completed");
            events.push(self.item_event("output_item.added", json!({"item": self.item(kind, None, "in_progress")})));
            events.push(self.part_event(kind, "content_part.added", json!({"part": kind.part("")})));
        }
        self.open.get_or_insert((kind, String::new())).1 += &delta;
        events.push(self.part_event(
            kind,
            &format!("{}.delta", kind.part_type()),
            json!({"delta": delta, "logprobs": []}),
        ));
        events
    }

    fn closing(&mut self, done: &Done<Generated>) -> Vec<Value> {
        let outcome = &done.value.outcome;
        let status = status(&done.value);
        let mut events = Vec::new();
        if outcome.text.is_empty() && chat::has_text(&done.value) {
            events = self.piece(Piece::Text(String::new()));
        }
        events.extend(self.close_item(if chat::has_text(&done.value) { status } else { "completed" }));
        events.extend(outcome.tool_calls.iter().flat_map(|call| self.call_events(call)));
        events.push(self.event(&format!("response.{status}"), json!({"response": self.whole(done)})));
        events
    }

    /// The error's fields appear twice. The API has them in the event itself, but OpenAI's client raises only on a
    /// nested `error`.
    fn failure(&mut self, failure: Failure) -> Value {
        let mut fields = failure.as_openai();
        for key in ["message", "code", "param"] {
            fields[key] = fields["error"][key].clone();
        }
        self.event("error", fields)
    }
}

fn call_item(call: &ToolCall, arguments: &str, status: &str) -> Value {
    json!({
        "id": format!("fc_{}", call.id), "type": "function_call", "call_id": call.id, "name": call.name,
        "arguments": arguments, "status": status,
    })
}

fn status(generated: &Generated) -> &'static str {
    if generated.outcome.finish == Finish::Length { "incomplete" } else { "completed" }
}
