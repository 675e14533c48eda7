//! The replies of one interview that have not ended.

use super::{
    Event, Events,
    reply::{Reply, ReplyEvent, ReplyRequest, Skipped},
    reporter::send,
    spoken::Spoken,
};
use crate::{Engine, Error, Result, device::Lease};
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, field::Empty};

/// The most replies that one interview may have open: the current answer's, and earlier ones still being generated.
const MAX_REPLIES: usize = 8;

struct Running {
    answer_index: u32,
    skip: Option<oneshot::Sender<Skipped>>,
    task: AbortOnDropHandle<()>,
}

impl Running {
    fn skip(&mut self, reason: Skipped) {
        self.skip.take().into_iter().for_each(|skip| _ = skip.send(reason));
    }
}

pub struct Replies {
    engine: Arc<Engine>,
    events: Events,
    /// Keeps the interview's prompt in the KV cache from one reply to the next.
    lease: Lease,
    /// Set if the speech model fails. The replies to answers that were not delivered whole then fail with it.
    failure: Arc<OnceLock<Error>>,
    running: Vec<Running>,
}

impl Replies {
    pub fn new(engine: Arc<Engine>, events: Events, failure: Arc<OnceLock<Error>>) -> Self {
        Self { engine, events, lease: Lease::new(), failure, running: Vec::new() }
    }

    /// Starts a reply. It fails only if the caller reads no events; an invalid request gives a `Failed` event instead.
    pub async fn start(
        &mut self,
        answer_index: u32,
        id: u64,
        request: Result<Box<ReplyRequest>>,
        spoken: watch::Receiver<Spoken>,
        is_live: bool,
    ) -> Result<()> {
        if let Some(mut earlier) = self.running.pop_if(|last| last.answer_index == answer_index) {
            earlier.skip(Skipped::Replaced);
            earlier.task.await.ok();
        }
        self.running.retain(|running| !running.task.is_finished());
        let too_many = Error::Exhausted {
            message: format!("{MAX_REPLIES} replies of this interview have not ended"),
            retry: Duration::from_secs(1),
        };
        let request = match request
            .and_then(|request| if self.running.len() < MAX_REPLIES { Ok(request) } else { Err(too_many) })
        {
            Ok(request) => request,
            Err(error) => {
                return send(&self.events, answer_index, Event::Reply { id, event: ReplyEvent::Failed(error) }).await;
            }
        };
        let reply = Reply {
            engine: self.engine.clone(),
            events: self.events.clone(),
            answer_index,
            id,
            lease: self.lease.clone(),
            failure: self.failure.clone(),
            is_live,
        };
        let (skip, skipped) = oneshot::channel();
        // The engine fills in the empty fields.
        let span = tracing::error_span!(
            "reply",
            answer_index,
            model = Empty,
            adapter = Empty,
            adapter_digest = Empty,
            prompt_tokens = Empty,
            cached_tokens = Empty,
            completion_tokens = Empty,
        );
        let task = AbortOnDropHandle::new(tokio::spawn(reply.run(*request, spoken, skipped).instrument(span)));
        self.running.push(Running { answer_index, skip: Some(skip), task });
        Ok(())
    }

    /// Cancels the reply to one answer, or all replies if the index is `None`.
    pub fn cancel(&mut self, answer_index: Option<u32>) {
        let chosen = self.running.iter_mut().filter(|one| answer_index.is_none_or(|index| index == one.answer_index));
        chosen.for_each(|running| running.skip(Skipped::Cancelled));
    }

    pub async fn finish(&mut self) {
        while let Some(running) = self.running.last_mut() {
            (&mut running.task).await.ok();
            self.running.pop();
        }
    }
}
