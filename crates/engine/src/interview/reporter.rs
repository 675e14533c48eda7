//! Sends an interview's results, in the order in which they were spoken.

use super::{
    Answer, EndReason, Event, Events, ResumePoint,
    frames::Frames,
    spoken::{End, Spoken},
};
use crate::{
    Error, Priority, Rejected, Result, Segment, Transcript,
    device::Shared,
    speech::{RunningLanguage, Transcribed},
};
use futures::future::MaybeDone;
use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};
use tokio::sync::{mpsc::Receiver, watch};
use tokio_util::task::AbortOnDropHandle;

/// A caller that takes no event for this long is cancelled.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// A segment that is being transcribed, or has been.
pub type Transcription = MaybeDone<AbortOnDropHandle<Result<Transcribed>>>;

pub enum Item {
    Partial { text: String, channel: usize },
    Segment { transcription: Transcription, shows_words: bool, spoken: watch::Sender<Spoken>, priority: Priority },
    End(Box<Ending>),
}

pub struct Ending {
    pub id: String,
    pub reason: EndReason,
    pub frames: Frames,
    /// The answer's transcript without its segments, which the reporter fills in.
    pub transcript: Transcript,
    pub dropouts: Vec<Range<usize>>,
    pub resume: ResumePoint,
    pub spoken: watch::Sender<Spoken>,
    pub is_live: bool,
    pub at: Instant,
}

pub struct Reporter {
    pub events: Events,
    pub answer_index: u32,
    pub language: RunningLanguage,
    /// Set here if the speech model fails.
    pub failure: Arc<OnceLock<Error>>,
    pub shared: Arc<Shared>,
}

/// What the open answer has so far.
#[derive(Default)]
struct Heard {
    segments: Vec<Segment>,
    rejected: Vec<Rejected>,
}

pub async fn send(events: &Events, answer_index: u32, event: Event) -> Result<()> {
    let sent = events.send_timeout((answer_index, event), READ_TIMEOUT).await;
    sent.map_err(|_| Error::TimedOut(format!("the caller read no reply for {} s", READ_TIMEOUT.as_secs())))
}

impl Reporter {
    pub async fn run(mut self, mut queue: Receiver<Item>) -> Result<()> {
        let mut heard = Heard::default();
        while let Some(item) = queue.recv().await {
            match item {
                // Partials are dropped while the caller's event queue is more than half full.
                Item::Partial { .. } if self.events.capacity() < self.events.max_capacity() / 2 => {}
                Item::Partial { text, channel } => self.send(Event::Partial { text, channel }).await?,
                Item::Segment { transcription, shows_words, spoken, priority } => {
                    let transcribed = match self.wait_for(transcription, priority).await {
                        Ok(transcribed) => transcribed,
                        Err(error) => return self.fail(heard, error).await,
                    };
                    heard.rejected.extend(transcribed.rejected);
                    for mut segment in transcribed.segments {
                        spoken.send_modify(|spoken| spoken.add(segment.clone()));
                        if !shows_words {
                            segment.words.clear();
                        }
                        heard.segments.push(segment.clone());
                        self.send(Event::Segment(segment)).await?;
                    }
                }
                Item::End(ending) => self.end_answer(*ending, std::mem::take(&mut heard)).await?,
            }
        }
        Ok(())
    }

    async fn send(&self, event: Event) -> Result<()> {
        send(&self.events, self.answer_index, event).await
    }

    async fn wait_for(&mut self, mut transcription: Transcription, priority: Priority) -> Result<Transcribed> {
        (&mut transcription).await;
        let joined = std::pin::Pin::new(&mut transcription).take_output().ok_or_else(Error::panicked)?;
        self.language.apply(joined??, priority).await
    }

    /// Sends the answer so far, and then gives the error.
    async fn fail(&self, heard: Heard, error: Error) -> Result<()> {
        let mut answer = Answer { reason: EndReason::ModelFailed, ..Answer::default() };
        answer.transcript.fill(heard.segments, heard.rejected, &[]);
        self.send(Event::Answer(Box::new(answer))).await?;
        Err(self.failure.get_or_init(|| error).clone())
    }

    async fn end_answer(&mut self, ending: Ending, heard: Heard) -> Result<()> {
        let Ending { id, reason, frames, mut transcript, dropouts, resume, spoken, is_live, at } = ending;
        transcript.fill(heard.segments, heard.rejected, &dropouts);
        let has_unheard_sound = !transcript.rejected.is_empty() || transcript.unread_s > 0.0;
        // The reply needs only the text, so it starts while frames are still being read.
        spoken.send_modify(|spoken| spoken.end = Some(End { at, is_live, has_unheard_sound }));
        let (features, frames_dropped) = frames.finish().await;
        let metrics = &self.shared.metrics;
        metrics.dropped_frames.inc_by(frames_dropped.into());
        metrics.unread_audio_seconds.inc_by(transcript.unread_s.into());
        metrics.answer_wait_seconds.observe(at.elapsed().as_secs_f64());
        let answer = Answer { id, transcript, features, frames_dropped, reason, resume: Some(resume) };
        self.send(Event::Answer(Box::new(answer))).await?;
        spoken.send_modify(|spoken| spoken.is_delivered = true);
        self.answer_index = self.answer_index.wrapping_add(1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Architecture, Config, ModelSpec, Provenance, Role, Shapes, device::Inbox, speech::Speech, whisper::Tokens,
    };
    use tokio::sync::mpsc::channel;

    fn reporter(events: Events) -> Reporter {
        let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
        let spec = ModelSpec::read(Role::Speech, &config, None).unwrap();
        let Architecture::Speech(model) = &spec.architecture else { unreachable!() };
        let tokens = Tokens::read(&spec.files, model).unwrap();
        let speech = Speech::new(tokens, None, &config, Provenance::default(), Inbox::stalled().0).unwrap();
        let language = RunningLanguage::new(speech.into());
        Reporter { events, answer_index: 0, language, failure: Arc::default(), shared: Arc::default() }
    }

    #[tokio::test]
    async fn partials_never_fill_a_slow_readers_queue() {
        let (queue, queued) = channel(100);
        (0..100).for_each(|_| queue.try_send(Item::Partial { text: String::new(), channel: 0 }).unwrap());
        drop(queue);
        let (events, unread) = channel(16);
        reporter(events).run(queued).await.unwrap();
        assert_eq!(unread.len(), 9);
    }
}
