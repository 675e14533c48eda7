//! Streamed replies, and their deadline.

use super::status::status;
use crate::streams::{Step, follow};
use axum::http::HeaderMap;
use futures::{Stream, StreamExt, future::ready, stream};
use std::time::Duration;
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

pub type Replies<T> = stream::BoxStream<'static, Result<T, Status>>;

/// The events that `work` sends, and then its last reply or its error.
pub fn replies<E: Send + 'static, T: Send + 'static>(
    events: mpsc::Receiver<E>,
    to_reply: fn(E) -> Option<T>,
    deadline: Option<Duration>,
    work: impl Future<Output = Result<Option<T>, Status>> + Send + 'static,
) -> impl Stream<Item = Result<T, Status>> {
    follow(events, timeout(deadline.unwrap_or(Duration::MAX), work)).filter_map(move |step| {
        ready(match step {
            Step::Event(event) => to_reply(event).map(Ok),
            Step::End(Ok(Ok(result))) => result.transpose(),
            Step::End(Ok(Err(_))) => Some(Err(too_late())),
            Step::End(Err(error)) => Some(Err(status(error))),
        })
    })
}

pub fn too_late() -> Status {
    Status::deadline_exceeded("the call's deadline has passed")
}

/// The call's `grpc-timeout`. Streams must enforce it themselves, because tonic does so only until the reply begins.
pub fn deadline(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let units = [("H", 3600.0), ("M", 60.0), ("S", 1.0), ("m", 1e-3), ("u", 1e-6), ("n", 1e-9)];
    Duration::try_from_secs_f64(count.parse::<f64>().ok()? * units.iter().find(|known| known.0 == unit)?.1).ok()
}
