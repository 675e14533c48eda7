//! Sends an interview's results, in the order in which they were spoken.

use super::{
    Answer, EndReason, Event, Events, ResumePoint,
    frames::Frames,
    spoken::{End, Spoken},
};
use crate::{Error, Rejected, Result, Segment, Transcript, metrics::Metrics, speech::Transcribed};
use futures::future::MaybeDone;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc::Receiver, watch};
use tokio_util::task::AbortOnDropHandle;

/// A caller that takes no event for this long is cancelled.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// A segment that is being transcribed, or has been.
pub type Transcription = MaybeDone<AbortOnDropHandle<Result<Transcribed>>>;

pub enum Item {
    Partial { text: String, channel: usize },
    Segment { transcription: Transcription, shows_words: bool, spoken: watch::Sender<Spoken> },
    End(Box<Ending>),
}

pub struct Ending {
    pub id: String,
    pub reason: EndReason,
    pub frames: Frames,
    /// The answer's transcript without its segments, which the reporter fills in.
    pub transcript: Transcript,
    pub resume: ResumePoint,
    pub spoken: watch::Sender<Spoken>,
    pub is_live: bool,
    pub at: Instant,
}

struct Reporter {
    events: Events,
    answer_index: u32,
    segments: Vec<Segment>,
    rejected: Vec<Rejected>,
}

pub async fn run(mut queue: Receiver<Item>, events: Events, answer_index: u32, metrics: &Metrics) -> Result<()> {
    let mut reporter = Reporter { events, answer_index, segments: Vec::new(), rejected: Vec::new() };
    while let Some(item) = queue.recv().await {
        match item {
            // Partials are dropped while the caller's event queue is more than half full.
            Item::Partial { .. } if reporter.events.capacity() < reporter.events.max_capacity() / 2 => {}
            Item::Partial { text, channel } => reporter.send(Event::Partial { text, channel }).await?,
            Item::Segment { transcription, shows_words, spoken } => {
                reporter.send_segments(transcription, shows_words, spoken).await?
            }
            Item::End(ending) => {
                let Ending { id, reason, frames, transcript, resume, spoken, is_live, at } = *ending;
                // The reply needs only the text, so it starts while frames are still being read.
                spoken.send_modify(|spoken| spoken.end = Some(End { at, is_live }));
                let (features, frames_dropped) = frames.finish().await;
                metrics.dropped_frames.inc_by(frames_dropped.into());
                metrics.unread_audio_seconds.inc_by(transcript.unread_s.into());
                metrics.answer_wait_seconds.observe(at.elapsed().as_secs_f64());
                reporter
                    .send_answer(Answer { id, transcript, features, frames_dropped, reason, resume: Some(resume) })
                    .await?;
                spoken.send_modify(|spoken| spoken.is_delivered = true);
            }
        }
    }
    Ok(())
}

pub async fn send(events: &Events, answer_index: u32, event: Event) -> Result<()> {
    let sent = events.send_timeout((answer_index, event), READ_TIMEOUT).await;
    sent.map_err(|_| Error::TimedOut(format!("the caller read no reply for {} s", READ_TIMEOUT.as_secs())))
}

impl Reporter {
    async fn send(&self, event: Event) -> Result<()> {
        send(&self.events, self.answer_index, event).await
    }

    /// If the model fails, the answer so far is sent before the error.
    async fn send_segments(
        &mut self,
        mut transcription: Transcription,
        shows_words: bool,
        spoken: watch::Sender<Spoken>,
    ) -> Result<()> {
        (&mut transcription).await;
        let Some(joined) = std::pin::Pin::new(&mut transcription).take_output() else { return Ok(()) };
        let transcribed = joined.map_err(Error::from).flatten();
        if transcribed.is_err() && !self.segments.is_empty() {
            self.send_answer(Answer::default()).await?;
        }
        let Transcribed { segments, rejected, .. } = transcribed?;
        self.rejected.extend(rejected);
        for mut segment in segments {
            spoken.send_modify(|spoken| spoken.add(segment.clone()));
            segment.words.retain(|_| shows_words);
            self.segments.push(segment.clone());
            self.send(Event::Segment(segment)).await?;
        }
        Ok(())
    }

    async fn send_answer(&mut self, mut answer: Answer) -> Result<()> {
        answer.transcript.fill(std::mem::take(&mut self.segments), std::mem::take(&mut self.rejected));
        self.send(Event::Answer(Box::new(answer))).await?;
        self.answer_index = self.answer_index.wrapping_add(1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::sync::mpsc::channel;

    #[tokio::test]
    async fn partials_never_fill_a_slow_readers_queue() {
        let (queue, queued) = channel(100);
        (0..100).for_each(|_| queue.try_send(Item::Partial { text: String::new(), channel: 0 }).unwrap());
        drop(queue);
        let (events, unread) = channel(16);
        run(queued, events, 0, &Metrics::default()).await.unwrap();
        assert_eq!(unread.len(), 9);
    }
}
