//! The files of models with seeded weights, for checks, benchmarks and plans that need no download.

use serde_json::{Value, json};
use vivad_config::Shapes;
use vivad_models::Checkpoint;
use vivad_ops::WeightType;
use vivad_text::Vocabulary;

pub struct Seeded {
    /// Its `config.json`.
    pub config: Value,
    pub matrices: WeightType,
    /// Makes another JSON file from its name and the vocabulary's size.
    pub others: fn(&str, usize) -> Option<Value>,
}

impl Seeded {
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint::seeded(self.matrices, self.config["num_hidden_layers"].as_u64().unwrap_or(0) as usize)
    }

    pub(crate) fn file(&self, name: &str) -> Option<Value> {
        let vocabulary = self.config["vocab_size"].as_u64().unwrap_or(0) as usize;
        if name == "config.json" { Some(self.config.clone()) } else { (self.others)(name, vocabulary) }
    }
}

/// The keys that BERT and the ViT share.
pub fn encoder_config(shapes: Shapes, model_type: &str, width: usize) -> Value {
    json!({
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "hidden_act": "gelu",
        "num_hidden_layers": shapes.pick(12, 12, 2),
        "num_attention_heads": shapes.pick(12, 12, 2),
        "layer_norm_eps": 1e-12,
    })
}

/// A tokenizer whose vocabulary is every byte, then made-up words, then the special tokens in `markup`. It has no
/// merges, so a prompt has a token for each byte.
pub fn tokenizer(size: usize, markup: &[&str]) -> Value {
    let word = |index: usize| {
        let letters = std::iter::successors(Some(26 + index / 2), |rest| Some(rest / 26).filter(|&rest| rest > 0));
        ["", "Ġ"][index % 2].chars().chain(letters.map(|rest| char::from(b'a' + (rest % 26) as u8))).collect()
    };
    let pieces = Vocabulary::byte_alphabet().map(String::from).chain((0..).map(word)).take(size - markup.len());
    let added = markup.iter().zip(size - markup.len()..).map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    json!({
        "added_tokens": added.collect::<Value>(), "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "merges": [], "vocab": pieces.zip(0..).collect::<Value>()},
    })
}
