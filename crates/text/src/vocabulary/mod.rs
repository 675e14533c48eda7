//! The tokens of a model that writes text.
//!
//! Markup means the special tokens: every token that was added to the vocabulary, such as `<|im_end|>` or
//! `<tool_call>`. Plain text never becomes markup here: only a rendered template can, and users' text is shielded
//! (escaped) before it goes into one.

mod gguf;

pub use gguf::GgufVocabulary;

use crate::{Result, bad_tokenizer, cannot_tokenize, kept::Kept};
use aho_corasick::{AhoCorasick, MatchKind};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::HashMap;
use tokenizers::Tokenizer;

pub struct Vocabulary {
    plain: Tokenizer,
    bytes: Vec<Vec<u8>>,
    markup: HashMap<String, u32>,
    is_special: Vec<bool>,
    finder: AhoCorasick,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
}

impl Vocabulary {
    /// From the contents of a `tokenizer.json`.
    pub fn from_json(mut json: Value) -> Result<Self> {
        let fields = json.as_object_mut().ok_or_else(|| bad_tokenizer("it is not an object"))?;
        let added = fields.insert("added_tokens".into(), json!([])).unwrap_or(json!([]));
        let added = Vec::<Added>::deserialize(added).map_err(bad_tokenizer)?;
        for key in ["post_processor", "truncation", "padding"] {
            fields.insert(key.into(), Value::Null);
        }
        let byte_level = json["decoder"].to_string().contains("ByteLevel");
        let plain = Tokenizer::from_bytes(json.to_string()).map_err(bad_tokenizer)?;

        let pieces = plain.get_vocab(false);
        let count = pieces.values().chain(added.iter().map(|token| &token.id)).max().map_or(0, |&id| id as usize + 1);
        let mut bytes = vec![Vec::new(); count];
        let mut is_special = vec![false; count];
        let byte_of: HashMap<_, _> = Self::byte_alphabet().zip(0..=u8::MAX).collect();
        for (piece, id) in pieces {
            let escaped =
                piece.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
            bytes[id as usize] = match (byte_level, escaped) {
                (true, _) => piece.chars().filter_map(|c| byte_of.get(&c).copied()).collect(),
                (false, Some(byte)) => vec![byte],
                (false, None) => piece.replace('▁', " ").into_bytes(),
            };
        }
        for token in &added {
            bytes[token.id as usize] = token.content.clone().into_bytes();
            is_special[token.id as usize] = true;
        }
        let markup: HashMap<_, _> =
            added.into_iter().filter(|t| !t.content.is_empty()).map(|t| (t.content, t.id)).collect();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(markup.keys());
        Ok(Self { plain, bytes, markup, is_special, finder: finder.map_err(bad_tokenizer)? })
    }

    /// The character by which byte-level BPE writes each byte, from 0 to 255.
    pub fn byte_alphabet() -> impl Iterator<Item = char> {
        let mut spare = '\u{100}'..;
        (0..=u8::MAX).filter_map(move |byte| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
            _ => spare.next(),
        })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn longest_token_bytes(&self) -> usize {
        self.bytes.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// The token's bytes. Empty for an id that the model has and the vocabulary lacks.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], Vec::as_slice)
    }

    pub fn markup(&self, text: &str) -> Option<u32> {
        self.markup.get(text).copied()
    }

    pub fn is_text(&self, token: u32) -> bool {
        self.is_special.get(token as usize) == Some(&false) && !self.bytes(token).is_empty()
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.plain.encode_fast(text, false).map_err(cannot_tokenize)?.get_ids().to_vec())
    }

    /// Breaks any markup in `text` with `shield`, a character that occurs nowhere else.
    pub(crate) fn shield(&self, mut text: &str, shield: char) -> String {
        let mut shielded = String::new();
        while let Some(found) = self.finder.find(text) {
            let (before, after) = text.split_at(text.ceil_char_boundary(found.start() + 1));
            shielded.push_str(before);
            shielded.push(shield);
            text = after;
        }
        shielded + text
    }

    /// Encodes a rendered template, and takes the shields out again. It gives up, with `Err` and the count so far,
    /// once there are far more than `most` tokens, so that a huge prompt is cheap to refuse.
    pub(crate) fn encode_with_special_tokens(
        &self,
        text: &str,
        shield: char,
        most: usize,
        kept: &Kept<std::sync::Arc<[u32]>>,
    ) -> Result<Result<Vec<u32>, usize>> {
        const SLICE: usize = 1 << 18;
        let mut tokens = Vec::new();
        let mut pass = kept.pass();
        let mut at = 0;
        let markup = self.finder.find_iter(text).map(|found| (found.range(), self.markup(&text[found.range()])));
        for (range, token) in markup.chain([(text.len()..text.len(), None)]) {
            let plain = text[at..range.start].replace(shield, "");
            let mut rest = plain.as_str();
            while !rest.is_empty() {
                if tokens.len() > 2 * most {
                    return Ok(Err(tokens.len()));
                }
                let (slice, later) = crate::passages::split_before_space(rest, SLICE);
                tokens.extend_from_slice(&pass.get_or_make(slice, || Ok(self.encode(slice)?.into()))?);
                rest = later;
            }
            tokens.extend(token);
            at = range.end;
        }
        pass.finish();
        Ok(Ok(tokens))
    }
}
