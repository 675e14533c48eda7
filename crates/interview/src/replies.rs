//! The replies of one interview that have not ended.

use crate::{
    Admission, ReplyEvent, ReplyRequest, Skipped,
    outbox::Outbox,
    reply::{ReplyAddress, ReplyContext, ReplyTask},
    spoken::Spoken,
};
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use vivad_roles::{Fronts, Lease};
use vivad_runtime::{Error, Result, call_span};
use vivad_scheduler::policy::Stage;

/// The most replies that one interview may have open: the current answer's, and earlier ones still being generated.
const MAX_REPLIES: usize = 8;

struct Running {
    answer_index: u32,
    skip: Option<oneshot::Sender<Skipped>>,
    task: AbortOnDropHandle<()>,
}

impl Running {
    fn skip(&mut self, reason: Skipped) {
        if let Some(skip) = self.skip.take() {
            skip.send(reason).ok();
        }
    }
}

pub struct Replies {
    context: ReplyContext,
    running: Vec<Running>,
}

impl Replies {
    pub fn new(fronts: Arc<Fronts>, admission: Arc<Admission>, outbox: Outbox, failure: Arc<OnceLock<Error>>) -> Self {
        Self {
            context: ReplyContext { fronts, admission, outbox, lease: Lease::default(), failure },
            running: Vec::new(),
        }
    }

    /// Starts a reply. It fails only if the caller reads no events; an invalid request gives a `Failed` event instead.
    pub async fn start(
        &mut self,
        address: ReplyAddress,
        request: Result<Box<ReplyRequest>>,
        spoken: watch::Receiver<Spoken>,
        stage: Stage,
        is_written: bool,
    ) -> Result<()> {
        let answer_index = address.answer_index;
        if let Some(mut earlier) = self.running.pop_if(|last| last.answer_index == answer_index) {
            earlier.skip(Skipped::Replaced);
            earlier.task.await.ok();
        }
        self.running.retain(|running| !running.task.is_finished());
        let written = is_written.then(|| spoken.borrow().reopenings);
        let reply = ReplyTask { context: self.context.clone(), address, stage, written: written.into() };
        let request = match request {
            Ok(request) if self.running.len() < MAX_REPLIES => request,
            Ok(_) => {
                let message = format!("{MAX_REPLIES} replies of this interview have not ended");
                return reply
                    .end(ReplyEvent::Failed(Error::Exhausted { message, retry: Duration::from_secs(1) }))
                    .await;
            }
            Err(error) => return reply.end(ReplyEvent::Failed(error)).await,
        };
        let (skip, skipped) = oneshot::channel();
        let running = reply.run(*request, spoken, skipped).instrument(call_span!("reply", answer_index));
        let task = AbortOnDropHandle::new(tokio::spawn(running));
        self.running.push(Running { answer_index, skip: Some(skip), task });
        Ok(())
    }

    /// Cancels the reply to one answer, or all replies if the index is `None`.
    pub fn cancel(&mut self, answer_index: Option<u32>) {
        let chosen = self.running.iter_mut().filter(|one| answer_index.is_none_or(|index| index == one.answer_index));
        for running in chosen {
            running.skip(Skipped::Cancelled);
        }
    }

    pub async fn finish(&mut self) {
        while let Some(running) = self.running.last_mut() {
            (&mut running.task).await.ok();
            self.running.pop();
        }
    }
}
