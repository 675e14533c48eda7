//! Charges a request's body to the engine's room while it is read.

use axum::{
    body::Body,
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use futures::StreamExt;
use std::sync::{Arc, Mutex, PoisonError};
use vivad_engine::{BODY_COPIES, Engine};

/// Follows gRPC's framing, since a stream holds one message at a time.
#[derive(Default)]
struct Messages {
    header: Vec<u8>,
    left: usize,
    read: usize,
}

impl Messages {
    /// The most that has been read of any message in this piece.
    fn follow(&mut self, mut piece: &[u8]) -> usize {
        let mut most = 0;
        while let Some((&first, rest)) = piece.split_first() {
            if self.left == 0 {
                self.header.push(first);
                piece = rest;
                if let [_, a, b, c, d] = self.header[..] {
                    *self = Self { left: u32::from_be_bytes([a, b, c, d]) as usize, ..Self::default() };
                }
            } else {
                let taken = self.left.min(piece.len());
                (self.left, self.read, piece) = (self.left - taken, self.read + taken, &piece[taken..]);
                most = most.max(self.read);
            }
        }
        most
    }
}

pub async fn charge(State(engine): State<Arc<Engine>>, request: Request, next: Next) -> Response {
    let (held, mut messages) = (Arc::new(Mutex::new(engine.room.nothing())), Messages::default());
    let growing = held.clone();
    let request = request.map(|body| {
        Body::from_stream(body.into_data_stream().map(move |piece| -> Result<_, axum::BoxError> {
            let (piece, mut held) = (piece?, growing.lock().unwrap_or_else(PoisonError::into_inner));
            held.grow_to(BODY_COPIES * messages.follow(&piece) as u64).map_err(super::status::status)?;
            Ok(piece)
        }))
    });
    next.run(request).await
}
