//! Enforces the limits on a request's body while it is read: its memory, its entries, and the time between its pieces.

use super::{
    entries::{Entries, request_type},
    status::status,
};
use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use prost_types::DescriptorProto;
use std::{sync::Arc, time::Duration};
use tokio::time::timeout;
use vivad_engine::{BODY_COPIES, Engine, Error, Reservation, Result, config::Limits};

/// Tracks gRPC's framing, so that memory is charged per message: a stream holds only one at a time.
struct Messages {
    message_type: &'static DescriptorProto,
    limits: Limits,
    held: Arc<Mutex<Reservation>>,
    header: Vec<u8>,
    left: usize,
    read: usize,
    entries: Entries,
}

impl Messages {
    fn follow(&mut self, mut piece: &[u8]) -> Result<()> {
        while let Some((&first, rest)) = piece.split_first() {
            if self.left == 0 {
                self.header.push(first);
                piece = rest;
                if let [_, a, b, c, d] = self.header[..] {
                    self.header.clear();
                    self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                    self.read = 0;
                    self.entries = Entries::new(self.message_type, self.limits);
                }
                continue;
            }
            let (taken, rest) = piece.split_at(self.left.min(piece.len()));
            piece = rest;
            self.left -= taken.len();
            self.read += taken.len();
            self.entries.read(taken)?;
            let bytes = BODY_COPIES * self.read as u64 + self.entries.bytes();
            self.held.lock().grow_to(bytes)?;
        }
        Ok(())
    }
}

pub async fn charge(State(engine): State<Arc<Engine>>, request: Request, next: Next) -> Response {
    // Unknown methods and compressed messages need no handling here, because tonic refuses them.
    let Some(message_type) = request_type(request.uri().path()) else { return next.run(request).await };
    let limits = engine.config.limits;
    // An interview has its own idle timeout, because it must deliver its open answer before it ends.
    let (budget, patience) = match request.uri().path().ends_with("/StreamInterview") {
        true => (engine.host_memory.live(), Duration::MAX),
        false => (engine.host_memory.clone(), Duration::from_secs(limits.idle_seconds)),
    };
    let held = Arc::new(Mutex::new(budget.empty_reservation()));
    let entries = Entries::new(message_type, limits);
    let messages = Messages { message_type, limits, held: held.clone(), header: Vec::new(), left: 0, read: 0, entries };
    let request = request.map(|body| {
        Body::from_stream(stream::try_unfold(
            (body.into_data_stream(), messages),
            move |(mut pieces, mut messages)| async move {
                let stalled = |_| status(Error::TimedOut("the request stalled for `limits.idle_seconds`".into()));
                let Some(piece) = timeout(patience, pieces.next()).await.map_err(stalled)?.transpose()? else {
                    return Ok(None);
                };
                messages.follow(&piece).map_err(status)?;
                Ok::<_, axum::BoxError>(Some((piece, (pieces, messages))))
            },
        ))
    });
    next.run(request).await
}
