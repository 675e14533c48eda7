//! Sends an interview's results, in the order in which they were spoken.

use super::{Answer, EndReason, Event, Events, frames::Frames};
use crate::{Error, Result, Transcript, metrics::Metrics, speech::Heard};
use futures::future::MaybeDone;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::Receiver;
use tokio_util::task::AbortOnDropHandle;

/// A caller that takes no event for this long is cancelled.
const READER_PATIENCE: Duration = Duration::from_secs(60);

/// A segment that is being transcribed, or has been.
pub type Hearing = MaybeDone<AbortOnDropHandle<Result<Heard>>>;

pub enum Item {
    Partial(String),
    Segment(Hearing),
    End(Ending),
}

pub struct Ending {
    pub id: String,
    pub reason: EndReason,
    pub frames: Frames,
    pub language: String,
    pub duration_s: f32,
    pub speech_s: f32,
    pub at: Instant,
}

pub async fn run(mut queue: Receiver<Item>, events: Events, metrics: &Metrics) -> Result<()> {
    let (mut answer, mut heard) = (0, Vec::new());
    while let Some(item) = queue.recv().await {
        let event = match item {
            // A slow reader gets none.
            Item::Partial(_) if events.capacity() < events.max_capacity() / 2 => continue,
            Item::Partial(text) => Event::Partial(text),
            Item::Segment(mut hearing) => {
                (&mut hearing).await;
                let Some(result) = std::pin::Pin::new(&mut hearing).take_output() else { continue };
                let Some(next) = Some(result??).filter(|next| !next.segment.text.is_empty()) else { continue };
                heard.push(next.clone());
                Event::Segment(next.segment)
            }
            Item::End(Ending { id, reason, frames, language, duration_s, speech_s, at }) => {
                let (features, frames_dropped) = frames.finish().await;
                metrics.dropped_frames.inc_by(frames_dropped.into());
                metrics.answer_wait_seconds.observe(at.elapsed().as_secs_f64());
                let transcript = Transcript::join(std::mem::take(&mut heard), language, duration_s);
                Event::Answer(Answer { id, transcript, features, frames_dropped, reason, speech_s })
            }
        };
        let next = answer + u32::from(matches!(event, Event::Answer(_)));
        events
            .send_timeout((answer, event), READER_PATIENCE)
            .await
            .map_err(|_| Error::TimedOut(format!("the caller read no reply for {} s", READER_PATIENCE.as_secs())))?;
        answer = next;
    }
    Ok(())
}
