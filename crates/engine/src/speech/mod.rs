//! Speech to text.

mod attempt;
mod coverage;
mod hypothesis;
mod judge;
mod language;
mod speakers;
#[cfg(test)]
mod tests;
mod transcribe;
mod transcript;
mod upload;

pub use judge::compression_ratio;
pub use language::RunningLanguage;
pub use speakers::Speaker;
pub use transcribe::Transcribed;
pub use transcript::{Rejected, Segment, Transcript, Word};
pub use upload::Upload;

use crate::{
    Config, Error, Priority, Provenance, Result,
    config::Window,
    device::Inbox,
    whisper::{Keywords, Tokens},
};
use std::sync::{Arc, atomic::AtomicBool};
use vivad_media::{LogMel, Mixing};

/// The memory for one segment of 28 s: its samples, its log-mel values, and a copy of either.
pub const SEGMENT_BYTES: usize = 4 << 20;
/// The most of a prompt that is kept, from its end, so that the decoder still has room for 28 s of speech.
const PROMPT_TOKENS: usize = 160;
const PROMPT_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub struct SpeechOptions {
    /// The spoken language. Empty means the one in the config.
    pub language: String,
    pub prompt: String,
    pub keywords: Vec<String>,
    pub word_times: bool,
    pub separate_channels: bool,
}

impl SpeechOptions {
    pub(crate) fn mixing(&self) -> Mixing {
        if self.separate_channels { Mixing::Separate } else { Mixing::Mono }
    }
}

/// [`SpeechOptions`], checked and in tokens.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// The language's token. With `None`, the language is detected.
    language: Option<u32>,
    prompt: Vec<u32>,
    prompt_text: Arc<str>,
    prompt_truncated: bool,
    keywords: Arc<Keywords>,
    pub word_times: bool,
    window: Window,
    with_timestamps: bool,
    /// Set for a partial or a draft, which is not checked for skipped speech.
    is_provisional: bool,
}

impl Settings {
    pub fn provisional(&self) -> Self {
        Self { window: Window::Fitted, word_times: false, is_provisional: true, ..self.clone() }
    }
}

/// How soon a segment is wanted, and what may speed it up. None of this changes its text.
#[derive(Clone)]
pub struct Urgency {
    pub priority: Priority,
    pub awaited: Option<Arc<AtomicBool>>,
    /// Draft tokens, from an earlier transcription of the start of the same speech.
    pub draft: Arc<[u32]>,
}

pub struct Speech {
    pub provenance: Provenance,
    tokens: Arc<Tokens>,
    /// `None` for an external engine, which takes samples and computes its own log-mel frames.
    mel: Option<LogMel>,
    language: Option<u32>,
    window: Window,
    pub(crate) inbox: Inbox,
}

impl Speech {
    pub fn new(
        tokens: Tokens,
        mel: Option<LogMel>,
        config: &Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let tokens = Arc::new(tokens);
        let table = config.speech.as_ref();
        let language = tokens.language(table.and_then(|table| table.language.as_deref()).unwrap_or("auto"))?;
        let window = table.map(|table| table.window).unwrap_or_default();
        Ok(Self { provenance, tokens, mel, language, window, inbox })
    }

    /// Whether vivad runs the decoder step by step, as with candle. Only then can it verify draft tokens, and only then
    /// does it need the alignment heads.
    pub fn is_stepped(&self) -> bool {
        self.mel.is_some()
    }

    fn has_timestamps(&self) -> bool {
        self.is_stepped() && self.tokens.first_time.is_some()
    }

    /// Whether the model can align its tokens with the audio.
    pub fn has_word_times(&self) -> bool {
        !self.is_stepped() || !self.tokens.alignment_heads.is_empty()
    }

    pub fn settings(&self, options: &SpeechOptions) -> Result<Settings> {
        if options.word_times && !self.has_word_times() {
            return Err(Error::Invalid(
                "word times need `alignment_heads` in the model's generation_config.json".into(),
            ));
        }
        let keywords = Keywords::new(&options.keywords, &self.tokens)?;
        if !keywords.is_empty() && !self.is_stepped() {
            return Err(Error::Invalid("`keywords` need the candle engine; with whisper.cpp, use `prompt`".into()));
        }
        let language =
            if options.language.trim().is_empty() { self.language } else { self.tokens.language(&options.language)? };
        let whole = options.prompt.trim();
        let text = &whole[whole.ceil_char_boundary(whole.len().saturating_sub(PROMPT_BYTES))..];
        let mut prompt = if text.is_empty() { Vec::new() } else { self.tokens.encode(&format!(" {text}"))? };
        let cut = prompt.drain(..prompt.len().saturating_sub(PROMPT_TOKENS)).count();
        Ok(Settings {
            language,
            prompt,
            prompt_text: text.into(),
            prompt_truncated: cut > 0 || text.len() < whole.len(),
            keywords: Arc::new(keywords),
            word_times: options.word_times,
            window: self.window,
            with_timestamps: false,
            is_provisional: false,
        })
    }

    /// A transcript with no text yet. Its language is empty if that is to be detected.
    pub fn empty_transcript(&self, settings: &Settings, duration_s: f32) -> Transcript {
        let language = self.tokens.code(settings.language);
        Transcript { language, duration_s, prompt_truncated: settings.prompt_truncated, ..Transcript::default() }
    }
}
