//! Sends an interview's results, in the order in which they were spoken.

use crate::{
    Answer, AnswerStart, DeliveredAnswer, EndReason, Event, ResumePoint,
    frames::Frames,
    ledger::Ledger,
    outbox::Outbox,
    spoken::{End, Spoken},
};
use futures::future::MaybeDone;
use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::Instant,
};
use tokio::sync::{mpsc::Receiver, watch};
use tokio_util::task::AbortOnDropHandle;
use vivad_roles::{Rejected, RunningLanguage, Segment, Transcribed, Transcript};
use vivad_runtime::{Error, Result, Runtime, Urgency};
use vivad_scheduler::policy::Stage;

/// A segment that is being transcribed, or has been.
pub type Transcription = MaybeDone<AbortOnDropHandle<Result<Transcribed>>>;

pub enum Item {
    Partial { text: String, channel: usize },
    Segment { transcription: Transcription, shows_words: bool, spoken: watch::Sender<Spoken>, urgency: Urgency },
    End(Box<Ending>),
}

pub struct Ending {
    pub id: String,
    pub reason: EndReason,
    pub frames: Frames,
    /// The answer's transcript without its segments, which the reporter fills in.
    pub transcript: Transcript,
    pub dropouts: Vec<Range<usize>>,
    pub resume: Option<ResumePoint>,
    pub next_start: AnswerStart,
    /// The first byte of audio that the next answer needs.
    pub audio_offset: u64,
    pub spoken: watch::Sender<Spoken>,
    pub stage: Stage,
    pub at: Instant,
}

pub struct Reporter {
    pub outbox: Outbox,
    pub answer_index: u32,
    pub language: RunningLanguage,
    /// Set here if the speech model fails.
    pub failure: Arc<OnceLock<Error>>,
    pub runtime: Arc<Runtime>,
}

/// What the open answer has so far.
#[derive(Default)]
struct Heard {
    segments: Vec<Segment>,
    rejected: Vec<Rejected>,
}

impl Reporter {
    pub async fn run(mut self, mut queue: Receiver<Item>) -> Result<()> {
        let mut heard = Heard::default();
        while let Some(item) = queue.recv().await {
            match item {
                // Partials are dropped while the caller's event queue is more than half full.
                Item::Partial { .. } if self.outbox.sender.capacity() < self.outbox.sender.max_capacity() / 2 => {}
                Item::Partial { text, channel } => {
                    self.send(|ledger| (!ledger.is_behind(channel)).then_some(Event::Partial { text, channel })).await?
                }
                Item::Segment { transcription, shows_words, spoken, urgency } => {
                    let transcribed = match self.wait_for(transcription, urgency).await {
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
                        let index = self.answer_index;
                        self.send(|ledger| ledger.settle(index, &segment).then_some(Event::Segment(segment))).await?;
                    }
                }
                Item::End(ending) => self.end_answer(*ending, std::mem::take(&mut heard)).await?,
            }
        }
        Ok(())
    }

    async fn send(&self, enter: impl FnOnce(&mut Ledger) -> Option<Event>) -> Result<()> {
        self.outbox.send_with(self.answer_index, enter).await
    }

    async fn wait_for(&mut self, mut transcription: Transcription, urgency: Urgency) -> Result<Transcribed> {
        (&mut transcription).await;
        let joined = std::pin::Pin::new(&mut transcription).take_output().ok_or_else(Error::panicked)?;
        self.language.apply(joined??, urgency).await
    }

    /// Sends the answer so far, and then gives the error.
    async fn fail(&self, heard: Heard, error: Error) -> Result<()> {
        let mut answer = Answer { reason: EndReason::ModelFailed, ..Answer::default() };
        answer.transcript.fill(heard.segments, heard.rejected, &[]);
        self.outbox.ledger.lock().cut_off(self.answer_index);
        self.outbox.send(self.answer_index, Event::Answer(Box::new(answer))).await?;
        Err(self.failure.get_or_init(|| error).clone())
    }

    async fn end_answer(&mut self, ending: Ending, heard: Heard) -> Result<()> {
        let Ending {
            id,
            reason,
            frames,
            mut transcript,
            dropouts,
            resume,
            next_start,
            audio_offset,
            spoken,
            stage,
            at,
        } = ending;
        transcript.fill(heard.segments, heard.rejected, &dropouts);
        let has_unheard_sound = !transcript.rejected.is_empty() || transcript.unread_s > 0.0;
        // The reply needs only the text, so it starts while frames are still being read.
        spoken.send_modify(|spoken| spoken.end = Some(End { at, stage, has_unheard_sound }));
        frames.finish().await;
        let index = self.answer_index;
        let mut answer = Answer { id, transcript, reason, resume, ..Answer::default() };
        self.outbox.ledger.lock().add_frames(index, &mut answer);
        let metrics = &self.runtime.metrics;
        metrics.dropped_frames.inc_by(answer.frames_dropped.into());
        metrics.unread_audio_seconds.inc_by(answer.transcript.unread_s.into());
        metrics.answer_wait_seconds.observe(at.elapsed().as_secs_f64());
        let delivered = DeliveredAnswer { index, segments: spoken.borrow().segments[..].into(), has_unheard_sound };
        let enter = |ledger: &mut Ledger| {
            ledger.deliver(&delivered, next_start, audio_offset);
            Some(Event::Answer(Box::new(answer)))
        };
        self.send(enter).await?;
        spoken.send_modify(|spoken| spoken.is_delivered = true);
        self.answer_index = self.answer_index.wrapping_add(1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use tokio::sync::mpsc::channel;
    use vivad_roles::Speech;

    #[tokio::test]
    async fn partials_never_fill_a_slow_readers_queue() {
        let (queue, queued) = channel(100);
        (0..100).for_each(|_| queue.try_send(Item::Partial { text: String::new(), channel: 0 }).unwrap());
        drop(queue);
        let (outbox, unread) = testing::outbox(16);
        let speech = testing::stalled_front::<Speech>();
        let runtime = speech.inbox.runtime.clone();
        let language = RunningLanguage::new(speech);
        Reporter { outbox, answer_index: 0, language, failure: Arc::default(), runtime }.run(queued).await.unwrap();
        assert_eq!(unread.len(), 9);
    }
}
