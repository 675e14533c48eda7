//! Work on one channel's unsettled speech: partials, drafts, and speculation that a pause is the answer's end.

use super::reporter::Transcription;
use crate::{
    Priority,
    speech::{Settings, Speech, Transcribed, Urgency},
};
use futures::future::MaybeDone;
use std::{
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use vivad_media::{SAMPLE_RATE, Segment, Segmenter};

/// A partial is due after this much new speech.
const PARTIAL_SAMPLES: usize = SAMPLE_RATE;
/// With partials off, a speaker who never pauses still gets a new draft after this much speech.
const DRAFT_SAMPLES: usize = 6 * SAMPLE_RATE;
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
    awaited: Arc<AtomicBool>,
    transcription: Transcription,
}

fn start(speech: &Arc<Speech>, segment: Segment, settings: Settings, urgency: Urgency) -> Transcription {
    let speech = speech.clone();
    MaybeDone::Future(AbortOnDropHandle::new(tokio::spawn(async move {
        if urgency.priority == Priority::Spare {
            sleep(PROVISIONAL_DELAY).await;
        }
        speech.transcribe_segment(segment.into(), settings, urgency).await
    })))
}

impl Tail {
    /// Transcribes a settled segment, reusing a speculative transcription of the same range. `awaited` is the answer's
    /// flag, or `None` for a stream over its rate limit.
    pub fn settle(
        &mut self,
        speech: &Arc<Speech>,
        segment: Segment,
        settings: &Settings,
        awaited: Option<Arc<AtomicBool>>,
    ) -> Transcription {
        let Self { provisional, draft } = std::mem::take(self);
        match provisional.filter(|work| awaited.is_some() && work.speculative && work.range == segment.range()) {
            Some(work) => {
                work.awaited.store(true, Relaxed);
                work.transcription
            }
            None => {
                let priority = if awaited.is_some() { Priority::Live } else { Priority::Normal };
                start(speech, segment, settings.clone(), Urgency { priority, awaited, draft })
            }
        }
    }

    /// At a pause, starts on the tail in case the answer is over. Otherwise keeps one partial or draft going.
    pub fn look_ahead(&mut self, speech: &Arc<Speech>, segmenter: &Segmenter, settings: &Settings, partials: bool) {
        let Some(range) = segmenter.tail_range() else { return };
        let paused = segmenter.is_paused();
        let interval = match (partials, speech.is_stepped()) {
            (true, _) => PARTIAL_SAMPLES,
            (false, true) => DRAFT_SAMPLES,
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
        let awaited = Arc::<AtomicBool>::default();
        let urgency = Urgency { priority: Priority::Spare, awaited: Some(awaited.clone()), draft: self.draft.clone() };
        let transcription = start(speech, tail, settings, urgency);
        self.provisional = Some(Provisional { range, speculative: paused, awaited, transcription });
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
