//! Replies that are sent as they are made.

use super::Failure;
use crate::{
    guard::Status,
    streams::{Step, UNREAD, follow},
};
use axum::{
    Extension,
    body::Body,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE},
    },
    response::{IntoResponse, Response, Sse, sse::Event},
};
use futures::{StreamExt, stream};
use serde_json::Value;
use std::convert::Infallible;
use tokio::sync::mpsc;

pub enum Framing {
    /// A line of JSON for each event.
    Lines,
    /// Server-sent events, each named by its `type` if it has one. A string is sent bare, as `[DONE]` is.
    ServerSent,
}

/// One API's events.
pub trait Events: Send + 'static {
    type Piece: Send + 'static;
    type Done: Send + 'static;
    const FRAMING: Framing;

    fn opening(&mut self) -> Vec<Value> {
        Vec::new()
    }
    fn piece(&mut self, piece: Self::Piece) -> Vec<Value>;
    fn closing(&mut self, done: &Self::Done) -> Vec<Value>;
    fn failure(&mut self, failure: Failure) -> Value;
}

pub fn stream<E: Events, Work>(mut events: E, work: impl FnOnce(mpsc::Sender<E::Piece>) -> Work) -> Response
where
    Work: Future<Output = vivad_engine::Result<E::Done>> + Send + 'static,
{
    let (sender, pieces) = mpsc::channel(UNREAD);
    let opening = events.opening();
    let status = Status::default();
    let extension = Extension(status.clone());
    let rest = follow(pieces, work(sender)).map(move |step| {
        let (code, last) = match step {
            Step::Event(piece) => return events.piece(piece),
            Step::End(Ok(Ok(done))) => (StatusCode::OK, events.closing(&done)),
            Step::End(Ok(Err(error)) | Err(error)) => {
                let failure = Failure::from(error);
                (failure.status, vec![events.failure(failure)])
            }
        };
        status.get_or_init(|| code.as_str().into());
        last
    });
    let values = stream::iter([opening]).chain(rest).flat_map(stream::iter);
    match E::FRAMING {
        Framing::Lines => {
            let body = Body::from_stream(values.map(|value| Ok::<_, Infallible>(format!("{value}\n"))));
            ([(CONTENT_TYPE, "application/x-ndjson"), (CACHE_CONTROL, "no-cache")], extension, body).into_response()
        }
        Framing::ServerSent => (extension, Sse::new(values.map(server_sent))).into_response(),
    }
}

fn server_sent(value: Value) -> Result<Event, Infallible> {
    let event = value["type"].as_str().map_or_else(Event::default, |name| Event::default().event(name));
    Ok(match value {
        Value::String(text) => event.data(text),
        value => event.data(value.to_string()),
    })
}
