//! Streamed replies.

use futures::{Stream, StreamExt, stream};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, metadata::MetadataMap};

pub type Replies<T> = stream::BoxStream<'static, Result<T, Status>>;

/// The events that `work` sends, and then its last reply or its error.
///
/// The work is a task of its own, so it goes on while the client is slow to read. It ends when the client leaves.
pub fn follow<E: Send + 'static, T: Send + 'static>(
    mut events: mpsc::Receiver<E>,
    to_reply: fn(E) -> T,
    deadline: Option<Duration>,
    work: impl Future<Output = Result<Option<T>, Status>> + Send + 'static,
) -> impl Stream<Item = Result<T, Status>> {
    let task = AbortOnDropHandle::new(tokio::spawn(tokio::time::timeout(deadline.unwrap_or(Duration::MAX), work)));
    let last = stream::once(task).filter_map(async |ended| match ended {
        Ok(Ok(result)) => result.transpose(),
        Ok(Err(_)) => Some(Err(Status::deadline_exceeded("the call's deadline has passed"))),
        Err(_) => Some(Err(Status::internal("the request could not be processed"))),
    });
    stream::poll_fn(move |context| events.poll_recv(context)).map(move |event| Ok(to_reply(event))).chain(last)
}

/// tonic holds a call to its deadline only until the reply begins.
pub fn deadline(metadata: &MetadataMap) -> Option<Duration> {
    let text = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let units = [("H", 3600.0), ("M", 60.0), ("S", 1.0), ("m", 1e-3), ("u", 1e-6), ("n", 1e-9)];
    Duration::try_from_secs_f64(count.parse::<f64>().ok()? * units.iter().find(|known| known.0 == unit)?.1).ok()
}
