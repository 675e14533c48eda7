//! A session's settings, as `session.update` changes them and `session.updated` shows them.

use super::reply_settings::ReplySettings;
use crate::http::{Result, fields::Fields, openai::language_among};
use serde_json::{Value, json};
use std::time::Duration;
use vivad_engine::{AudioFormat, Engine, Input, InterviewOptions, Pcm, SampleType, SpeechOptions, Waits};

const DEFAULT_RATE: u32 = 24_000;
/// The PCM sample rates that vivad accepts. OpenAI accepts only the default.
const RATES: [u32; 6] = [8_000, 16_000, 24_000, 32_000, 44_100, 48_000];
const G711_RATE: u32 = 8_000;
const DEFAULT_SILENCE_MS: u32 = 500;
/// A shorter silence would end turns inside words.
const MIN_SILENCE_MS: u32 = 100;
/// At OpenAI these models have no turn detection, so LiveKit commits the audio itself and never turns detection off.
const MODELS_WITHOUT_TURNS: [&str; 2] = ["gpt-realtime-whisper", "gpt-live-transcribe"];

/// The beta API has other names for the session's events and fields.
#[derive(Clone, Copy)]
pub enum Dialect {
    Current,
    Beta,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Pcm { rate: u32 },
    MuLaw,
    ALaw,
}

impl Format {
    fn read(mut fields: Fields) -> Result<Self> {
        let kind = fields.one_of("type", &["audio/pcm", "audio/pcmu", "audio/pcma"])?;
        let format = match kind {
            "audio/pcmu" => Self::MuLaw,
            "audio/pcma" => Self::ALaw,
            _ => {
                let rate = fields.optional::<u32>("rate")?.unwrap_or(DEFAULT_RATE);
                if !RATES.contains(&rate) {
                    return Err(fields.refuse("rate", &format!("must be one of {RATES:?}")));
                }
                Self::Pcm { rate }
            }
        };
        fields.finish("", &json!({"rate": G711_RATE}))?;
        Ok(format)
    }

    fn audio_format(self) -> AudioFormat {
        AudioFormat::Pcm(match self {
            Self::Pcm { rate } => Pcm { sample: SampleType::S16Le, rate, channels: 1 },
            Self::MuLaw => Pcm { sample: SampleType::MuLaw, rate: G711_RATE, channels: 1 },
            Self::ALaw => Pcm { sample: SampleType::ALaw, rate: G711_RATE, channels: 1 },
        })
    }

    fn show(self, dialect: Dialect) -> Value {
        match (dialect, self) {
            (Dialect::Current, Self::Pcm { rate }) => json!({"type": "audio/pcm", "rate": rate}),
            (Dialect::Current, Self::MuLaw) => json!({"type": "audio/pcmu"}),
            (Dialect::Current, Self::ALaw) => json!({"type": "audio/pcma"}),
            (Dialect::Beta, Self::Pcm { .. }) => json!("pcm16"),
            (Dialect::Beta, Self::MuLaw) => json!("g711_ulaw"),
            (Dialect::Beta, Self::ALaw) => json!("g711_alaw"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Detection {
    Server { silence_ms: u32 },
    Semantic { eagerness: &'static str },
}

impl Detection {
    const USUAL: Self = Self::Server { silence_ms: DEFAULT_SILENCE_MS };

    fn waits(self) -> Waits {
        let scaled = |factor: f64| Waits {
            finished: Waits::USUAL.finished.mul_f64(factor),
            unfinished: Waits::USUAL.unfinished.mul_f64(factor),
            no_speech: None,
        };
        match self {
            Self::Server { silence_ms } => Waits::always(Duration::from_millis(silence_ms.into())),
            Self::Semantic { eagerness: "low" } => scaled(2.0),
            Self::Semantic { eagerness: "high" } => scaled(0.5),
            Self::Semantic { .. } => scaled(1.0),
        }
    }
}

#[derive(Clone)]
pub struct Session {
    pub id: u64,
    pub speech: SpeechOptions,
    format: Format,
    /// The client's name for the model, which is only shown back.
    model: Option<String>,
    pub detection: Option<Detection>,
    /// `None` for a session that only transcribes.
    pub replies: Option<ReplySettings>,
    pub creates_responses: bool,
    pub interrupts_responses: bool,
    /// Whether the client has ever set `turn_detection`.
    has_chosen_turns: bool,
}

impl Session {
    pub fn new(replies: Option<ReplySettings>) -> Self {
        Self {
            id: rand::random(),
            speech: SpeechOptions::default(),
            format: Format::Pcm { rate: DEFAULT_RATE },
            model: None,
            detection: Some(Detection::USUAL),
            replies,
            creates_responses: true,
            interrupts_responses: true,
            has_chosen_turns: false,
        }
    }

    /// Whether `speech_started` waits for words. A cough would otherwise interrupt a response, or start a turn that
    /// never ends.
    pub fn needs_words(&self) -> bool {
        self.replies.is_some() || matches!(self.detection, Some(Detection::Semantic { .. }))
    }

    pub fn interview_options(&self) -> InterviewOptions {
        InterviewOptions {
            format: self.format.audio_format(),
            speech: self.speech.clone(),
            waits: self.detection.map(Detection::waits),
            needs_words: self.needs_words(),
            voice_events: true,
            without_replies: self.replies.is_none(),
            ..InterviewOptions::default()
        }
    }

    /// The inputs that take an interview from the `old` settings to these.
    pub fn changes_from(&self, old: &Self) -> Vec<Input> {
        let mut inputs = Vec::new();
        if self.format != old.format {
            inputs.push(Input::Format(self.format.audio_format()));
        }
        inputs.push(Input::Waits { waits: self.detection.map(Detection::waits), needs_words: self.needs_words() });
        inputs.push(Input::Options(self.speech.clone()));
        inputs
    }

    /// The session after an update. A field that is left out keeps its value.
    pub fn updated(&self, fields: Fields, dialect: Dialect, engine: &Engine) -> Result<Self> {
        let mut session = self.clone();
        match dialect {
            Dialect::Current => session.read_current(fields, engine)?,
            Dialect::Beta => session.read_beta(fields)?,
        }
        if !session.has_chosen_turns && session.replies.is_none() {
            let model = session.model.as_deref().unwrap_or_default();
            let has_turns = !MODELS_WITHOUT_TURNS.iter().any(|name| model.starts_with(*name));
            session.detection = has_turns.then_some(Detection::USUAL);
        }
        Ok(session)
    }

    fn read_current(&mut self, mut fields: Fields, engine: &Engine) -> Result<()> {
        fields.one_of("type", &[if self.replies.is_some() { "realtime" } else { "transcription" }])?;
        let mut audio = fields.object("audio")?;
        if let Some(replies) = &mut self.replies {
            replies.read(&mut fields, engine)?;
            // Frameworks name a voice even for text.
            audio.value("output");
            fields.value("tracing");
        }
        let mut input = audio.object("input")?;
        if !input.peek("format").is_null() {
            self.format = Format::read(input.object("format")?)?;
        }
        self.read_transcription(input.object("transcription")?)?;
        self.read_turn_detection(&mut input)?;
        input.finish("noise_reduction", &Value::Null)?;
        audio.finish("", &Value::Null)?;
        fields.finish("id object", &json!({"truncation": "disabled"}))
    }

    fn read_beta(&mut self, mut fields: Fields) -> Result<()> {
        if !fields.peek("input_audio_format").is_null() {
            self.format = match fields.one_of("input_audio_format", &["pcm16", "g711_ulaw", "g711_alaw"])? {
                "g711_ulaw" => Format::MuLaw,
                "g711_alaw" => Format::ALaw,
                _ => Format::Pcm { rate: DEFAULT_RATE },
            };
        }
        self.read_transcription(fields.object("input_audio_transcription")?)?;
        self.read_turn_detection(&mut fields)?;
        fields.finish("id object input_audio_noise_reduction modalities client_secret", &Value::Null)
    }

    fn read_transcription(&mut self, mut fields: Fields) -> Result<()> {
        if fields.has("model") {
            self.model = fields.optional("model")?;
        }
        if fields.has("language") {
            self.speech.language = fields.or_default("language")?;
        }
        if let Some(language) = language_among(&mut fields)? {
            self.speech.language = language;
        }
        if fields.has("prompt") {
            self.speech.prompt = fields.or_default("prompt")?;
        }
        if fields.has("keywords") {
            self.speech.keywords = fields.strings("keywords")?;
        }
        fields.finish("delay", &Value::Null)
    }

    fn read_turn_detection(&mut self, parent: &mut Fields) -> Result<()> {
        if !parent.has("turn_detection") {
            return Ok(());
        }
        self.has_chosen_turns = true;
        if parent.peek("turn_detection").is_null() {
            self.detection = None;
            return Ok(());
        }
        let mut fields = parent.object("turn_detection")?;
        self.detection = Some(if fields.one_of("type", &["server_vad", "semantic_vad"])? == "semantic_vad" {
            Detection::Semantic { eagerness: fields.one_of("eagerness", &["auto", "low", "medium", "high"])? }
        } else {
            let before_ms = match self.detection {
                Some(Detection::Server { silence_ms }) => silence_ms,
                _ => DEFAULT_SILENCE_MS,
            };
            let silence_ms = fields.optional::<u32>("silence_duration_ms")?.unwrap_or(before_ms);
            Detection::Server { silence_ms: silence_ms.max(MIN_SILENCE_MS) }
        });
        self.creates_responses = fields.optional("create_response")?.unwrap_or(self.creates_responses);
        self.interrupts_responses = fields.optional("interrupt_response")?.unwrap_or(self.interrupts_responses);
        fields.finish("threshold prefix_padding_ms", &Value::Null)
    }

    /// `verb` is `created` or `updated`.
    pub fn event(&self, dialect: Dialect, verb: &str) -> Value {
        let id = format!("sess_{:016x}", self.id);
        let format = self.format.show(dialect);
        let mut turn_detection = self.detection.map(|detection| match detection {
            Detection::Server { silence_ms } => json!({"type": "server_vad", "silence_duration_ms": silence_ms}),
            Detection::Semantic { eagerness } => json!({"type": "semantic_vad", "eagerness": eagerness}),
        });
        if let Some(shown) = turn_detection.as_mut().filter(|_| self.replies.is_some()) {
            shown["create_response"] = json!(self.creates_responses);
            shown["interrupt_response"] = json!(self.interrupts_responses);
        }
        let transcription = json!({
            "model": self.model,
            "language": self.speech.language,
            "prompt": self.speech.prompt,
            "keywords": self.speech.keywords,
        });
        match dialect {
            Dialect::Current => {
                let input = json!({"format": format, "transcription": transcription, "turn_detection": turn_detection});
                let mut session = Value::from(self.replies.clone().map(|replies| replies.shown).unwrap_or_default());
                let [object, kind] = match self.replies {
                    Some(_) => ["realtime.session", "realtime"],
                    None => ["realtime.transcription_session", "transcription"],
                };
                session["id"] = json!(id);
                session["object"] = json!(object);
                session["type"] = json!(kind);
                session["audio"] = json!({"input": input});
                json!({"type": format!("session.{verb}"), "session": session})
            }
            Dialect::Beta => {
                let session = json!({
                    "id": id,
                    "object": "realtime.transcription_session",
                    "input_audio_format": format,
                    "input_audio_transcription": transcription,
                    "turn_detection": turn_detection,
                });
                json!({"type": format!("transcription_session.{verb}"), "session": session})
            }
        }
    }
}
