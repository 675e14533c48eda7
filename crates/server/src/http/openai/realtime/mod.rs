//! `/v1/realtime`: an interview over a WebSocket, with responses in text or as transcription alone.
//!
//! The reader turns the client's events into the interview's inputs, and the writer sends its events back. The socket
//! is read only when the interview asks for its next input, which is the back-pressure.

mod client_events;
mod conversation;
mod reader;
mod reply_settings;
mod responder;
mod response;
mod server_events;
mod session;
mod writer;

use crate::{
    access::Caller,
    guard::{SocketEnd, Status},
    http::{Failure, Result, Served, fields::Fields},
    streams::UNREAD,
};
use axum::{
    Extension,
    extract::{
        State,
        ws::{WebSocket, WebSocketUpgrade, rejection::WebSocketUpgradeRejection},
    },
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};
use futures::StreamExt;
use reader::Reader;
use reply_settings::ReplySettings;
use responder::Responder;
use server_events::ServerEvents;
use session::{Dialect, Session};
use std::{collections::HashMap, sync::Arc};
use tokio::sync::mpsc;
use tracing::{Instrument, Span};
use vivad_engine::{Engine, Interview, Llm};
use writer::{Gone, Writer};

/// Holds the longest event, and bounds the pongs that wait for a client which does not read.
const WRITE_BUFFER_BYTES: usize = 8 << 20;
/// The read buffer is small because it is zeroed before each read, and a usual event has only a few kilobytes.
const READ_BUFFER_BYTES: usize = 16 << 10;

pub async fn open(
    State(engine): Served,
    Extension(caller): Extension<Caller>,
    uri: Uri,
    headers: HeaderMap,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result {
    let upgrade = upgrade.map_err(|_| Failure::invalid("this route takes a WebSocket handshake, over HTTP/1.1"))?;
    let dialect = if headers.contains_key("openai-beta") { Dialect::Beta } else { Dialect::Current };
    let mut query: HashMap<_, _> =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let can_respond = engine.config.llm.is_some() && matches!(dialect, Dialect::Current);
    let replies = match query.get("intent").map(String::as_str) {
        Some("transcription") => None,
        None if can_respond => {
            engine.front::<Llm>()?;
            let mut replies = ReplySettings::new(caller);
            let model = query.remove_entry("model").map(|(key, name)| (key, name.into()));
            replies.read(&mut Fields::from(serde_json::Map::from_iter(model)), &engine)?;
            Some(replies)
        }
        _ => {
            let complaint =
                "must be `transcription` in the URL's query; responses need no `intent`, an LLM and the current API";
            return Err(Failure::of_field("intent".into(), complaint));
        }
    };
    let session = Session::new(replies);
    let interview = engine.interview(session.interview_options())?;

    let status = Status::default();
    let end = SocketEnd::default();
    // This guard signals the socket's end. It is also dropped if the upgrade fails and the callback never runs.
    let open = end.0.clone().drop_guard();
    let socket_status = status.clone();
    let span = Span::current();
    let limit = engine.config.limits.request_size.0 as usize;
    let upgrade = upgrade
        .max_message_size(limit)
        .max_frame_size(limit)
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_write_buffer_size(WRITE_BUFFER_BYTES);
    let response = upgrade.on_upgrade(move |socket| {
        let serving = async move {
            if let Some(code) = serve(socket, engine, interview, session, dialect).await {
                socket_status.get_or_init(|| code.as_str().into());
            }
            drop(open);
        };
        serving.instrument(span)
    });
    Ok((Extension(status), Extension(end), response).into_response())
}

/// Gives the call's status, or `None` if the client left without closing the socket.
async fn serve(
    socket: WebSocket,
    engine: Arc<Engine>,
    interview: Interview,
    session: Session,
    dialect: Dialect,
) -> Option<StatusCode> {
    let (sink, messages) = socket.split();
    let (event_sender, events) = mpsc::channel(UNREAD);
    let (reply_sender, replies) = mpsc::channel(1);
    let (own_sender, own_inputs) = mpsc::unbounded_channel();
    let server_events = ServerEvents::new(&session, &interview.models().0.provenance);
    let created = session.event(dialect, "created");
    let mut writer = Writer::new(sink, server_events, Responder::new(engine.clone(), &session, own_sender));
    let mut reader = Reader::new(engine, messages, session, reply_sender);

    let inputs = reader.inputs(own_inputs);
    let transcribing = async move { Ok::<_, Gone>(interview.run(inputs, event_sender).await) };
    let ended = futures::future::try_join(transcribing, writer.run(created, events, replies)).await;

    let status = match ended {
        _ if reader.has_closed() => Some(StatusCode::OK),
        Ok((Err(error), ())) => {
            let failure = reader.failure(error);
            writer.close(&failure).await;
            Some(failure.status)
        }
        Err(Gone::Stalled) => Some(StatusCode::REQUEST_TIMEOUT),
        Ok((Ok(()), ())) | Err(Gone::Left) => None,
    };
    reader.linger().await;
    status
}
