//! One judged text for a piece of audio.

use super::{
    coverage,
    front::{Settings, Speech},
    hypothesis::Hypothesis,
    judge::{self, Verdict},
    whisper::{DecodingOptions, WindowCall},
};
use std::{ops::Range, sync::Arc, time::Instant};
use tokio::task::spawn_blocking;
use vivad_config::Window;
use vivad_media::{self as media, SAMPLE_RATE};
use vivad_runtime::{Result, Urgency, prepare_at};
use vivad_scheduler::{FULL_WINDOW_S, fitted_window_s};

/// Less speech than this cannot be told to be in one language and not in another.
const PLAIN_LANGUAGE_S: f32 = 1.5;
/// Another language is tried where the stated one is less likely than this.
const UNLIKELY_LANGUAGE: f32 = 0.1;

pub struct Attempt {
    pub hypothesis: Hypothesis,
    pub verdict: Verdict,
    /// The speech that the text leaves out.
    pub gaps: Vec<Range<usize>>,
    /// Where the text is too thin for the speech, and so may leave some out.
    pub thin_stretch: Option<Range<usize>>,
}

impl Attempt {
    pub fn has_no_fault(&self) -> bool {
        self.verdict == Verdict::Spoken && self.gaps.is_empty()
    }

    pub fn is_whole(&self) -> bool {
        self.has_no_fault() && self.thin_stretch.is_none()
    }

    /// The speech that is missing, or else the speech that may be.
    pub fn suspects(&self) -> &[Range<usize>] {
        if self.gaps.is_empty() { self.thin_stretch.as_slice() } else { &self.gaps }
    }

    /// Whether the audio is beyond doubt in the text's language. An old or noisy recording of English has a probability
    /// of only 0.8, so less will do where the voice and the text are both clear.
    pub fn has_plain_language(&self, audio: &media::Segment) -> bool {
        let is_clear = self.verdict == Verdict::Spoken && judge::is_clear_voice(audio);
        let least = if is_clear { judge::CLEAR_LANGUAGE } else { judge::SURE_LANGUAGE };
        judge::voiced_s(audio) >= PLAIN_LANGUAGE_S
            && self.hypothesis.language_probability.is_none_or(|probability| probability >= least)
    }
}

/// Makes all the attempts at one segment and its parts.
pub struct Decoder {
    pub speech: Arc<Speech>,
    pub urgency: Urgency,
    /// The tokens of the latest attempt, or at first of an earlier transcription of the same speech.
    pub draft: Arc<[u32]>,
    pub compute_span: Option<Range<Instant>>,
}

impl Decoder {
    /// Decodes the audio, and again wherever the language, the prompt or the window may have misled the model.
    pub async fn attempt(&mut self, audio: &Arc<media::Segment>, settings: &Settings) -> Result<Attempt> {
        let mut attempt = self.decode(audio, settings).await?;
        let mut settings = settings.clone();
        if let Some(other) = other_language(&attempt.hypothesis, audio) {
            // The prompt is in the stated language, and would draw the text back to it.
            let foreign = Settings { language: Some(other), prompt: Vec::new(), ..settings.clone() };
            let second = self.decode(audio, &foreign).await?;
            if second.has_plain_language(audio) && second.verdict > Verdict::MadeUp {
                attempt = second;
                settings = foreign;
            }
        }
        let Some(plain) = retry_settings(&attempt, audio, &settings) else { return Ok(attempt) };
        let second = self.decode(audio, &plain).await?;
        // A prompted text is kept only if it is a respelling of the text decoded without the prompt.
        let is_respelling = !settings.prompt.is_empty()
            && attempt.verdict == Verdict::Spoken
            && judge::agree(&attempt.hypothesis.text(), &second.hypothesis.text());
        Ok(if is_respelling { Attempt { verdict: second.verdict, ..attempt } } else { second })
    }

    async fn decode(&mut self, audio: &Arc<media::Segment>, settings: &Settings) -> Result<Attempt> {
        let window_s = window_s(audio, settings);
        let speech = self.speech.clone();
        let samples = audio.clone();
        let features = move || Ok((speech.abilities.features)(&samples.samples, window_s));
        let features = prepare_at(self.urgency.priority(), features).await?;
        let options = DecodingOptions {
            window_s,
            audio_s: media::seconds(audio.samples.len()),
            language: settings.language,
            prompt: settings.prompt.clone(),
            keywords: settings.keywords.clone(),
            draft: self.draft.clone(),
            aligns: !settings.is_provisional,
            with_timestamps: settings.with_timestamps,
        };
        let (job, pending) = WindowCall::job((features, options), &self.urgency);
        self.speech.inbox.submit(vec![job]).await?;
        let (written, span) = pending.wait().await?;
        self.compute_span.get_or_insert(span.clone()).end = span.end;
        self.draft = written.text[..].into();

        let audio = audio.clone();
        let tokens = self.speech.tokens.clone();
        let word_times = settings.word_times;
        let check = move || {
            let hypothesis = Hypothesis::new(written, tokens, &audio, word_times);
            Attempt {
                verdict: judge::judge(&hypothesis, &audio),
                gaps: coverage::gaps(&hypothesis, &audio),
                thin_stretch: coverage::thin_stretch(&hypothesis, &audio),
                hypothesis,
            }
        };
        Ok(spawn_blocking(check).await?)
    }
}

fn window_s(audio: &media::Segment, settings: &Settings) -> usize {
    fitted_window_s(audio.samples.len() as f64 / SAMPLE_RATE as f64).max(settings.window.shortest_s())
}

/// The language to try, if the model does not believe the one that it was told.
fn other_language(hypothesis: &Hypothesis, audio: &media::Segment) -> Option<u32> {
    let is_unlikely = hypothesis.language_probability? < UNLIKELY_LANGUAGE;
    let other = hypothesis.likeliest_language?;
    let is_speech = judge::voiced_s(audio) >= PLAIN_LANGUAGE_S && judge::is_clear_voice(audio);
    (is_unlikely && is_speech && Some(other) != hypothesis.language).then_some(other)
}

/// The settings for a second try, if the first is in doubt and there is anything to change: the full window, and no
/// prompt or keywords. Decoding is greedy, so the same settings would give the same text.
fn retry_settings(first: &Attempt, audio: &media::Segment, settings: &Settings) -> Option<Settings> {
    let Attempt { hypothesis, verdict, .. } = first;
    let is_biased = !settings.prompt.is_empty() || !settings.keywords.is_empty();
    // A prompt makes the model sure of the language, whatever the sound is.
    let may_be_prompted = !settings.prompt.is_empty()
        && (!judge::is_clear_voice(audio) || judge::echoes(&hypothesis.text(), &settings.prompt_text));
    let full = Settings { window: Window::Full, ..settings.clone() };
    if is_biased && (*verdict < Verdict::Spoken || may_be_prompted) {
        return Some(Settings { prompt: Vec::new(), keywords: Arc::default(), ..full });
    }
    let is_unsure = *verdict < Verdict::Spoken
        || hypothesis.mean_logprob() < judge::FLUENT_LOGPROB
        || judge::repeats_a_phrase(&hypothesis.tokens);
    (is_unsure && window_s(audio, settings) < FULL_WINDOW_S).then_some(full)
}
