//! What Whisper's tokens mean.

use super::languages;
use crate::{Error, Files, Result};
use anyhow::{Context, ensure};
use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;
use vivad_models::{engines::Ggml, whisper};
use vivad_text::{GgufVocabulary, Vocabulary};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Generation {
    alignment_heads: Option<Vec<[usize; 2]>>,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    is_multilingual: Option<bool>,
}

pub struct Tokens {
    pub vocabulary: Vocabulary,
    /// The end of the text. Every token after it is markup.
    pub end: u32,
    pub start: u32,
    pub previous: u32,
    pub no_speech: Option<u32>,
    /// What follows the language's token, or the start in a model without languages.
    pub task: Vec<u32>,
    /// Empty for a model that knows only English.
    pub languages: Vec<(String, u32)>,
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
    pub alignment_heads: Vec<[usize; 2]>,
    pub max_tokens: usize,
    /// Seeded weights never end a text, so they are made to write as much as real ones would.
    pub paced: bool,
}

impl Tokens {
    pub fn read(files: &Files, model: &whisper::Config) -> anyhow::Result<Self> {
        let vocabulary = Vocabulary::from_json(files.json("tokenizer.json")?)?;
        let generation: Generation =
            files.optional("generation_config.json")?.map_or_else(|| files.json("config.json"), Ok)?;
        let sizes = [model.vocab_size, model.max_source_positions, model.max_target_positions];
        Ok(Self { paced: files.is_synthetic(), ..Self::new(vocabulary, generation, sizes)? })
    }

    pub fn of_ggml(header: &Ggml) -> anyhow::Result<Self> {
        const TIMES: usize = 1501;
        let (before, after) =
            ("endoftext startoftranscript", "translate transcribe startoflm startofprev nospeech notimestamps");
        let text = 50_256 + usize::from(header.is_multilingual());
        let (pieces, languages) = header
            .pieces
            .get(..text)
            .zip(header.vocab_size.checked_sub(text + 8 + TIMES))
            .context("its vocabulary is not Whisper's")?;
        let markup = before.split(' ').chain(languages::codes().take(languages)).chain(after.split(' '));
        let vocabulary = GgufVocabulary::ranked(pieces, markup.map(|name| format!("<|{name}|>")).collect()).build()?;
        let generation = Generation { is_multilingual: Some(header.is_multilingual()), ..Generation::default() };
        Self::new(vocabulary, generation, [header.vocab_size, header.audio_positions, header.text_positions])
    }

    fn new(
        vocabulary: Vocabulary,
        generation: Generation,
        [size, positions, max_tokens]: [usize; 3],
    ) -> anyhow::Result<Self> {
        let id = |name: &str| {
            let id = vocabulary.markup(&format!("<|{name}|>")).filter(|&id| (id as usize) < size);
            id.with_context(|| format!("its tokenizer has no <|{name}|>"))
        };
        let (start, previous, end, mut task) =
            (id("startoftranscript")?, id("startofprev")?, id("endoftext")?, vec![id("notimestamps")?]);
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
        ensure!(positions == 1500, "its encoder does not take windows of 30 s");
        Ok(Self {
            end,
            start,
            previous,
            no_speech: id("nospeech").or_else(|_| id("nocaptions")).ok(),
            task,
            languages,
            suppressed: generation.suppress_tokens.unwrap_or_default(),
            suppressed_first: generation.begin_suppress_tokens.unwrap_or_default(),
            alignment_heads: generation.alignment_heads.unwrap_or_default(),
            max_tokens,
            paced: false,
            vocabulary,
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary.encode(&text.nfc().collect::<String>())?)
    }

    /// Takes `ko`, `ko-KR`, `KO_kr` and the like. `None` stands for `auto`.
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
