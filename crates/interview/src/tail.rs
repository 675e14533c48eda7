//! Work on one channel's unsettled speech: provisional texts, and speculation that a pause is the answer's end.

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use std::{ops::Range, sync::Arc, time::Duration};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use vivad_media::{SAMPLE_RATE, Segment, Segmenter};
use vivad_roles::{Settings, Speech, Transcribed, joined};
use vivad_runtime::{Result, Urgency};
use vivad_scheduler::{
    Priority,
    policy::{Need, PROVISIONAL_PERIOD_S, Stage},
};

/// A partial is due after this much new speech.
const PARTIAL_SAMPLES: usize = SAMPLE_RATE;
/// Provisional work waits this long, so that none starts on audio that arrives faster than it is spoken.
const PROVISIONAL_DELAY: Duration = Duration::from_millis(20);

/// A segment that is being transcribed, or has been. Dropping the last clone cancels it.
pub type Transcription = Shared<BoxFuture<'static, Result<Transcribed>>>;

#[derive(Default)]
pub struct Tail {
    provisional: Option<Provisional>,
    /// The tokens of the latest provisional text, which are the draft tokens for the next transcription.
    draft: Arc<[u32]>,
}

struct Provisional {
    range: Range<usize>,
    /// Whether it began at a pause with the final settings, so that its result can serve as the settled text.
    speculative: bool,
    urgency: Urgency,
    transcription: Transcription,
    is_read: bool,
    is_needed: bool,
}

impl Tail {
    fn start(
        &self,
        speech: &Arc<Speech>,
        segment: Segment,
        settings: Settings,
        urgency: &Urgency,
        delay: Option<Duration>,
    ) -> Transcription {
        let transcription =
            speech.clone().transcribe_segment(segment.into(), settings, urgency.clone(), self.draft.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(delay) = delay {
                sleep(delay).await;
            }
            transcription.await
        }));
        async move { task.await? }.boxed().shared()
    }

    /// Transcribes a segment with its final settings, reusing a speculative transcription of the same range. Also says
    /// whether this is the first time that it is needed.
    pub fn transcribe(
        &mut self,
        speech: &Arc<Speech>,
        segment: Segment,
        settings: &Settings,
        stage: Stage,
    ) -> (Transcription, Urgency, bool) {
        let priority = Need::Segment.priority(stage);
        let range = segment.range();
        let work = self.provisional.take().filter(|work| work.speculative && work.range == range);
        let work = work.unwrap_or_else(|| {
            let urgency = Urgency::new(priority);
            let transcription = self.start(speech, segment, settings.clone(), &urgency, None);
            Provisional { range, speculative: true, urgency, transcription, is_read: false, is_needed: false }
        });
        work.urgency.set(priority);
        let work = self.provisional.insert(work);
        (work.transcription.clone(), work.urgency.clone(), !std::mem::replace(&mut work.is_needed, true))
    }

    /// Forgets any work on audio from this position on, which has changed.
    pub fn forget_from(&mut self, position: usize) {
        self.provisional.take_if(|work| work.range.end > position);
    }

    /// The text that this range would be settled with, if that is known.
    pub fn final_text(&self, range: &Range<usize>) -> Option<&Transcribed> {
        let work = self.provisional.as_ref().filter(|work| work.speculative && work.range == *range)?;
        work.transcription.peek()?.as_ref().ok()
    }

    /// Cancels the work on a pause that proved to be no end, if that comes before other interviews' replies.
    pub fn cancel_if_resumed(&mut self, segmenter: &Segmenter) {
        self.provisional.take_if(|work| {
            let is_urgent = work.urgency.priority() == Priority::Awaited && !work.is_needed;
            is_urgent && work.transcription.peek().is_none() && segmenter.tail_range().as_ref() != Some(&work.range)
        });
    }

    /// At a pause, starts on the tail in case the answer is over. Otherwise keeps one provisional text going.
    pub fn look_ahead(
        &mut self,
        speech: &Arc<Speech>,
        segmenter: &Segmenter,
        settings: &Settings,
        partials: bool,
        at_a_pause: Priority,
    ) {
        let Some(range) = segmenter.tail_range() else { return };
        let paused = segmenter.is_paused();
        let interval = match (partials, speech.abilities.takes_draft_tokens) {
            (true, _) => PARTIAL_SAMPLES,
            (false, true) => PROVISIONAL_PERIOD_S as usize * SAMPLE_RATE,
            (false, false) if paused => 0,
            (false, false) => return,
        };
        let due = match &self.provisional {
            Some(work) if paused && work.speculative && work.range == range => {
                return work.urgency.set(at_a_pause.min(work.urgency.priority()));
            }
            Some(_) if paused => true,
            Some(work) => work.is_read && range.end >= work.range.end + interval,
            None => paused || range.len() >= interval,
        };
        let Some(tail) = due.then(|| segmenter.tail()).flatten() else { return };
        let settings = if paused { settings.clone() } else { settings.provisional() };
        let urgency = Urgency::new(if paused { at_a_pause } else { Need::Provisional.priority(Stage::Open) });
        let transcription = self.start(speech, tail, settings, &urgency, Some(PROVISIONAL_DELAY));
        self.provisional =
            Some(Provisional { range, speculative: paused, urgency, transcription, is_read: false, is_needed: false });
    }

    /// The provisional text, once the work that is running has finished. With none running, this never returns.
    pub async fn next_text(&mut self) -> Option<String> {
        let Some(work) = self.provisional.as_mut().filter(|work| !work.is_read) else {
            return std::future::pending().await;
        };
        let transcribed = work.transcription.clone().await;
        work.is_read = true;
        let Transcribed { segments, tokens, .. } = transcribed.ok()?;
        self.draft = tokens;
        Some(joined(&segments))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use vivad_media::{AudioFormat, Mixing, Recording};

    #[tokio::test]
    async fn a_pause_is_raised_as_it_lasts_and_its_urgent_work_is_cancelled_when_the_speech_goes_on() {
        let file = include_bytes!("../../cli/samples/answer.opus");
        let said = Recording::open(file[..].into(), AudioFormat::File, Mixing::Mono, 60).unwrap().read_all().unwrap();
        let speech: Arc<Speech> = testing::stalled_front();
        let settings = speech.settings(&Default::default()).unwrap();
        for (priority, is_kept) in [(Priority::Awaited, false), (Priority::Reply, true)] {
            let (mut segmenter, mut tail) = (Segmenter::default(), Tail::default());
            segmenter.push(&[&said[..], &[0.0; SAMPLE_RATE]].concat());
            for at_a_pause in [Priority::Spare, priority] {
                tail.look_ahead(&speech, &segmenter, &settings, false, at_a_pause);
            }
            tail.cancel_if_resumed(&segmenter);
            assert_eq!(tail.provisional.as_ref().unwrap().urgency.priority(), priority);
            segmenter.push(&said[..2 * SAMPLE_RATE]);
            tail.cancel_if_resumed(&segmenter);
            assert_eq!(tail.provisional.is_some(), is_kept);
        }
    }
}
