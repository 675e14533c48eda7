//! What Whisper's tokens mean.

use super::languages;
use anyhow::{Context, ensure};
use serde::Deserialize;
use std::collections::HashSet;
use unicode_normalization::UnicodeNormalization;
use vivad_models::{engines::Ggml, whisper};
use vivad_runtime::{Error, Result};
use vivad_store::Files;
use vivad_text::{GgufVocabulary, Vocabulary};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Generation {
    alignment_heads: Option<Vec<[usize; 2]>>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    is_multilingual: Option<bool>,
}

/// Bit sets of the tokens that may be sampled.
pub struct Masks {
    pub text: Vec<u32>,
    pub first_of_text: Vec<u32>,
    pub text_or_time: Vec<u32>,
    pub languages: Vec<u32>,
    pub languages_or_no_speech: Vec<u32>,
}

fn bit_set(tokens: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut words = Vec::new();
    for token in tokens.map(|token| token as usize) {
        words.resize(words.len().max(token / 32 + 1), 0);
        words[token / 32] |= 1 << (token % 32);
    }
    words
}

struct Sizes {
    vocabulary: usize,
    audio_positions: usize,
    text_positions: usize,
}

pub struct Tokens {
    pub vocabulary: Vocabulary,
    /// The end-of-text token. Every higher id is a special token.
    pub end: u32,
    pub start: u32,
    pub previous: u32,
    pub no_speech: Option<u32>,
    /// What follows the language's token, or the start in a model without languages. The last is no-timestamps.
    pub task: Vec<u32>,
    /// Empty for a model that knows only English.
    pub languages: Vec<(String, u32)>,
    pub masks: Masks,
    pub alignment_heads: Vec<[usize; 2]>,
    pub max_tokens: usize,
    /// The first timestamp token. `None` for a model that has none.
    pub first_time: Option<usize>,
    pub is_seeded: bool,
}

impl Tokens {
    pub fn read(files: &Files, model: &whisper::Config) -> anyhow::Result<Self> {
        let vocabulary = Vocabulary::from_json(files.json("tokenizer.json")?)?;
        let generation: Generation = match files.optional("generation_config.json")? {
            Some(generation) => generation,
            None => files.json("config.json")?,
        };
        let sizes = Sizes {
            vocabulary: model.vocab_size,
            audio_positions: model.max_source_positions,
            text_positions: model.max_target_positions,
        };
        Self::new(vocabulary, generation, sizes, files.is_seeded())
    }

    pub fn of_ggml(header: &Ggml) -> anyhow::Result<Self> {
        const TIMES: usize = 1501;
        let before = "endoftext startoftranscript";
        let after = "translate transcribe startoflm startofprev nospeech notimestamps";
        let text = 50_256 + usize::from(header.is_multilingual());
        let (pieces, languages) = header
            .pieces
            .get(..text)
            .zip(header.vocab_size.checked_sub(text + 8 + TIMES))
            .context("its vocabulary is not Whisper's")?;
        let markup = before.split(' ').chain(languages::codes().take(languages)).chain(after.split(' '));
        let vocabulary = GgufVocabulary::ranked(pieces, markup.map(|name| format!("<|{name}|>")).collect()).build()?;
        let generation = Generation { is_multilingual: Some(header.is_multilingual()), ..Generation::default() };
        let sizes = Sizes {
            vocabulary: header.vocab_size,
            audio_positions: header.audio_positions,
            text_positions: header.text_positions,
        };
        Self::new(vocabulary, generation, sizes, false)
    }

    fn new(vocabulary: Vocabulary, generation: Generation, sizes: Sizes, is_seeded: bool) -> anyhow::Result<Self> {
        let id = |name: &str| {
            let id = vocabulary.markup(&format!("<|{name}|>")).filter(|&id| (id as usize) < sizes.vocabulary);
            id.with_context(|| format!("its tokenizer has no <|{name}|>"))
        };
        let start = id("startoftranscript")?;
        let previous = id("startofprev")?;
        let end = id("endoftext")?;
        let mut task = vec![id("notimestamps")?];
        let mut languages = Vec::new();
        if generation.is_multilingual != Some(false) {
            task.insert(0, id("transcribe")?);
            let code = |token| {
                Some(str::from_utf8(vocabulary.bytes(token)).ok()?.strip_prefix("<|")?.strip_suffix("|>")?.to_owned())
            };
            languages.extend(
                (start + 1..task[0]).filter_map(|token| Some((code(token).filter(|code| code.len() <= 3)?, token))),
            );
        }
        ensure!(sizes.audio_positions == 1500, "its encoder does not take windows of 30 s");
        let no_speech = id("nospeech").or_else(|_| id("nocaptions")).ok();
        let suppressed: HashSet<_> = generation.suppress_tokens.into_iter().flatten().collect();
        let suppressed_first = generation.begin_suppress_tokens.unwrap_or_default();
        let times = id("notimestamps")? + 1..sizes.vocabulary as u32;
        let text = || (0..=end).filter(|token| !suppressed.contains(token));
        let language_tokens = || languages.iter().map(|language| language.1);
        let masks = Masks {
            text: bit_set(text()),
            first_of_text: bit_set(text().filter(|token| !suppressed_first.contains(token))),
            text_or_time: bit_set(text().chain(times.clone())),
            languages: bit_set(language_tokens()),
            languages_or_no_speech: bit_set(language_tokens().chain(no_speech)),
        };
        Ok(Self {
            end,
            start,
            previous,
            no_speech,
            task,
            languages,
            masks,
            alignment_heads: generation.alignment_heads.unwrap_or_default(),
            max_tokens: sizes.text_positions,
            first_time: (!times.is_empty()).then_some(times.start as usize),
            is_seeded,
            vocabulary,
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary.encode(&text.nfc().collect::<String>())?)
    }

    /// The token for a tag such as `ko`, `ko-KR` or `KO_kr`. Returns `None` for `auto`.
    pub fn language(&self, tag: &str) -> Result<Option<u32>> {
        let code = tag.trim().split(['-', '_']).next().unwrap_or_default().to_ascii_lowercase();
        match self.languages.iter().find(|language| language.0 == code) {
            Some(language) => Ok(Some(language.1)),
            None if ["auto", ""].contains(&code.as_str()) || (code == "en" && self.languages.is_empty()) => Ok(None),
            None => {
                let tag: String = tag.chars().take(20).collect();
                Err(Error::Invalid(format!(
                    "the model has no language `{tag}`; use a code such as `ko` or `en`, or `auto`"
                )))
            }
        }
    }

    pub fn code(&self, token: Option<u32>) -> String {
        let found = self.languages.iter().find(|language| Some(language.1) == token);
        found.map_or(if self.languages.is_empty() { "en" } else { "" }, |language| &language.0).into()
    }
}
