//! Writes to the socket: the interview's events, the replies to the client's, and the close frame.

use super::{
    client_events::ConversationCommand,
    responder::Responder,
    server_events::{self, ServerEvents},
    session::Session,
};
use crate::http::Failure;
use axum::{
    extract::ws::{CloseFrame, Message, WebSocket, close_code},
    http::StatusCode,
};
use futures::{SinkExt, stream::SplitSink};
use serde_json::Value;
use std::time::Duration;
use tokio::{sync::mpsc, time::timeout};
use vivad_engine::{ReplyEvent, Report};

/// A client that takes no message for this long is cut off.
const TIMEOUT: Duration = Duration::from_secs(60);
/// RFC 6455's limit for the reason in a close frame.
const MAX_REASON_BYTES: usize = 123;

/// What the reader passes to the writer.
pub enum Reply {
    Event(Value),
    Updated {
        event: Value,
        session: Box<Session>,
    },
    /// With the id of the client's event.
    Conversation(ConversationCommand, Option<String>),
    ClientLeft,
}

/// Why nothing more can be sent.
pub enum Gone {
    Left,
    Stalled,
}

pub struct Writer {
    sink: SplitSink<WebSocket, Message>,
    server_events: ServerEvents,
    responder: Option<Responder>,
}

impl Writer {
    pub fn new(sink: SplitSink<WebSocket, Message>, server_events: ServerEvents, responder: Option<Responder>) -> Self {
        Self { sink, server_events, responder }
    }

    /// Returns when the interview has ended and its last event is sent.
    pub async fn run(
        &mut self,
        created: Value,
        mut events: mpsc::Receiver<Report>,
        mut replies: mpsc::Receiver<Reply>,
    ) -> Result<(), Gone> {
        self.send_event(created).await?;
        loop {
            let outgoing = tokio::select! {
                // The events of earlier inputs go before a reply.
                biased;
                event = events.recv() => match event {
                    Some(report) => self.follow(report),
                    None => return Ok(()),
                },
                Some(reply) = replies.recv() => match reply {
                    Reply::Event(event) => vec![event],
                    Reply::Updated { event, session } => {
                        self.server_events.update(&session);
                        if let Some(responder) = &mut self.responder {
                            responder.update(*session);
                        }
                        vec![event]
                    }
                    Reply::Conversation(command, id) => {
                        self.obey(command).unwrap_or_else(|failure| vec![server_events::error(&failure, id)])
                    }
                    Reply::ClientLeft => return Err(Gone::Left),
                },
                Some(event) = next_event(&mut self.responder) => {
                    self.responder.as_mut().map(|responder| responder.write(event)).unwrap_or_default()
                }
            };
            for event in outgoing {
                self.send_event(event).await?;
            }
        }
    }

    fn follow(&mut self, Report { answer_index, event, .. }: Report) -> Vec<Value> {
        let last_item_id = self.responder.as_ref().and_then(Responder::last_item_id);
        let mut events = self.server_events.of(answer_index, &event, last_item_id);
        if let Some(responder) = &mut self.responder {
            events.extend(responder.follow(answer_index, &self.server_events.item_id(answer_index), event));
        }
        events
    }

    fn obey(&mut self, command: ConversationCommand) -> Result<Vec<Value>, Failure> {
        let complaint = "needs a `realtime` session; connect without `intent=transcription`";
        self.responder.as_mut().ok_or_else(|| Failure::of_field("type".into(), complaint))?.obey(command)
    }

    /// Closes the socket for a failure. LiveKit gives up after an `error` event but reconnects after a bare close, so a
    /// transient failure sends no `error`.
    pub async fn close(&mut self, failure: &Failure) {
        let code = match failure.status {
            StatusCode::REQUEST_TIMEOUT | StatusCode::SERVICE_UNAVAILABLE => close_code::AWAY,
            StatusCode::TOO_MANY_REQUESTS => close_code::AGAIN,
            StatusCode::PAYLOAD_TOO_LARGE => close_code::SIZE,
            StatusCode::INTERNAL_SERVER_ERROR => close_code::ERROR,
            _ => close_code::POLICY,
        };
        let error = server_events::error(failure, None);
        let message = error["error"]["message"].as_str().unwrap_or_default();
        let reason = message[..message.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
        let will_pass = code == close_code::AWAY || code == close_code::AGAIN;
        if will_pass || self.send_event(error).await.is_ok() {
            self.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await.ok();
        }
    }

    async fn send_event(&mut self, mut event: Value) -> Result<(), Gone> {
        event["event_id"] = format!("event_{:016x}", rand::random::<u64>()).into();
        self.send(Message::Text(event.to_string().into())).await
    }

    async fn send(&mut self, message: Message) -> Result<(), Gone> {
        let sent = timeout(TIMEOUT, self.sink.send(message)).await.map_err(|_| Gone::Stalled)?;
        sent.map_err(|_| Gone::Left)
    }
}

async fn next_event(responder: &mut Option<Responder>) -> Option<ReplyEvent> {
    Some(responder.as_mut()?.next_event().await)
}
