//! Sends an interview's results, in the order in which they were spoken.

use crate::{
    Answer, AnswerStart, DeliveredAnswer, EndReason, Event, ResumePoint,
    frames::Frames,
    hearing::Settled,
    ledger::Ledger,
    outbox::Outbox,
    spoken::{End, Spoken},
};
use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::Instant,
};
use tokio::sync::{mpsc::Receiver, watch};
use vivad_roles::{Rejected, RunningLanguage, Segment, Transcript};
use vivad_runtime::{Error, Result, Runtime};
use vivad_scheduler::policy::Stage;

pub enum Item {
    Partial {
        text: String,
        channel: usize,
    },
    Segment {
        settled: Settled,
        spoken: watch::Sender<Spoken>,
    },
    /// As [`Spoken::tails`].
    Guess {
        tails: Option<Vec<Segment>>,
        spoken: watch::Sender<Spoken>,
    },
    /// An event about speaking, and the stream's time when it was known.
    Told {
        event: Event,
        at_s: f32,
    },
    Reopen {
        time_s: f32,
        spoken: watch::Sender<Spoken>,
    },
    Close {
        spoken: watch::Sender<Spoken>,
    },
    End(Box<Ending>),
}

pub struct Ending {
    pub id: String,
    pub reason: EndReason,
    pub part: u32,
    pub frames: Frames,
    /// The part's transcript without its segments, which the reporter fills in.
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
    /// What the open answer was last delivered with, unless it is final.
    pub ended: Option<Arc<Transcript>>,
    pub language: RunningLanguage,
    /// Set here if the speech model fails.
    pub failure: Arc<OnceLock<Error>>,
    pub runtime: Arc<Runtime>,
}

/// What the open part has so far.
#[derive(Default)]
struct Heard {
    segments: Vec<Segment>,
    rejected: Vec<Rejected>,
    background: Vec<Segment>,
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
                Item::Segment { settled, spoken } => {
                    let transcribed = match settled.transcription.await {
                        Ok(transcribed) if settled.is_background => Ok(transcribed),
                        Ok(transcribed) => self.language.apply(transcribed, settled.urgency).await,
                        failed => failed,
                    };
                    let mut segments = match transcribed {
                        Ok(transcribed) => {
                            heard.rejected.extend(transcribed.rejected);
                            transcribed.segments
                        }
                        Err(error) => return self.fail(heard, error).await,
                    };
                    if !settled.is_background {
                        spoken.send_modify(|spoken| spoken.settle(&segments));
                    }
                    if !settled.shows_words {
                        segments.iter_mut().for_each(|segment| segment.words.clear());
                    }
                    if settled.is_background {
                        heard.background.append(&mut segments);
                    }
                    for segment in segments {
                        heard.segments.push(segment.clone());
                        let index = self.answer_index;
                        self.send(|ledger| ledger.settle(index, &segment).then_some(Event::Segment(segment))).await?;
                    }
                }
                Item::Guess { tails, spoken } => spoken.send_modify(|spoken| spoken.tails = tails),
                Item::Told { event, at_s } => {
                    self.send(|ledger| ledger.tell(self.answer_index, at_s).then_some(event)).await?;
                }
                Item::Reopen { time_s, spoken } => {
                    // The reply stops first, so that none of its text follows the event.
                    spoken.send_modify(Spoken::reopen);
                    let enter = |ledger: &mut Ledger| {
                        ledger.reopen(self.answer_index);
                        Some(Event::Reopened { time_s })
                    };
                    self.send(enter).await?;
                }
                Item::Close { spoken } => {
                    spoken.send_modify(|spoken| spoken.can_reopen = false);
                    self.ended = None;
                    self.answer_index = self.answer_index.wrapping_add(1);
                }
                Item::End(ending) => self.end_answer(*ending, std::mem::take(&mut heard)).await?,
            }
        }
        Ok(())
    }

    async fn send(&self, enter: impl FnOnce(&mut Ledger) -> Option<Event>) -> Result<()> {
        self.outbox.send_with(self.answer_index, enter).await
    }

    /// Fills in the transcript of a part, and of the earlier parts of its answer.
    fn fill(&self, transcript: &mut Transcript, mut heard: Heard, dropouts: &[Range<usize>]) {
        if let Some(earlier) = &self.ended {
            heard.segments.extend_from_slice(&earlier.segments);
            heard.rejected.extend_from_slice(&earlier.rejected);
            heard.background.extend_from_slice(&earlier.background);
            transcript.duration_s += earlier.duration_s;
            transcript.unread_s += earlier.unread_s;
        }
        heard.rejected.append(&mut transcript.rejected);
        transcript.background.append(&mut heard.background);
        transcript.background.sort_by(|a, b| a.time_s.start.total_cmp(&b.time_s.start));
        transcript.fill(heard.segments, heard.rejected, dropouts);
    }

    /// Sends the answer so far, and then gives the error.
    async fn fail(&self, heard: Heard, error: Error) -> Result<()> {
        let mut answer = Answer { reason: EndReason::ModelFailed, ..Answer::default() };
        self.fill(&mut answer.transcript, heard, &[]);
        self.outbox.ledger.lock().cut_off(self.answer_index);
        self.outbox.send(self.answer_index, Event::Answer(Box::new(answer))).await?;
        Err(self.failure.get_or_init(|| error).clone())
    }

    async fn end_answer(&mut self, ending: Ending, heard: Heard) -> Result<()> {
        let Ending {
            id,
            reason,
            part,
            frames,
            mut transcript,
            dropouts,
            resume,
            mut next_start,
            audio_offset,
            spoken,
            stage,
            at,
        } = ending;
        self.fill(&mut transcript, heard, &dropouts);
        let has_unheard_sound =
            !(transcript.rejected.is_empty() && transcript.background.is_empty()) || transcript.unread_s > 0.0;
        self.ended = next_start.ended.as_mut().map(|ended| {
            ended.transcript = Arc::new(transcript.clone());
            ended.transcript.clone()
        });
        let can_reopen = self.ended.is_some();
        // The reply needs only the text, so it starts while frames are still being read.
        spoken.send_modify(|spoken| {
            spoken.end = Some(End { at, stage, has_unheard_sound });
            spoken.can_reopen = can_reopen;
        });
        frames.finish().await;
        let index = self.answer_index;
        let mut answer =
            Answer { id, transcript, reason, end_s: next_start.time_s as f32, can_reopen, resume, ..Answer::default() };
        let next_index = next_start.index;
        self.outbox.ledger.lock().add_frames(index, &mut answer);
        let metrics = &self.runtime.metrics;
        metrics.dropped_frames.inc_by(answer.frames_dropped.into());
        metrics.unread_audio_seconds.inc_by(answer.transcript.unread_s.into());
        metrics.answer_wait_seconds.observe(at.elapsed().as_secs_f64());
        let delivered = DeliveredAnswer { index, segments: spoken.borrow().segments[..].into(), has_unheard_sound };
        let enter = |ledger: &mut Ledger| {
            ledger.deliver(&delivered, part, next_start, audio_offset);
            Some(Event::Answer(Box::new(answer)))
        };
        self.send(enter).await?;
        spoken.send_modify(|spoken| spoken.is_delivered = true);
        self.answer_index = next_index;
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
        Reporter { outbox, answer_index: 0, ended: None, language, failure: Arc::default(), runtime }
            .run(queued)
            .await
            .unwrap();
        assert_eq!(unread.len(), 9);
    }
}
