//! Decides when a conversation gets a response, and follows the one that is being written.
//!
//! When somebody begins to speak, the response is requested as the interview's reply, which is prepared meanwhile. If the
//! conversation has changed by the end of the turn, or the client asks for the response, it is a generation of its own.

use super::{
    client_events::ConversationCommand,
    conversation::Conversation,
    reply_settings::ReplySettings,
    response::{Ending, Response},
    session::Session,
};
use crate::{
    http::{Failure, Result, chat},
    streams::{self, Step, UNREAD},
};
use futures::{StreamExt, stream::BoxStream};
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::sync::mpsc;
use vivad_engine::{
    EndReason, Engine, Error, Event, GenerateRequest, Input, Llm, Piece, Priority, ReplyEvent, ReplyRequest,
};

enum Source {
    /// It waits for the text of an item.
    Waiting(Box<ReplySettings>),
    /// The interview's reply to this answer.
    Reply(u32),
    Generation(BoxStream<'static, ReplyEvent>),
}

pub struct Responder {
    engine: Arc<Engine>,
    settings: ReplySettings,
    creates_responses: bool,
    interrupts: bool,
    conversation: Conversation,
    active: Option<(Response, Source)>,
    /// The answer whose reply was requested for the conversation before it, with the conversation's version after it.
    prepared: Option<(u32, u64)>,
    /// The answer whose speech began last.
    speaking: Option<u32>,
    /// Whether a turn has ended during the active response.
    owes_a_response: bool,
    inputs: mpsc::UnboundedSender<Input>,
}

impl Responder {
    /// `None` for a session that only transcribes.
    pub fn new(engine: Arc<Engine>, session: &Session, inputs: mpsc::UnboundedSender<Input>) -> Option<Self> {
        Some(Self {
            settings: session.replies.clone()?,
            creates_responses: session.creates_responses,
            interrupts: session.interrupts_responses,
            conversation: Conversation::new(&engine),
            active: None,
            prepared: None,
            speaking: None,
            owes_a_response: false,
            engine,
            inputs,
        })
    }

    pub fn update(&mut self, session: Session) {
        self.settings = session.replies.unwrap_or_else(|| self.settings.clone());
        self.creates_responses = session.creates_responses;
        self.interrupts = session.interrupts_responses;
        self.conversation.version += 1;
    }

    pub fn last_item_id(&self) -> Option<&str> {
        self.conversation.last_id()
    }

    pub fn obey(&mut self, command: ConversationCommand) -> Result<Vec<Value>> {
        let events = match command {
            ConversationCommand::CreateItem { item, previous_id } => self.conversation.create(item, previous_id)?,
            ConversationCommand::DeleteItem { id } => vec![self.conversation.delete(&id)?],
            ConversationCommand::CreateResponse(_) if self.active.is_some() => {
                return Err(Failure::invalid("a response is in progress; wait for `response.done`, or cancel it"));
            }
            ConversationCommand::CreateResponse(mut fields) => {
                let mut settings = self.settings.clone();
                settings.read(&mut fields, &self.engine)?;
                let metadata = fields.value("metadata").unwrap_or_default();
                fields.finish("audio", &json!({"conversation": "auto"}))?;
                vec![self.begin(metadata, Source::Waiting(Box::new(settings)))]
            }
            ConversationCommand::CancelResponse { id } => match &self.active {
                Some((response, _)) if id.is_none_or(|id| id == response.id) => self.cancel("client_cancelled"),
                // LiveKit knows this error by its first words.
                _ => return Err(Failure::invalid("Cancellation failed: no such response is in progress")),
            },
        };
        self.start_if_ready();
        Ok(events)
    }

    fn begin(&mut self, metadata: Value, source: Source) -> Value {
        self.active.insert((Response::new(metadata), source)).0.created()
    }

    fn cancel(&mut self, reason: &'static str) -> Vec<Value> {
        self.owes_a_response = false;
        if let Some((_, Source::Reply(answer))) = self.active {
            self.cancel_reply(answer);
        }
        self.end(Ending::Cancelled(reason))
    }

    fn cancel_reply(&self, answer: u32) {
        self.inputs.send(Input::CancelReply { answer_index: Some(answer) }).ok();
    }

    fn end(&mut self, ending: Ending) -> Vec<Value> {
        let Some((response, _)) = self.active.take() else { return Vec::new() };
        let mut events = response.end(ending, &mut self.conversation);
        if std::mem::take(&mut self.owes_a_response) {
            events.push(self.begin(Value::Null, Source::Waiting(Box::new(self.settings.clone()))));
            self.start_if_ready();
        }
        events
    }

    fn start_if_ready(&mut self) {
        if let Some((_, source)) = &mut self.active
            && let Source::Waiting(settings) = source
            && let Some(messages) = self.conversation.messages()
        {
            let request = GenerateRequest { priority: Priority::Reply, ..settings.request(messages) };
            *source = Source::Generation(generate(self.engine.clone(), request));
        }
    }

    /// The next event of a generation of its own. With none running, this never returns.
    pub async fn next_event(&mut self) -> ReplyEvent {
        match &mut self.active {
            Some((_, Source::Generation(events))) => {
                events.next().await.unwrap_or(ReplyEvent::Failed(Error::panicked()))
            }
            _ => std::future::pending().await,
        }
    }

    pub fn write(&mut self, event: ReplyEvent) -> Vec<Value> {
        match (event, &mut self.active) {
            (ReplyEvent::Piece(Piece::Text(text)), Some((response, _))) => {
                response.add_text(&text, &mut self.conversation)
            }
            (ReplyEvent::Piece(_), _) => Vec::new(),
            (ReplyEvent::Done(done), _) => self.end(Ending::Done(done)),
            (ReplyEvent::Failed(error), _) => self.end(Ending::Failed(error.into())),
            (ReplyEvent::Skipped(_), _) => self.end(Ending::Cancelled("turn_detected")),
        }
    }

    /// The events that follow from one of the interview's.
    pub fn follow(&mut self, answer: u32, item_id: &str, event: Event) -> Vec<Value> {
        let item = |status: &str, transcript: Option<&str>| {
            let content = json!([{"type": "input_audio", "transcript": transcript}]);
            json!({"id": item_id, "object": "realtime.item", "type": "message", "role": "user", "status": status, "content": content})
        };
        match event {
            Event::SpeechStarted { .. } if self.speaking.replace(answer) != Some(answer) => {
                let events = if self.interrupts { self.cancel("turn_detected") } else { Vec::new() };
                self.prepare_reply();
                events
            }
            Event::Ended { reason: EndReason::StreamClosed | EndReason::ServerStopping, has_speech: false, .. } => {
                Vec::new()
            }
            Event::Ended { reply, .. } => {
                if reply == Some(self.conversation.version) {
                    self.prepared = Some((answer, self.conversation.version + 1));
                } else if reply.is_some() {
                    self.cancel_reply(answer);
                }
                vec![self.conversation.begin(&item("in_progress", None))]
            }
            Event::Answer(ended) => {
                let text = &ended.transcript.text;
                let is_prepared = self.prepared == Some((answer, self.conversation.version));
                let input = if text.is_empty() { Value::Null } else { json!({"role": "user", "content": text}) };
                let mut events = Vec::from_iter(self.conversation.complete(&item("completed", Some(text)), &input));
                let is_a_turn = matches!(ended.reason, EndReason::Silence | EndReason::AudioStopped);
                let is_interrupted = self.interrupts && self.speaking > Some(answer);
                let is_due = is_a_turn && self.creates_responses && !text.is_empty() && !is_interrupted;
                self.owes_a_response |= is_due && self.active.is_some();
                if is_due && self.active.is_none() {
                    let waiting = Source::Waiting(Box::new(self.settings.clone()));
                    events.push(self.begin(Value::Null, if is_prepared { Source::Reply(answer) } else { waiting }));
                }
                if !self.is_following(answer) && self.prepared.is_some_and(|(prepared, _)| prepared == answer) {
                    self.cancel_reply(answer);
                }
                self.start_if_ready();
                events
            }
            // A bad request fails before its turn has ended, and is then no reply to wait for.
            Event::Reply { event: ReplyEvent::Failed(_), .. } if !self.is_following(answer) => {
                self.conversation.version += 1;
                Vec::new()
            }
            Event::Reply { event, .. } if self.is_following(answer) => self.write(event),
            _ => Vec::new(),
        }
    }

    fn is_following(&self, answer: u32) -> bool {
        matches!(self.active, Some((_, Source::Reply(own))) if own == answer)
    }

    fn prepare_reply(&mut self) {
        let is_due = self.creates_responses && self.active.is_none();
        if let Some(mut messages) = self.conversation.messages().filter(|_| is_due) {
            messages.push(chat::plain_message("user", String::new()));
            let request = Box::new(ReplyRequest { request: self.settings.request(messages), after: String::new() });
            self.conversation.version += 1;
            self.inputs.send(Input::Reply { id: self.conversation.version, request: Ok(request) }).ok();
        }
    }
}

fn generate(engine: Arc<Engine>, request: GenerateRequest) -> BoxStream<'static, ReplyEvent> {
    let (sender, pieces) = mpsc::channel(UNREAD);
    let work = async move { engine.front::<Llm>()?.generate(request).await?.run(Some(sender)).await };
    let events = streams::follow(pieces, work).map(|step| match step {
        Step::Event(piece) => ReplyEvent::Piece(piece),
        Step::End(Ok(Ok(done))) => ReplyEvent::Done(Box::new(done)),
        Step::End(Ok(Err(error)) | Err(error)) => ReplyEvent::Failed(error),
    });
    events.boxed()
}
