//! A GGUF file's vocabulary, rebuilt as the tokenizer that it was converted from.

use super::Vocabulary;
use crate::{Result, bad_tokenizer};
use serde_json::{Map, Value, json};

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

impl GgufVocabulary {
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
        let splits =
            ranked.iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
        let merges: Vec<_> =
            splits.filter(|(left, right)| pieces.contains_key(*left) && pieces.contains_key(*right)).collect();
        json!({
            "normalizer": {"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]},
            "model": {"type": "BPE", "merges": merges, "byte_fallback": true},
        })
    }
}
