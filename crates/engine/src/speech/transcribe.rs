//! One segment from audio to checked text: decode, judge, try again where in doubt, and recover what was skipped.

use super::{
    Rejected, Segment, Settings, Speech, Urgency, coverage,
    hypothesis::Hypothesis,
    judge::{self, Verdict},
};
use crate::{
    Priority, Result,
    config::Window,
    device::{Job, Pending, Task},
    preparation::prepare_unless_live,
    whisper::{Decoding, DecodingOptions},
};
use futures::{FutureExt, future::BoxFuture};
use std::{ops::Range, sync::Arc, time::Instant};
use tokio::task::spawn_blocking;
use vivad_media::{self as media, FRAME_SAMPLES, SAMPLE_RATE};
use vivad_scheduler::{FULL_WINDOW_S, fitted_window_s};

/// Speech recovered from a gap may have gaps of its own. Recovery recurses at most this deep.
const MAX_RECOVERIES: usize = 3;

/// What was said in one segment of audio, and when the device worked on it.
#[derive(Clone)]
pub struct Transcribed {
    /// Empty for a sound that was not speech. There are several where skipped speech was recovered.
    pub segments: Vec<Segment>,
    pub rejected: Vec<Rejected>,
    /// The first decoding's tokens, which can be the draft for a longer piece of the same speech.
    pub tokens: Arc<[u32]>,
    pub(super) compute_span: Range<Instant>,
}

impl Speech {
    pub async fn transcribe_segment(
        self: Arc<Self>,
        audio: media::Segment,
        settings: Settings,
        urgency: Urgency,
    ) -> Result<Transcribed> {
        self.transcribe_and_recover(Arc::new(audio), &settings, &urgency, 0).await
    }

    fn transcribe_and_recover<'a>(
        self: &'a Arc<Self>,
        audio: Arc<media::Segment>,
        settings: &'a Settings,
        urgency: &'a Urgency,
        depth: usize,
    ) -> BoxFuture<'a, Result<Transcribed>> {
        async move {
            let (mut hypothesis, mut compute_span) = self.decode(&audio, settings, urgency).await?;
            let tokens = hypothesis.tokens[..].into();
            let mut verdict = self.judge(&hypothesis, &audio);
            if let Some(plain) = retry_settings(&hypothesis, verdict, &audio, settings) {
                let (second, again) = self.decode(&audio, &plain, urgency).await?;
                compute_span.end = again.end;
                let second_verdict = self.judge(&second, &audio);
                // The prompted text is kept only if it is a respelling of the text decoded without the prompt.
                if verdict == Verdict::Spoken && judge::agree(&hypothesis.text(), &second.text()) {
                    verdict = second_verdict;
                } else {
                    hypothesis = second;
                    verdict = second_verdict;
                }
            }
            // Doubtful text is dropped from a recovered gap, which may not be speech at all, and from provisional work.
            let least = if depth == 0 && !settings.is_provisional { Verdict::Doubtful } else { Verdict::Spoken };
            if verdict < least || hypothesis.text().is_empty() {
                return Ok(Transcribed {
                    segments: Vec::new(),
                    rejected: vec![Rejected::new(&audio)],
                    tokens,
                    compute_span,
                });
            }

            let mut segments = Vec::new();
            let mut rejected = Vec::new();
            let mut start = audio.start;
            let mut taken = 0;
            let urgency = &Urgency { draft: Arc::default(), ..urgency.clone() };
            let may_recover = depth < MAX_RECOVERIES && !self.tokens.paced;
            for gap in if may_recover { coverage::gaps(&hypothesis, &audio) } else { Vec::new() } {
                let Some(skipped) = audio.part(gap.samples.clone()) else { continue };
                let recovered = self.transcribe_and_recover(Arc::new(skipped), settings, urgency, depth + 1).await?;
                compute_span.end = recovered.compute_span.end;
                rejected.extend(recovered.rejected);
                // The text is split around a rejected sound too, so that the sound adds to no speaking time or rate.
                let rest = hypothesis.split_off(gap.tokens_before.saturating_sub(taken));
                taken += hypothesis.tokens.len();
                segments.extend(Segment::new(&hypothesis, &audio, start..gap.samples.start, verdict));
                segments.extend(recovered.segments);
                hypothesis = rest;
                start = gap.samples.end;
            }
            segments.extend(Segment::new(&hypothesis, &audio, start..audio.range().end, verdict));
            Ok(Transcribed { segments, rejected, tokens, compute_span })
        }
        .boxed()
    }

    /// Seeded weights write noise, which benchmarks must treat as speech.
    fn judge(&self, hypothesis: &Hypothesis, audio: &media::Segment) -> Verdict {
        if self.tokens.paced { Verdict::Spoken } else { judge::judge(hypothesis, audio) }
    }

    async fn decode(
        self: &Arc<Self>,
        audio: &Arc<media::Segment>,
        settings: &Settings,
        urgency: &Urgency,
    ) -> Result<(Hypothesis, Range<Instant>)> {
        let window_s = window_s(audio, settings);
        let this = self.clone();
        let samples = audio.clone();
        let features = move || match &this.mel {
            Some(mel) => mel.compute(&samples.samples, window_s * SAMPLE_RATE / FRAME_SAMPLES),
            None => samples.samples.clone(),
        };
        let input = prepare_unless_live(urgency.priority != Priority::Normal, move || Ok(features())).await?;
        let (reply, pending) = Pending::new();
        let Urgency { priority, awaited, draft } = urgency.clone();
        let audio_s = media::seconds(audio.samples.len());
        let options = DecodingOptions {
            language: settings.language,
            prompt: settings.prompt.clone(),
            keywords: settings.keywords.clone(),
            draft,
            aligns: !settings.is_provisional,
        };
        let decoding = Box::new(Decoding::new(self.tokens.clone(), options, window_s, audio_s));
        self.inbox.submit(vec![Job { task: Task::Speech { input, decoding, reply }, priority, awaited }]).await?;
        let (decoding, compute_span) = pending.wait().await?;
        let audio = audio.clone();
        let word_times = settings.word_times;
        Ok((spawn_blocking(move || Hypothesis::new(*decoding, &audio, word_times)).await?, compute_span))
    }
}

fn window_s(audio: &media::Segment, settings: &Settings) -> usize {
    fitted_window_s(audio.samples.len() as f64 / SAMPLE_RATE as f64).max(settings.window.shortest_s())
}

/// The settings for a second try, if the first is in doubt and there is anything to change: the full window, and no
/// prompt or keywords. Decoding is greedy, so the same settings would give the same text.
fn retry_settings(
    first: &Hypothesis,
    verdict: Verdict,
    audio: &media::Segment,
    settings: &Settings,
) -> Option<Settings> {
    /// A fitted window's text is tried again below this mean log-probability.
    const SURE: f32 = -0.6;
    if first.vocabulary.paced {
        return None;
    }
    let is_biased = !settings.prompt.is_empty() || !settings.keywords.is_empty();
    // A prompt makes the model sure of the language, whatever the sound is.
    let may_be_prompted = !settings.prompt.is_empty()
        && (audio.vad_score() < judge::CLEAR_VOICE || judge::echoes(&first.text(), &settings.prompt_text));
    if is_biased && (verdict < Verdict::Spoken || may_be_prompted) {
        return Some(Settings {
            prompt: Vec::new(),
            keywords: Arc::default(),
            window: Window::Full,
            ..settings.clone()
        });
    }
    let is_unsure = verdict < Verdict::Spoken || first.looped || first.mean_logprob() < SURE;
    (is_unsure && window_s(audio, settings) < FULL_WINDOW_S)
        .then(|| Settings { window: Window::Full, ..settings.clone() })
}
