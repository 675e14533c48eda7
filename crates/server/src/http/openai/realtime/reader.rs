//! Reads the socket, and turns the client's events into an interview's inputs.

use super::{
    client_events::{ClientEvent, Command},
    server_events,
    session::Session,
    writer::Reply,
};
use crate::http::{Failure, Result};
use axum::{
    extract::ws::{Message, Utf8Bytes, WebSocket},
    http::StatusCode,
};
use futures::{
    StreamExt,
    stream::{self, BoxStream, SplitStream},
};
use serde_json::json;
use std::{collections::VecDeque, sync::Arc, task::Poll, time::Duration};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use vivad_engine::{BODY_COPIES, Engine, Error, Input, Reservation, Speech, prepare};

/// A longer message is parsed on another thread.
const INLINE_BYTES: usize = 256 << 10;
/// Time for the client to read the last events. Closing over unread bytes resets the connection, which can lose them.
const LINGER: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
enum State {
    Open,
    /// The client sent its close frame.
    Closed,
    /// A message passed `limits.request_size`, and nothing after it can be read.
    TooLarge,
}

pub struct Reader {
    engine: Arc<Engine>,
    messages: SplitStream<WebSocket>,
    state: State,
    session: Session,
    /// The inputs from the last client event that the interview has not taken yet.
    pending: VecDeque<Input>,
    replies: mpsc::Sender<Reply>,
    /// Memory reserved for the largest message so far, since the socket's buffer keeps that size.
    held: Reservation,
}

impl Reader {
    pub fn new(
        engine: Arc<Engine>,
        messages: SplitStream<WebSocket>,
        session: Session,
        replies: mpsc::Sender<Reply>,
    ) -> Self {
        let held = engine.host_memory.live().empty_reservation();
        Self { engine, messages, state: State::Open, session, pending: VecDeque::new(), replies, held }
    }

    /// The interview's inputs, with the server's `own` before the client's. The stream is cancel-safe: dropping a
    /// `next()` loses nothing.
    pub fn inputs(&mut self, mut own: mpsc::UnboundedReceiver<Input>) -> BoxStream<'_, vivad_engine::Result<Input>> {
        let inputs = stream::unfold(self, |reader| async move {
            let input = reader.next_input().await.transpose()?;
            Some((input, reader))
        });
        let mut inputs = inputs.fuse().boxed();
        let merged = stream::poll_fn(move |context| match own.poll_recv(context) {
            Poll::Ready(Some(input)) => Poll::Ready(Some(Ok(input))),
            _ => inputs.poll_next_unpin(context),
        });
        merged.boxed()
    }

    pub fn has_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// The error that ended the interview, with its status.
    pub fn failure(&self, error: Error) -> Failure {
        match self.state {
            State::TooLarge => Failure::new(StatusCode::PAYLOAD_TOO_LARGE, error.brief()),
            State::Open | State::Closed => Failure::from(error),
        }
    }

    /// Completes the closing handshake, and discards what the client still sends.
    pub async fn linger(mut self) {
        if self.state == State::TooLarge {
            return sleep(LINGER).await;
        }
        timeout(LINGER, async { while let Some(Ok(_)) = self.messages.next().await {} }).await.ok();
    }

    async fn next_input(&mut self) -> vivad_engine::Result<Option<Input>> {
        while self.pending.is_empty() {
            let Some(ClientEvent { id, command }) = self.next_event().await? else {
                self.reply(Reply::ClientLeft).await;
                return Ok(None);
            };
            let reply = match command.and_then(|command| self.apply(command, &id)) {
                Ok(reply) => reply,
                Err(failure) => Some(Reply::Event(server_events::error(&failure, id))),
            };
            if let Some(reply) = reply {
                self.reply(reply).await;
            }
        }
        Ok(self.pending.pop_front())
    }

    /// `None` once the client has left.
    async fn next_event(&mut self) -> vivad_engine::Result<Option<ClientEvent>> {
        loop {
            let message = self.messages.next().await;
            match message {
                Some(Ok(Message::Text(text))) => return self.parse(text).await.map(Some),
                Some(Ok(Message::Binary(bytes))) => {
                    self.held.grow_to(bytes.len() as u64)?;
                    return Ok(Some(ClientEvent::binary()));
                }
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                Some(Ok(Message::Close(_))) => {
                    self.state = State::Closed;
                    return Ok(None);
                }
                // axum does not export the error's type, so only its text tells this case apart.
                Some(Err(error)) if error.to_string().contains("Message too long") => {
                    self.state = State::TooLarge;
                    let limit = self.engine.config.limits.request_size.0;
                    let message = format!("a message has more than {limit} bytes, which is `limits.request_size`");
                    return Err(Error::Invalid(message));
                }
                Some(Err(_)) | None => return Ok(None),
            }
        }
    }

    async fn parse(&mut self, text: Utf8Bytes) -> vivad_engine::Result<ClientEvent> {
        self.held.grow_to(BODY_COPIES * text.len() as u64)?;
        if text.len() <= INLINE_BYTES {
            return Ok(ClientEvent::parse(text.as_str()));
        }
        prepare(move || Ok(ClientEvent::parse(text.as_str()))).await
    }

    /// Queues the command's inputs. A command that is refused changes nothing.
    fn apply(&mut self, command: Command, id: &Option<String>) -> Result<Option<Reply>> {
        match command {
            Command::Append(audio) => {
                self.pending.push_back(Input::Audio(audio));
                Ok(None)
            }
            Command::Commit => {
                self.pending.push_back(Input::EndAnswer { id: String::new() });
                Ok(None)
            }
            Command::Clear => {
                self.pending.push_back(Input::Clear);
                Ok(Some(Reply::Event(json!({"type": "input_audio_buffer.cleared"}))))
            }
            Command::Update { session, dialect } => {
                let session = self.session.updated(session, dialect, &self.engine)?;
                self.engine.front::<Speech>()?.settings(&session.speech)?;
                self.pending.extend(session.changes_from(&self.session));
                self.session = session;
                let event = self.session.event(dialect, "updated");
                Ok(Some(Reply::Updated { event, session: Box::new(self.session.clone()) }))
            }
            Command::Conversation(command) => Ok(Some(Reply::Conversation(command, id.clone()))),
        }
    }

    /// Waits until the writer has taken the reply, so that the events of later inputs cannot overtake it.
    async fn reply(&mut self, reply: Reply) {
        self.replies.send(reply).await.ok();
        self.replies.reserve().await.ok();
    }
}
