//! The part of a request that a call ended without reading.
//!
//! Dropping it resets the stream along with the reply's end, and HAProxy then discards what it holds of the reply:
//! a refusal's status, or an interview's last answer.

use axum::body::{Body, BodyDataStream};
use futures::{
    StreamExt,
    stream::{self, Fuse},
};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// Time for a proxy to pass the reply on.
const GRACE: Duration = Duration::from_secs(1);

struct DrainOnDrop {
    chunks: Fuse<BodyDataStream>,
    replied: CancellationToken,
}

/// Wraps a request body so that, if it is dropped early, the rest is read and discarded until shortly after `replied`
/// is cancelled.
pub fn drain_on_drop(body: Body, replied: CancellationToken) -> Body {
    let mut rest = DrainOnDrop { chunks: body.into_data_stream().fuse(), replied };
    Body::from_stream(stream::poll_fn(move |context| {
        // This makes the closure own all of `rest`, not just one field, so that it is dropped with the body.
        let rest = &mut rest;
        rest.chunks.poll_next_unpin(context)
    }))
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if self.chunks.is_done() {
            return;
        }
        let mut chunks = std::mem::replace(&mut self.chunks, Body::empty().into_data_stream().fuse());
        let replied = self.replied.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = async { while let Some(Ok(_)) = chunks.next().await {} } => {}
                () = async { replied.cancelled().await; tokio::time::sleep(GRACE).await } => {}
            }
        });
    }
}
