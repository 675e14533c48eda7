//! `/v1/realtime?intent=transcription`: an interview over a WebSocket.
//!
//! The reader turns the client's events into the interview's inputs, and the writer sends its events back. The socket
//! is read only when the interview asks for its next input, which is the back-pressure.

mod client_events;
mod reader;
mod server_events;
mod session;
mod writer;

use crate::{
    guard::{SocketEnd, Status},
    http::{Failure, Result, Served},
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
use server_events::ServerEvents;
use session::{Dialect, Session};
use std::sync::Arc;
use tokio::sync::mpsc;
use tracing::{Instrument, Span};
use vivad_engine::{Engine, Interview};
use writer::{Gone, Writer};

/// Holds the longest event, and bounds the pongs that wait for a client which does not read.
const WRITE_BUFFER_BYTES: usize = 8 << 20;
/// The read buffer is small because it is zeroed before each read, and a usual event has only a few kilobytes.
const READ_BUFFER_BYTES: usize = 16 << 10;

pub async fn open(
    State(engine): Served,
    uri: Uri,
    headers: HeaderMap,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result {
    let upgrade = upgrade.map_err(|_| Failure::invalid("this route takes a WebSocket handshake, over HTTP/1.1"))?;
    if !uri.query().unwrap_or_default().split('&').any(|pair| pair == "intent=transcription") {
        return Err(Failure::of_field("intent".into(), "must be `transcription`; add it to the URL's query"));
    }
    let dialect = if headers.contains_key("openai-beta") { Dialect::Beta } else { Dialect::Current };
    let session = Session::new();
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
    let server_events = ServerEvents::new(&session, interview.started().0);
    let created = session.event(dialect, "created");
    let mut writer = Writer::new(sink, server_events);
    let mut reader = Reader::new(engine, messages, session, reply_sender);

    let inputs = reader.inputs();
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
