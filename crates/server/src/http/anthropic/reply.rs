//! A reply as Anthropic's message, or as its events.

use crate::http::{
    Failure,
    chat::{self, Writer},
    extensions,
    stream::{Events, Framing},
};
use serde_json::{Value, json};
use vivad_engine::{Done, Finish, Generated, Piece, ToolCall, parse_json};

pub struct MessageWriter {
    id: String,
    model: String,
    prompt_tokens: usize,
    /// The number of content blocks that have been started.
    blocks: usize,
    /// The type of the last content block, until it is stopped.
    open_block: Option<Value>,
}

impl MessageWriter {
    pub fn new(model: String, prompt_tokens: usize) -> Self {
        Self { id: chat::new_id("msg_"), model, prompt_tokens, blocks: 0, open_block: None }
    }

    fn message(&self, content: Vec<Value>, usage: Value) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": null, "stop_sequence": null, "usage": usage,
        })
    }

    fn stop_block(&mut self) -> Option<Value> {
        self.open_block.take().map(|_| json!({"type": "content_block_stop", "index": self.blocks - 1}))
    }

    /// The events for one delta. They start with the empty `block`, unless a block of its type is already open.
    fn delta(&mut self, block: Value, delta: Value) -> Vec<Value> {
        let mut events = Vec::new();
        if self.open_block.as_ref() != Some(&block["type"]) {
            events.extend(self.stop_block());
            self.open_block = Some(block["type"].clone());
            events.push(json!({"type": "content_block_start", "index": self.blocks, "content_block": block}));
            self.blocks += 1;
        }
        events.push(json!({"type": "content_block_delta", "index": self.blocks - 1, "delta": delta}));
        events
    }
}

impl Writer for MessageWriter {
    fn whole(&self, done: &Done<Generated>) -> Value {
        let outcome = &done.value.outcome;
        let thinking = (!outcome.reasoning.is_empty()).then(|| thinking_block(&outcome.reasoning));
        let text = has_text(&done.value).then(|| text_block(&outcome.text));
        let calls = outcome
            .tool_calls
            .iter()
            .map(|call| tool_block(call, parse_json(call.arguments.as_bytes()).unwrap_or_default()));
        let mut message =
            self.message(thinking.into_iter().chain(text).chain(calls).collect(), final_usage(&done.value));
        message["stop_reason"] = stop_reason(&done.value).into();
        message["stop_sequence"] = json!(outcome.stop);
        extensions::add_origin(&mut message, done);
        message
    }
}

impl Events for MessageWriter {
    type Piece = Piece;
    type Done = Done<Generated>;
    const FRAMING: Framing = Framing::ServerSent;

    /// The opening usage reports no cached tokens, because prefix cache hits are known only at the end.
    fn opening(&mut self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message(Vec::new(), usage(self.prompt_tokens, 0, 0))})]
    }

    fn piece(&mut self, piece: Piece) -> Vec<Value> {
        match piece {
            Piece::Text(text) => self.delta(text_block(""), json!({"type": "text_delta", "text": text})),
            Piece::Reasoning(text) => {
                self.delta(thinking_block(""), json!({"type": "thinking_delta", "thinking": text}))
            }
        }
    }

    fn closing(&mut self, done: &Done<Generated>) -> Vec<Value> {
        let outcome = &done.value.outcome;
        let mut events = Vec::new();
        if outcome.text.is_empty() && has_text(&done.value) {
            events.extend(self.piece(Piece::Text(String::new())));
        }
        events.extend(self.stop_block());
        for call in &outcome.tool_calls {
            events.extend(self.delta(
                tool_block(call, json!({})),
                json!({"type": "input_json_delta", "partial_json": call.arguments}),
            ));
            events.extend(self.stop_block());
        }
        let delta = json!({"stop_reason": stop_reason(&done.value), "stop_sequence": outcome.stop});
        let mut last = json!({"type": "message_delta", "delta": delta, "usage": final_usage(&done.value)});
        extensions::add_origin(&mut last, done);
        events.extend([last, json!({"type": "message_stop"})]);
        events
    }

    fn failure(&mut self, failure: Failure) -> Value {
        failure.as_anthropic()
    }
}

/// A call with `max_tokens` 0 has no content at all.
fn has_text(generated: &Generated) -> bool {
    generated.outcome.tokens > 0 && chat::has_text(generated)
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn thinking_block(text: &str) -> Value {
    json!({"type": "thinking", "thinking": text, "signature": ""})
}

fn tool_block(call: &ToolCall, input: Value) -> Value {
    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
}

fn stop_reason(generated: &Generated) -> &'static str {
    match generated.outcome.finish {
        Finish::Stop if generated.outcome.stop.is_some() => "stop_sequence",
        Finish::Stop => "end_turn",
        Finish::Length => "max_tokens",
        Finish::ToolCalls => "tool_use",
    }
}

fn final_usage(generated: &Generated) -> Value {
    usage(generated.prompt_tokens, generated.cached_tokens, generated.outcome.tokens)
}

/// Anthropic's `input_tokens` leaves the cached ones out.
fn usage(prompt_tokens: usize, cached_tokens: usize, output_tokens: usize) -> Value {
    json!({
        "input_tokens": prompt_tokens - cached_tokens, "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0, "output_tokens": output_tokens,
    })
}
