//! Speech to text.

mod decoding;
mod draft;
mod languages;
mod tokens;
mod transcript;

pub use decoding::Decoding;
pub use languages::language_name;
pub use tokens::Tokens;
pub use transcript::{Segment, Transcript, Word};

use crate::{
    AudioFormat, Config, Done, Error, Priority, Provenance, Result, Timing,
    config::Window,
    device::{Inbox, Job, Pending, Task},
    role::prepare,
};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};
use tokio::task::spawn_blocking;
use vivad_media::{self as media, FRAME_SAMPLES, LogMel, Recording, SAMPLE_RATE, Segmenter};
use vivad_scheduler::{FULL_WINDOW_S, fitted_window_s};

/// An upload is decoded only this many segments ahead of its transcript.
const SEGMENTS_AHEAD: usize = 4;
/// A segment of 28 s as samples and as log-mel values, and a copy of either.
pub const SEGMENT_BYTES: usize = 4 << 20;
pub const UPLOAD_BYTES: usize = (SEGMENTS_AHEAD + 1) * SEGMENT_BYTES;
/// The most of a prompt that is kept, from its end, so that the decoder still has room for 28 s of speech.
const PROMPT_TOKENS: usize = 160;
const PROMPT_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub struct SpeechOptions {
    /// Empty means the configured one.
    pub language: String,
    pub prompt: String,
    pub word_times: bool,
}

/// [`SpeechOptions`], checked and in tokens.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// `None` detects it.
    language: Option<u32>,
    prompt: Vec<u32>,
    pub word_times: bool,
    pub window: Window,
}

/// How soon a segment is wanted, and what may speed it up. None of this changes its text.
#[derive(Clone)]
pub struct Urgency {
    pub priority: Priority,
    pub awaited: Option<Arc<AtomicBool>>,
    /// The tokens of an earlier text for the start of the same speech.
    pub draft: Arc<[u32]>,
}

/// A segment's text, and when the device worked on it.
#[derive(Clone)]
pub struct Heard {
    pub segment: Segment,
    pub language: String,
    worked: Range<Instant>,
}

pub struct Speech {
    pub provenance: Provenance,
    tokens: Arc<Tokens>,
    /// `None` for an engine that takes samples, and does the rest by itself.
    mel: Option<LogMel>,
    language: Option<u32>,
    window: Window,
    max_seconds: u64,
    inbox: Inbox,
}

impl Speech {
    pub fn new(
        tokens: Tokens,
        mel: Option<LogMel>,
        config: &Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let (tokens, table) = (Arc::new(tokens), config.speech.as_ref());
        let language = tokens.language(table.and_then(|table| table.language.as_deref()).unwrap_or("auto"))?;
        let (window, max_seconds) =
            (table.map(|table| table.window).unwrap_or_default(), config.limits.recording_seconds);
        Ok(Self { provenance, tokens, mel, language, window, max_seconds, inbox })
    }

    /// Only a decoder that is run step by step can check a draft, or needs to be told the alignment heads.
    pub fn is_stepped(&self) -> bool {
        self.mel.is_some()
    }

    pub fn settings(&self, options: &SpeechOptions) -> Result<Settings> {
        if options.word_times && self.is_stepped() && self.tokens.alignment_heads.is_empty() {
            return Err(Error::Invalid(
                "word times need `alignment_heads` in the model's generation_config.json".into(),
            ));
        }
        let language =
            if options.language.trim().is_empty() { self.language } else { self.tokens.language(&options.language)? };
        let text = options.prompt
            [options.prompt.ceil_char_boundary(options.prompt.len().saturating_sub(PROMPT_BYTES))..]
            .trim();
        let mut prompt = if text.is_empty() { Vec::new() } else { self.tokens.encode(&format!(" {text}"))? };
        prompt.drain(..prompt.len().saturating_sub(PROMPT_TOKENS));
        Ok(Settings { language, prompt, word_times: options.word_times, window: self.window })
    }

    /// Empty where the language is to be detected.
    pub fn language_of(&self, settings: &Settings) -> String {
        self.tokens.code(settings.language)
    }

    pub async fn transcribe(
        self: &Arc<Self>,
        audio: Bytes,
        format: AudioFormat,
        options: &SpeechOptions,
    ) -> Result<Done<Transcript>> {
        let (mut timing, settings, max_seconds) = (Timing::start(), self.settings(options)?, self.max_seconds);
        let recording = prepare(move || Ok(Recording::open(audio, format, max_seconds)?)).await?;
        let upload = Upload { recording: Some(recording), segmenter: Segmenter::default(), settled: VecDeque::new() };
        let samples = &std::sync::atomic::AtomicUsize::new(0);
        let segments = stream::try_unfold(upload, |mut upload| async move {
            let (segment, upload) = prepare(move || Ok((upload.next()?, upload))).await?;
            samples.store(upload.segmenter.position(), std::sync::atomic::Ordering::Relaxed);
            Ok(segment.map(|segment| (segment, upload)))
        });
        let urgency = Urgency { priority: Priority::Normal, awaited: None, draft: Arc::default() };
        let hearing = segments.map_ok(|segment| self.clone().hear(segment, settings.clone(), urgency.clone()));
        let heard: Vec<_> = hearing.try_buffered(SEGMENTS_AHEAD).boxed().try_collect().await?;
        heard.iter().for_each(|heard| timing.add(heard.worked.clone()));
        let duration_s = media::seconds(samples.load(std::sync::atomic::Ordering::Relaxed));
        Ok(Done {
            value: Transcript::join(heard, self.language_of(&settings), duration_s),
            provenance: self.provenance.clone(),
            timing,
        })
    }

    /// A fitted window is only a first try: a loop or an unsure text is heard again in the full one.
    pub async fn hear(self: Arc<Self>, segment: media::Segment, settings: Settings, urgency: Urgency) -> Result<Heard> {
        let segment = Arc::new(segment);
        let fitted = fitted_window_s(segment.samples.len() as f64 / SAMPLE_RATE as f64);
        let window_s = if settings.window == Window::Fitted { fitted } else { FULL_WINDOW_S };
        let (mut decoding, mut worked) = self.decode(&segment, window_s, &settings, &urgency).await?;
        if window_s < FULL_WINDOW_S && decoding.is_doubtful() {
            let again = self.decode(&segment, FULL_WINDOW_S, &settings, &urgency).await?;
            (decoding, worked.end) = (again.0, again.1.end);
        }
        let language = self.tokens.code(decoding.language);
        Ok(spawn_blocking(move || Heard { segment: Segment::new(*decoding, &segment, &language), language, worked })
            .await?)
    }

    async fn decode(
        self: &Arc<Self>,
        segment: &Arc<media::Segment>,
        window_s: usize,
        settings: &Settings,
        urgency: &Urgency,
    ) -> Result<(Box<Decoding>, Range<Instant>)> {
        let (this, audio) = (self.clone(), segment.clone());
        let input = spawn_blocking(move || match &this.mel {
            Some(mel) => mel.compute(&audio.samples, window_s * SAMPLE_RATE / FRAME_SAMPLES),
            None => audio.samples.clone(),
        })
        .await?;
        let ((reply, pending), Urgency { priority, awaited, draft }) = (Pending::new(), urgency.clone());
        let audio_s = media::seconds(segment.samples.len());
        let decoding = Box::new(Decoding::new(self.tokens.clone(), settings, draft, window_s, audio_s));
        self.inbox.submit(vec![Job { task: Task::Speech { input, decoding, reply }, priority, awaited }]).await?;
        pending.wait().await
    }
}

struct Upload {
    recording: Option<Recording>,
    segmenter: Segmenter,
    settled: VecDeque<media::Segment>,
}

impl Upload {
    fn next(&mut self) -> Result<Option<media::Segment>> {
        while let Some(recording) = self.recording.as_mut().filter(|_| self.settled.is_empty()) {
            match recording.read()? {
                Some(samples) => self.settled.extend(self.segmenter.push(&samples)),
                None => {
                    self.settled.extend(self.segmenter.finish());
                    self.recording = None;
                }
            }
        }
        Ok(self.settled.pop_front())
    }
}
