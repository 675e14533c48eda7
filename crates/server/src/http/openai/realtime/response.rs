//! One response, as OpenAI's events.

use super::conversation::Conversation;
use crate::http::{Failure, chat};
use serde_json::{Value, json};
use vivad_engine::{Done, Finish, Generated, ToolCall};

pub enum Ending {
    Done(Box<Done<Generated>>),
    Failed(Failure),
    /// With OpenAI's name for the reason.
    Cancelled(&'static str),
}

pub struct Response {
    pub id: String,
    metadata: Value,
    /// The id and the text so far of its message, once that has begun.
    message: Option<(String, String)>,
    output: Vec<Value>,
}

impl Response {
    pub fn new(metadata: Value) -> Self {
        Self { id: chat::new_id("resp_"), metadata, message: None, output: Vec::new() }
    }

    pub fn created(&self) -> Value {
        json!({"type": "response.created", "response": self.shown("in_progress", Value::Null)})
    }

    fn shown(&self, status: &str, details: Value) -> Value {
        json!({
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": self.output,
            "output_modalities": ["text"],
            "metadata": self.metadata,
        })
    }

    /// An event of the output item that is being written.
    fn event(&self, name: &str, mut fields: Value) -> Value {
        fields["type"] = json!(format!("response.{name}"));
        fields["response_id"] = json!(self.id);
        fields["output_index"] = json!(self.output.len());
        fields
    }

    fn text_event(&self, name: &str, item_id: &str, key: &str, value: Value) -> Value {
        self.event(name, json!({"item_id": item_id, "content_index": 0, key: value}))
    }

    pub fn add_text(&mut self, piece: &str, conversation: &mut Conversation) -> Vec<Value> {
        let mut events = Vec::new();
        let (id, text) = self.message.take().unwrap_or_else(|| {
            let id = chat::new_id("item_");
            let item = message(&id, "in_progress", json!([]));
            events.push(self.event("output_item.added", json!({"item": item})));
            events.push(conversation.begin(&item));
            events.push(self.text_event("content_part.added", &id, "part", json!({"type": "text", "text": ""})));
            (id, String::new())
        });
        events.push(self.text_event("output_text.delta", &id, "delta", json!(piece)));
        self.message = Some((id, text + piece));
        events
    }

    fn complete(&mut self, item: Value, conversation: &mut Conversation, events: &mut Vec<Value>) {
        events.extend(conversation.complete(&item, &item));
        events.push(self.event("output_item.done", json!({"item": item})));
        self.output.push(item);
    }

    fn add_call(&mut self, call: &ToolCall, conversation: &mut Conversation, events: &mut Vec<Value>) {
        let ToolCall { id: call_id, name, arguments } = call;
        let id = chat::new_id("item_");
        let item = |status: &str, arguments: &str| {
            json!({
                "id": id,
                "object": "realtime.item",
                "type": "function_call",
                "status": status,
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            })
        };
        events.extend([
            self.event("output_item.added", json!({"item": item("in_progress", "")})),
            conversation.begin(&item("in_progress", "")),
            self.event("function_call_arguments.delta", json!({"item_id": id, "call_id": call_id, "delta": arguments})),
            self.event(
                "function_call_arguments.done",
                json!({"item_id": id, "call_id": call_id, "name": name, "arguments": arguments}),
            ),
        ]);
        self.complete(item("completed", arguments), conversation, events);
    }

    /// The text so far stays in the conversation, however the response ends.
    pub fn end(mut self, ending: Ending, conversation: &mut Conversation) -> Vec<Value> {
        let (status, details) = match &ending {
            Ending::Done(done) if done.value.outcome.finish != Finish::Length => ("completed", Value::Null),
            Ending::Done(_) => ("incomplete", json!({"type": "incomplete", "reason": "max_output_tokens"})),
            Ending::Failed(failure) => ("failed", json!({"type": "failed", "error": failure.as_openai()["error"]})),
            Ending::Cancelled(reason) => ("cancelled", json!({"type": "cancelled", "reason": reason})),
        };
        let mut events = Vec::new();
        if let Some((id, text)) = self.message.take() {
            events.push(self.text_event("output_text.done", &id, "text", json!(text)));
            events.push(self.text_event("content_part.done", &id, "part", json!({"type": "text", "text": text})));
            let status = if status == "completed" { status } else { "incomplete" };
            self.complete(
                message(&id, status, json!([{"type": "output_text", "text": text}])),
                conversation,
                &mut events,
            );
        }
        if let Ending::Done(done) = &ending {
            for call in &done.value.outcome.tool_calls {
                self.add_call(call, conversation, &mut events);
            }
        }
        let mut response = self.shown(status, details);
        if let Ending::Done(done) = &ending {
            let Generated { prompt_tokens, cached_tokens, outcome, .. } = &done.value;
            response["usage"] = json!({
                "input_tokens": prompt_tokens,
                "output_tokens": outcome.tokens,
                "total_tokens": prompt_tokens + outcome.tokens,
                "input_token_details": {"text_tokens": prompt_tokens, "cached_tokens": cached_tokens},
                "output_token_details": {"text_tokens": outcome.tokens},
            });
            response["provenance"] = json!(done.provenance);
        }
        events.push(json!({"type": "response.done", "response": response}));
        events
    }
}

fn message(id: &str, status: &str, content: Value) -> Value {
    json!({"id": id, "object": "realtime.item", "type": "message", "role": "assistant", "status": status, "content": content})
}
