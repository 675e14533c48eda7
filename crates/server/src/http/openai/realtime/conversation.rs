//! The items of a session's conversation, which lives as long as its socket.

use crate::{
    MAX_ENTRIES,
    http::{Failure, Result, chat, fields::Fields, openai::responses::add_item},
};
use serde_json::{Map, Value, json};
use vivad_engine::{Engine, Message, Reservation};

/// An item's JSON is taken to fill this many times its length in memory.
const ITEM_COPIES: usize = 4;

struct Item {
    id: String,
    /// As the Responses API takes it. `None` for speech that has no text yet, and empty for speech that gave none.
    input: Option<Map<String, Value>>,
    bytes: usize,
}

pub struct Conversation {
    items: Vec<Item>,
    /// Rises with each change.
    pub version: u64,
    max_bytes: usize,
    held: Reservation,
}

impl Conversation {
    pub fn new(engine: &Engine) -> Self {
        let max_bytes = engine.config.limits.request_size.0 as usize;
        Self { items: Vec::new(), version: 0, max_bytes, held: engine.host_memory.live().empty_reservation() }
    }

    pub fn last_id(&self) -> Option<&str> {
        self.items.last().map(|item| item.id.as_str())
    }

    fn index_of(&self, id: &str, field: &str) -> Result<usize> {
        let index = self.items.iter().position(|item| item.id == id);
        index.ok_or_else(|| Failure::of_field(field.into(), "names no item of the conversation"))
    }

    /// Adds a client's item after the one named, or last. Gives its events.
    pub fn create(&mut self, mut item: Fields, previous_id: Option<String>) -> Result<Vec<Value>> {
        let id = item.optional("id")?.unwrap_or_else(|| chat::new_id("item_"));
        if self.items.iter().any(|other| other.id == id) {
            return Err(item.refuse("id", "is that of another item"));
        }
        if item.peek("type").is_null() || item.peek("type") == "message" {
            let role = item.one_of("role", &["user", "assistant", "system"])?;
            item.map.extend([("type".into(), json!("message")), ("role".into(), json!(role))]);
        }
        add_item(&mut Vec::new(), Fields { path: item.path.clone(), map: item.map.clone() })?;
        let index = match previous_id.as_deref() {
            None => self.items.len(),
            Some("root") => 0,
            Some(previous_id) => self.index_of(previous_id, "previous_item_id")? + 1,
        };
        let mut shown = Value::from(item.map.clone());
        let bytes = shown.to_string().len() + id.len();
        let all_bytes = bytes + self.items.iter().map(|item| item.bytes).sum::<usize>();
        if self.items.len() >= MAX_ENTRIES || all_bytes > self.max_bytes {
            let limits = format!("{MAX_ENTRIES} items and {} bytes, which is `limits.request_size`", self.max_bytes);
            return Err(Failure::invalid(format!("a conversation holds {limits}; delete some items")));
        }
        self.held.grow_to((ITEM_COPIES * all_bytes) as u64)?;
        shown["id"] = json!(id);
        shown["object"] = json!("realtime.item");
        shown["status"] = json!("completed");
        let previous_id = index.checked_sub(1).map(|previous| self.items[previous].id.as_str());
        let events = ["added", "done"].map(|verb| item_event(verb, previous_id, &shown)).into();
        self.items.insert(index, Item { id, input: Some(item.map), bytes });
        self.version += 1;
        Ok(events)
    }

    pub fn delete(&mut self, id: &str) -> Result<Value> {
        self.items.remove(self.index_of(id, "item_id")?);
        self.version += 1;
        Ok(json!({"type": "conversation.item.deleted", "item_id": id}))
    }

    /// Adds an item of the server's own, whose content is still to come. A full conversation, which no context holds
    /// unless most of it is empty, loses its first empty item or else its first.
    pub fn begin(&mut self, shown: &Value) -> Value {
        if self.items.len() >= MAX_ENTRIES {
            let is_empty = |item: &Item| item.input.as_ref().is_some_and(Map::is_empty);
            self.items.remove(self.items.iter().position(is_empty).unwrap_or(0));
        }
        let event = item_event("added", self.last_id(), shown);
        self.items.push(Item { id: shown["id"].as_str().unwrap_or_default().into(), input: None, bytes: 0 });
        self.version += 1;
        event
    }

    /// Gives such an item its content, unless the client has deleted it. An `input` that is no object adds no message.
    pub fn complete(&mut self, shown: &Value, input: &Value) -> Option<Value> {
        let index = self.items.iter().position(|item| shown["id"] == item.id)?;
        self.items[index].input = Some(input.as_object().cloned().unwrap_or_default());
        self.items[index].bytes = input.to_string().len();
        self.version += 1;
        Some(item_event("done", index.checked_sub(1).map(|previous| self.items[previous].id.as_str()), shown))
    }

    /// `None` while an item's content is still to come.
    pub fn messages(&self) -> Option<Vec<Message>> {
        let mut messages = Vec::new();
        for item in &self.items {
            let input = item.input.clone()?;
            if !input.is_empty() {
                add_item(&mut messages, input.into()).ok()?;
            }
        }
        Some(messages)
    }
}

fn item_event(verb: &str, previous_id: Option<&str>, item: &Value) -> Value {
    json!({"type": format!("conversation.item.{verb}"), "previous_item_id": previous_id, "item": item})
}
