//! The one way out for an interview's events. Each is entered in the ledger as it is queued, so a checkpoint is true of
//! exactly the events up to its own.

use crate::{Event, ReplyEvent, Report, ledger::Ledger};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{sync::mpsc, time::timeout};
use vivad_runtime::{Error, Result};

/// A caller that takes no event for this long is cancelled.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Outbox {
    pub sender: mpsc::Sender<Report>,
    pub ledger: Arc<Mutex<Ledger>>,
    pub is_resumable: bool,
}

impl Outbox {
    pub async fn send(&self, answer_index: u32, event: Event) -> Result<()> {
        self.send_with(answer_index, |_| Some(event)).await
    }

    /// Waits for room, and sends the event that `enter` gives.
    pub async fn send_with(&self, answer_index: u32, enter: impl FnOnce(&mut Ledger) -> Option<Event>) -> Result<()> {
        let Ok(Ok(room)) = timeout(READ_TIMEOUT, self.sender.reserve()).await else {
            return Err(Error::TimedOut(format!("the caller read no reply for {} s", READ_TIMEOUT.as_secs())));
        };
        self.send_into(room, answer_index, enter);
        Ok(())
    }

    pub fn send_into(
        &self,
        room: mpsc::Permit<Report>,
        answer_index: u32,
        enter: impl FnOnce(&mut Ledger) -> Option<Event>,
    ) {
        let mut ledger = self.ledger.lock();
        let Some(event) = enter(&mut ledger) else { return };
        let is_cut_off = self.is_cut_off(&ledger, answer_index, &event);
        let is_passing = matches!(event, Event::Partial { .. } | Event::Reply { event: ReplyEvent::Piece(_), .. });
        let checkpoint = (self.is_resumable && !is_cut_off && !is_passing).then(|| ledger.checkpoint().into());
        room.send(Report { answer_index, event, checkpoint, is_cut_off });
    }

    fn is_cut_off(&self, ledger: &Ledger, answer_index: u32, event: &Event) -> bool {
        self.is_resumable
            && match event {
                // A frame's result is whole, whatever becomes of its answer.
                Event::Frame { .. } => false,
                // The server began to stop before its LLM had loaded.
                Event::Reply { event: ReplyEvent::Failed(Error::Unavailable(_)), .. } => true,
                _ => ledger.is_cut_off(answer_index),
            }
    }

    /// Sends a reply's last event.
    pub async fn end_reply(&self, answer_index: u32, request: u64, event: Event) -> Result<()> {
        let enter = |ledger: &mut Ledger| {
            if !self.is_cut_off(ledger, answer_index, &event) {
                ledger.end_reply(request);
            }
            Some(event)
        };
        self.send_with(answer_index, enter).await
    }
}
