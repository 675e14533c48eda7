//! Work whose results are sent as they come.

use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use vivad_engine::Result;

/// The most events that may be queued for a client that has not read them yet.
pub const UNREAD: usize = 64;

pub enum Step<E, T> {
    Event(E),
    End(Result<T>),
}

/// Streams the events of `work`, and then its result. The work is a task of its own, so it goes on while the client is
/// slow to read, and is aborted when the client leaves.
pub fn follow<E, T: Send + 'static>(
    mut events: mpsc::Receiver<E>,
    work: impl Future<Output = T> + Send + 'static,
) -> impl Stream<Item = Step<E, T>> {
    let task = AbortOnDropHandle::new(tokio::spawn(work.in_current_span()));
    let end = stream::once(task).map(|ended| Step::End(ended.map_err(Into::into)));
    stream::poll_fn(move |context| events.poll_recv(context)).map(Step::Event).chain(end)
}
