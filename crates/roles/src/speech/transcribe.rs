//! One segment from audio to checked text.
//!
//! Whisper hears a fragment badly, so clear speech that was skipped is never decoded alone while there is another way. A text
//! that fails the judge or the coverage check is written again with timestamp tokens. If that fails too, the audio is
//! cut at a pause, and each side starts over.

use super::{
    attempt::{Attempt, Decoder},
    coverage,
    front::{Settings, Speech},
    judge::{self, Verdict},
    segment::{Rejected, Segment},
};
use futures::{FutureExt, future::BoxFuture};
use std::{ops::Range, sync::Arc, time::Instant};
use vivad_config::Window;
use vivad_media as media;
use vivad_runtime::{Result, Urgency};

/// A side may be cut again, this many times in all.
const MAX_CUTS: usize = 4;

/// What was said in one segment of audio, and when the device worked on it.
#[derive(Clone, Default)]
pub struct Transcribed {
    /// Empty for a sound that was not speech. There are several where the audio was cut.
    pub segments: Vec<Segment>,
    pub rejected: Vec<Rejected>,
    /// The first attempt's tokens, which can be the draft for a longer piece of the same speech.
    pub tokens: Arc<[u32]>,
    pub(super) compute_span: Option<Range<Instant>>,
    /// `None` where the caller stated the language.
    pub(super) detected: Option<Detected>,
}

#[derive(Clone)]
pub(super) enum Detected {
    Plainly(u32),
    /// From too little speech to be sure. It keeps what is needed to transcribe the segment again.
    ByGuess {
        language: u32,
        audio: Arc<media::Segment>,
        settings: Settings,
    },
}

impl Speech {
    /// `draft` has the tokens of an earlier text of the start of the same speech. They speed it up, and change no text.
    pub async fn transcribe_segment(
        self: Arc<Self>,
        audio: Arc<media::Segment>,
        settings: Settings,
        urgency: Urgency,
        draft: Arc<[u32]>,
    ) -> Result<Transcribed> {
        let mut decoder = Decoder { speech: self, urgency, draft, compute_span: None };
        let first = decoder.attempt(&audio, &settings).await?;
        let tokens = first.hypothesis.tokens[..].into();
        let detected = match (settings.language, first.hypothesis.language) {
            (None, Some(language)) if first.has_plain_language(&audio) => Some(Detected::Plainly(language)),
            (None, Some(language)) => {
                Some(Detected::ByGuess { language, audio: audio.clone(), settings: settings.clone() })
            }
            _ => None,
        };
        let heard = if settings.is_provisional {
            accept(&first, &audio, Verdict::Spoken)
        } else {
            // A short side is no ground to detect the language on.
            let language = settings.language.or(first.hypothesis.language);
            let settings = Settings { language, window: Window::Full, ..settings };
            decoder.complete(first, audio, &settings, Verdict::Doubtful, 0).await?
        };
        Ok(Transcribed { tokens, compute_span: decoder.compute_span, detected, ..heard })
    }
}

impl Decoder {
    /// Goes on from the first attempt at this audio. A text under the verdict `least` is rejected.
    fn complete<'a>(
        &'a mut self,
        mut best: Attempt,
        audio: Arc<media::Segment>,
        settings: &'a Settings,
        least: Verdict,
        cuts: usize,
    ) -> BoxFuture<'a, Result<Transcribed>> {
        async move {
            if best.is_whole() || (best.verdict == Verdict::MadeUp && !judge::is_clear_voice(&audio)) {
                return Ok(accept(&best, &audio, least));
            }
            if best.verdict == Verdict::Spoken && self.are_only_sounds(best.suspects(), &audio, settings).await? {
                return Ok(accept(&best, &audio, least));
            }
            if self.speech.abilities.has_timestamps {
                let second = self.attempt(&audio, &Settings { with_timestamps: true, ..settings.clone() }).await?;
                if second.is_whole() {
                    return Ok(accept(&second, &audio, least));
                }
                let is_better = skipped(&second) < skipped(&best) || (second.has_no_fault() && !best.has_no_fault());
                if second.verdict >= best.verdict.max(Verdict::Doubtful) && is_better {
                    best = second;
                }
            }
            let whole = audio.range();
            let sides = coverage::cut(&best.gaps, best.thin_stretch.as_ref(), &audio)
                .and_then(|at| Some([audio.part(whole.start..at)?, audio.part(at..whole.end)?]));
            let Some(sides) = sides.filter(|_| cuts < MAX_CUTS) else { return Ok(accept(&best, &audio, least)) };

            let mut parts = Transcribed::default();
            for side in sides.map(Arc::new) {
                // Music or a cough beside speech must not become a doubtful text.
                let is_speech = best.verdict > Verdict::MadeUp && judge::is_clear_voice(&side);
                let least = if is_speech { least } else { Verdict::Spoken };
                let first = self.attempt(&side, settings).await?;
                let part = self.complete(first, side, settings, least, cuts + 1).await?;
                parts.segments.extend(part.segments);
                parts.rejected.extend(part.rejected);
            }
            // A doubtful text of all the speech is better than a sure one of some.
            let has_lost_speech = best.gaps.is_empty() && !parts.rejected.is_empty();
            let is_worse = best.verdict >= least && (parts.segments.is_empty() || has_lost_speech);
            Ok(if is_worse { accept(&best, &audio, least) } else { parts })
        }
        .boxed()
    }

    /// Whether there are gaps, and none holds speech. A cough beside an answer then costs one more pass, and not three.
    async fn are_only_sounds(
        &mut self,
        gaps: &[Range<usize>],
        audio: &media::Segment,
        settings: &Settings,
    ) -> Result<bool> {
        let sounds: Vec<_> = gaps.iter().filter_map(|gap| audio.part(gap.clone())).collect();
        if sounds.is_empty() || sounds.iter().any(judge::is_clear_voice) {
            return Ok(false);
        }
        let draft = self.draft.clone();
        for sound in sounds {
            if self.attempt(&sound.into(), settings).await?.verdict > Verdict::MadeUp {
                self.draft = draft;
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn skipped(attempt: &Attempt) -> usize {
    attempt.gaps.iter().map(Range::len).sum()
}

/// The attempt as the result. Any speech that it lacks is listed as rejected.
fn accept(attempt: &Attempt, audio: &media::Segment, least: Verdict) -> Transcribed {
    if attempt.verdict < least {
        return Transcribed { rejected: vec![Rejected::new(audio, &audio.speech())], ..Transcribed::default() };
    }
    Transcribed {
        segments: vec![Segment::new(attempt, audio)],
        rejected: attempt.gaps.iter().map(|gap| Rejected::new(audio, gap)).collect(),
        ..Transcribed::default()
    }
}
