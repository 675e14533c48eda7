//! The speech role's front, and the options of a transcription.

use super::whisper::{Keywords, Tokens};
use crate::Front;
use std::sync::Arc;
use vivad_config::{Role, Window};
use vivad_media::Mixing;
use vivad_runtime::{Error, Inbox, Provenance, Result};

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
    pub fn mixing(&self) -> Mixing {
        if self.separate_channels { Mixing::Separate } else { Mixing::Mono }
    }
}

/// [`SpeechOptions`], checked and in tokens.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// The language's token. With `None`, the language is detected.
    pub(super) language: Option<u32>,
    pub(super) prompt: Vec<u32>,
    pub(super) prompt_text: Arc<str>,
    pub(super) prompt_truncated: bool,
    pub(super) keywords: Arc<Keywords>,
    pub word_times: bool,
    pub(super) window: Window,
    pub(super) with_timestamps: bool,
    /// Set for speech that is not settled, which is not checked for skipped speech.
    pub(super) is_provisional: bool,
}

impl Settings {
    pub fn provisional(&self) -> Self {
        Self { window: Window::Fitted, word_times: false, is_provisional: true, ..self.clone() }
    }
}

/// Gives the encoder's input, from the samples and the window's length in seconds.
type Features = Box<dyn Fn(&[f32], usize) -> Vec<f32> + Send + Sync>;

/// What the engine that runs Whisper takes, and what it can do.
pub struct Abilities {
    pub(super) features: Features,
    /// Whether an earlier text of the same speech makes its decoder quicker.
    pub takes_draft_tokens: bool,
    pub has_word_times: bool,
    pub(super) has_timestamps: bool,
    /// Why it takes no keywords, if it does not.
    pub(super) no_keywords: Option<&'static str>,
}

pub struct Speech {
    pub provenance: Provenance,
    pub abilities: Abilities,
    pub inbox: Inbox,
    pub(super) tokens: Arc<Tokens>,
    language: Option<u32>,
    window: Window,
}

impl Front for Speech {
    fn role() -> Role {
        Role::Speech
    }
}

impl Speech {
    pub(super) fn new(
        tokens: Arc<Tokens>,
        abilities: Abilities,
        provenance: Provenance,
        inbox: Inbox,
    ) -> Result<Arc<Self>> {
        let table = inbox.runtime.config.speech.as_ref();
        let language = tokens.language(table.and_then(|table| table.language.as_deref()).unwrap_or("auto"))?;
        let window = table.map(|table| table.window).unwrap_or_default();
        Ok(Arc::new(Self { provenance, abilities, inbox, tokens, language, window }))
    }

    pub fn settings(&self, options: &SpeechOptions) -> Result<Settings> {
        if options.word_times && !self.abilities.has_word_times {
            return Err(Error::Invalid(
                "word times need `alignment_heads` in the model's generation_config.json".into(),
            ));
        }
        let keywords = Keywords::new(&options.keywords, &self.tokens)?;
        if let Some(reason) = self.abilities.no_keywords
            && !keywords.is_empty()
        {
            return Err(Error::Invalid(reason.into()));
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
}
