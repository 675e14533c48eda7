//! Parses the events that a client sends.

use super::session::Dialect;
use crate::http::{Failure, Result, fields::Fields};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::Value;
use vivad_engine::{JsonShape, parse_json};

const MAX_VALUES: u64 = 4096;
/// A session's settings and its items are sent back, and have to fit the write buffer.
const MAX_UPDATE_BYTES: usize = 1 << 20;
const MAX_ID_BYTES: usize = 512;
const TYPES: [&str; 9] = [
    "input_audio_buffer.append",
    "input_audio_buffer.commit",
    "input_audio_buffer.clear",
    "session.update",
    "transcription_session.update",
    "conversation.item.create",
    "conversation.item.delete",
    "response.create",
    "response.cancel",
];

pub enum Command {
    Append(Bytes),
    Commit,
    Clear,
    Update { session: Fields, dialect: Dialect },
    Conversation(ConversationCommand),
}

pub enum ConversationCommand {
    CreateItem { item: Fields, previous_id: Option<String> },
    DeleteItem { id: String },
    CreateResponse(Fields),
    CancelResponse { id: Option<String> },
}

pub struct ClientEvent {
    /// The client's `event_id`, which an error names.
    pub id: Option<String>,
    pub command: Result<Command>,
}

impl ClientEvent {
    pub fn parse(text: &str) -> Self {
        match object(text) {
            Ok(fields) => {
                let id = fields.peek("event_id").as_str().filter(|id| id.len() <= MAX_ID_BYTES).map(String::from);
                Self { id, command: command(fields, text.len()) }
            }
            Err(failure) => Self { id: None, command: Err(failure) },
        }
    }

    pub fn binary() -> Self {
        let advice = "an event is JSON in a text message; send audio as base64 in `input_audio_buffer.append`";
        Self { id: None, command: Err(Failure::invalid(advice)) }
    }
}

fn object(text: &str) -> Result<Fields> {
    let values = JsonShape::of(text.as_bytes()).values;
    if values > MAX_VALUES {
        return Err(Failure::invalid(format!("the event has {values} JSON values, and the limit is {MAX_VALUES}")));
    }
    match parse_json(text.as_bytes()) {
        Ok(Value::Object(map)) => Ok(map.into()),
        Ok(_) => Err(Failure::invalid("the event is not a JSON object")),
        Err(error) => Err(Failure::invalid(format!("the event is not JSON: {error}"))),
    }
}

fn command(mut fields: Fields, bytes: usize) -> Result<Command> {
    if fields.peek("type").is_null() {
        return Err(fields.refuse("type", "is missing"));
    }
    let command = match fields.one_of("type", &TYPES)? {
        "input_audio_buffer.append" => {
            let audio = BASE64_STANDARD.decode(fields.required::<String>("audio")?);
            Command::Append(audio.map_err(|_| fields.refuse("audio", "must be base64"))?.into())
        }
        "input_audio_buffer.commit" => Command::Commit,
        "input_audio_buffer.clear" => Command::Clear,
        name if bytes > MAX_UPDATE_BYTES => {
            let key = ["session", "item"].into_iter().find(|key| name.contains(key)).unwrap_or("response");
            return Err(fields.refuse(key, &format!("has more than {MAX_UPDATE_BYTES} bytes")));
        }
        "conversation.item.create" => Command::Conversation(ConversationCommand::CreateItem {
            item: fields.object("item")?,
            previous_id: fields.optional("previous_item_id")?,
        }),
        "conversation.item.delete" => {
            Command::Conversation(ConversationCommand::DeleteItem { id: fields.required("item_id")? })
        }
        "response.create" => Command::Conversation(ConversationCommand::CreateResponse(fields.object("response")?)),
        "response.cancel" => {
            Command::Conversation(ConversationCommand::CancelResponse { id: fields.optional("response_id")? })
        }
        "session.update" => Command::Update { session: fields.object("session")?, dialect: Dialect::Current },
        _ => Command::Update { session: fields.object("session")?, dialect: Dialect::Beta },
    };
    fields.finish("event_id", &Value::Null)?;
    Ok(command)
}
