//! Work on one channel's unsettled speech: provisional texts, and speculation that a pause is the answer's end.

use crate::reporter::Transcription;
use futures::future::MaybeDone;
use std::{ops::Range, pin::Pin, sync::Arc, time::Duration};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use vivad_media::{SAMPLE_RATE, Segment, Segmenter};
use vivad_roles::{Settings, Speech, Transcribed};
use vivad_runtime::Urgency;
use vivad_scheduler::policy::{Need, PROVISIONAL_PERIOD_S, Stage};

/// A partial is due after this much new speech.
const PARTIAL_SAMPLES: usize = SAMPLE_RATE;
/// Provisional work waits this long, so that none starts on audio that arrives faster than it is spoken.
const PROVISIONAL_DELAY: Duration = Duration::from_millis(20);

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
        MaybeDone::Future(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(delay) = delay {
                sleep(delay).await;
            }
            transcription.await
        })))
    }

    /// Transcribes a settled segment, reusing a speculative transcription of the same range.
    pub fn settle(
        &mut self,
        speech: &Arc<Speech>,
        segment: Segment,
        settings: &Settings,
        stage: Stage,
    ) -> (Transcription, Urgency) {
        let mut this = std::mem::take(self);
        let priority = Need::Segment.priority(stage);
        if let Some(work) = this.provisional.take_if(|work| work.speculative && work.range == segment.range()) {
            work.urgency.set(priority);
            return (work.transcription, work.urgency);
        }
        let urgency = Urgency::new(priority);
        (this.start(speech, segment, settings.clone(), &urgency, None), urgency)
    }

    /// At a pause, starts on the tail in case the answer is over. Otherwise keeps one provisional text going.
    pub fn look_ahead(&mut self, speech: &Arc<Speech>, segmenter: &Segmenter, settings: &Settings, partials: bool) {
        let Some(range) = segmenter.tail_range() else { return };
        let paused = segmenter.is_paused();
        let interval = match (partials, speech.abilities.takes_draft_tokens) {
            (true, _) => PARTIAL_SAMPLES,
            (false, true) => PROVISIONAL_PERIOD_S as usize * SAMPLE_RATE,
            (false, false) if paused => 0,
            (false, false) => return,
        };
        let due = match &self.provisional {
            Some(work) if paused => !(work.speculative && work.range == range),
            Some(work) => !matches!(work.transcription, MaybeDone::Future(_)) && range.end >= work.range.end + interval,
            None => paused || range.len() >= interval,
        };
        let Some(tail) = due.then(|| segmenter.tail()).flatten() else { return };
        let settings = if paused { settings.clone() } else { settings.provisional() };
        let urgency = Urgency::new(Need::Provisional.priority(Stage::Open));
        let transcription = self.start(speech, tail, settings, &urgency, Some(PROVISIONAL_DELAY));
        self.provisional = Some(Provisional { range, speculative: paused, urgency, transcription });
    }

    /// The provisional text, once the work that is running has finished. With none running, this never returns.
    pub async fn next_text(&mut self) -> Option<String> {
        let running = self.provisional.as_mut().map(|work| &mut work.transcription);
        let Some(transcription) = running.filter(|transcription| matches!(transcription, MaybeDone::Future(_))) else {
            return std::future::pending().await;
        };
        (&mut *transcription).await;
        let Some(Ok(Ok(Transcribed { segments, tokens, .. }))) = Pin::new(transcription).output_mut() else {
            return None;
        };
        self.draft = tokens.clone();
        Some(segments.iter().map(|segment| segment.text.as_str()).collect::<Vec<_>>().join(" "))
    }
}
