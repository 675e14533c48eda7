//! A GGUF file's vocabulary, rebuilt as the tokenizer that it was converted from.

use super::Vocabulary;
use crate::{Result, bad_tokenizer};
use serde_json::{Map, Value, json};
use std::collections::HashSet;

/// The `tokenizer.ggml.*` values.
#[derive(Default)]
pub struct GgufVocabulary {
    pub model: String,
    pub pre: Option<String>,
    pub tokens: Vec<String>,
    pub token_type: Vec<i32>,
    pub merges: Vec<String>,
    pub scores: Vec<f32>,
}

/// Unknown, control, user-defined and unused tokens.
const MARKUP_TYPES: std::ops::RangeInclusive<i32> = 2..=5;

/// Every way to make each token from two others, in the tokens' order.
fn merges<'a>(
    tokens: impl Iterator<Item = &'a String>,
    is_token: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let splits = tokens.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    splits.filter(move |(left, right)| is_token(left) && is_token(right))
}

impl GgufVocabulary {
    /// A vocabulary in tiktoken's manner, as ggml's Whisper files hold it: an earlier piece is merged sooner.
    pub fn ranked(pieces: &[impl AsRef<[u8]>], markup: Vec<String>) -> Self {
        let alphabet: Vec<_> = Vocabulary::byte_alphabet().collect();
        let spelt = |piece: &[u8]| piece.iter().map(|&byte| alphabet[usize::from(byte)]).collect::<String>();
        let plain: Vec<_> = pieces.iter().map(|piece| spelt(piece.as_ref())).collect();
        let known: HashSet<_> = plain.iter().map(String::as_str).collect();
        Self {
            model: "gpt2".into(),
            merges: merges(plain.iter(), |piece| known.contains(piece))
                .map(|(left, right)| format!("{left} {right}"))
                .collect(),
            token_type: [vec![1; plain.len()], vec![*MARKUP_TYPES.start(); markup.len()]].concat(),
            tokens: [plain, markup].concat(),
            ..Self::default()
        }
    }

    pub fn build(self) -> Result<Vocabulary> {
        let pieces: Map<_, _> = self.tokens.iter().enumerate().map(|(id, token)| (token.clone(), id.into())).collect();
        let typed = self.tokens.iter().zip(&self.token_type).enumerate();
        let added = typed.filter(|(_, (_, kind))| MARKUP_TYPES.contains(kind));
        let mut tokenizer = match self.model.as_str() {
            "gpt2" => self.byte_level()?,
            "llama" => self.sentence_piece(&pieces),
            other => return Err(bad_tokenizer(format!("its type `{other}` is not supported"))),
        };
        tokenizer["added_tokens"] = added.map(|(id, (token, _))| json!({"id": id, "content": token})).collect();
        tokenizer["model"]["vocab"] = pieces.into();
        Vocabulary::from_json(tokenizer)
    }

    fn byte_level(&self) -> Result<Value> {
        let bytes =
            |split| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": split});
        let words = |digits| {
            let pattern = format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            );
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let pre = self.pre.as_deref().unwrap_or("default");
        let (steps, normalizer, whole_words) = match pre {
            "qwen2" | "deepseek-r1-qwen" => (json!([words(1), bytes(false)]), json!({"type": "NFC"}), false),
            "llama-bpe" | "llama3" | "llama-v3" => (json!([words(3), bytes(false)]), Value::Null, true),
            "smollm" => (json!([{"type": "Digits", "individual_digits": true}, bytes(true)]), Value::Null, false),
            "default" | "gpt-2" => (json!([bytes(true)]), Value::Null, false),
            other => return Err(bad_tokenizer(format!("its pre-tokenizer `{other}` is not supported"))),
        };
        Ok(json!({
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes(false),
            "model": {"type": "BPE", "merges": self.merges, "ignore_merges": whole_words},
        }))
    }

    /// SentencePiece joins the pair whose result has the best score, which is BPE with its merges in that order.
    fn sentence_piece(&self, pieces: &Map<String, Value>) -> Value {
        let mut ranked: Vec<_> = self.tokens.iter().zip(&self.scores).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(a.1));
        let merges: Vec<_> =
            merges(ranked.into_iter().map(|(token, _)| token), |piece| pieces.contains_key(piece)).collect();
        json!({
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
        })
    }
}
