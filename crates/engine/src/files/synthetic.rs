//! The files of models with seeded weights, for checks, benchmarks and plans that need no download.

use crate::{Profile, Role};
use serde_json::{Map, Value, json};
use vivad_models::Checkpoint;
use vivad_ops::WeightType;
use vivad_text::Vocabulary;

const SPEECH_MARKUP: [&str; 7] = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|ko|>",
    "<|transcribe|>",
    "<|startofprev|>",
    "<|notimestamps|>",
];
const CHAT_MARKUP: [&str; 6] = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];
const CHAT_TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                             <|im_start|>assistant\n\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shapes {
    Of(Profile),
    /// The t4 profile's architectures and types, as small as they go.
    Tiny,
}

impl Shapes {
    fn pick<T>(self, t4: T, small: T, tiny: T) -> T {
        match self {
            Self::Of(Profile::T4) => t4,
            Self::Of(Profile::Small) => small,
            Self::Tiny => tiny,
        }
    }

    pub(super) fn checkpoint(self, role: Role) -> Checkpoint {
        use WeightType::{BF16, F16, F32, Q4K};
        let matrices = match role {
            Role::Speech => self.pick(F16, F32, F16),
            Role::Vision | Role::Embedding => F32,
            Role::Llm => self.pick(Q4K, BF16, Q4K),
        };
        Checkpoint::seeded(matrices, self.config(role)["num_hidden_layers"].as_u64().unwrap_or(0) as usize)
    }

    pub(super) fn file(self, role: Role, name: &str) -> Option<Value> {
        let config = self.config(role);
        let size = config["vocab_size"].as_u64().unwrap_or(0) as usize;
        Some(match (role, name) {
            (_, "config.json") => config,
            (Role::Speech, "tokenizer.json") => tokenizer(size, &SPEECH_MARKUP),
            (Role::Speech, "generation_config.json") => json!({"alignment_heads": [[1, 0], [1, 1]]}),
            (Role::Vision, "preprocessor_config.json") => json!({}),
            (Role::Embedding, "sentence_bert_config.json") => json!({"max_seq_length": 128}),
            (Role::Embedding, "tokenizer.json") => {
                let mut tokenizer = tokenizer(258, &["[CLS]", "[SEP]"]);
                tokenizer["post_processor"] =
                    json!({"type": "BertProcessing", "cls": ["[CLS]", 256], "sep": ["[SEP]", 257]});
                tokenizer
            }
            (Role::Llm, "tokenizer.json") => tokenizer(size, &CHAT_MARKUP),
            (Role::Llm, "tokenizer_config.json") => json!({"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}),
            _ => return None,
        })
    }

    fn config(self, role: Role) -> Value {
        match role {
            Role::Speech => self.whisper(),
            Role::Vision => self.vit(),
            Role::Embedding => self.embedder(),
            Role::Llm => self.llm(),
        }
    }

    fn whisper(self) -> Value {
        let width = self.pick(1280, 768, 128);
        json!({
            "model_type": "whisper",
            "d_model": width,
            "num_mel_bins": self.pick(128, 80, 80),
            "vocab_size": self.pick(51_866, 51_865, 512),
            "encoder_layers": self.pick(32, 12, 2),
            "encoder_attention_heads": width / 64,
            "encoder_ffn_dim": 4 * width,
            "decoder_layers": self.pick(4, 12, 2),
            "decoder_attention_heads": width / 64,
            "decoder_ffn_dim": 4 * width,
            "max_source_positions": 1500,
            "max_target_positions": 448,
            "activation_function": "gelu",
        })
    }

    fn vit(self) -> Value {
        let labels: Map<_, _> =
            (0..self.pick(7, 1000, 7)).map(|i| (i.to_string(), format!("label {i}").into())).collect();
        let mut config = self.encoder("vit", self.pick(768, 768, 128));
        config["image_size"] = self.pick(224, 224, 64).into();
        config["patch_size"] = 16.into();
        config["num_channels"] = 3.into();
        config["qkv_bias"] = true.into();
        config["id2label"] = labels.into();
        config
    }

    fn embedder(self) -> Value {
        let mut config = self.encoder(self.pick("roberta", "bert", "bert"), self.pick(768, 384, 64));
        config["vocab_size"] = self.pick(32_000, 250_037, 512).into();
        config["max_position_embeddings"] = 514.into();
        config["type_vocab_size"] = 1.into();
        config["pad_token_id"] = 1.into();
        config["hidden_dropout_prob"] = 0.0.into();
        config["initializer_range"] = 0.02.into();
        config
    }

    fn encoder(self, model_type: &str, width: usize) -> Value {
        json!({
            "model_type": model_type,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "hidden_act": "gelu",
            "num_hidden_layers": self.pick(12, 12, 2),
            "num_attention_heads": self.pick(12, 12, 2),
            "layer_norm_eps": 1e-12,
        })
    }

    fn llm(self) -> Value {
        json!({
            "model_type": self.pick("qwen3", "llama", "qwen3"),
            "hidden_size": self.pick(4096, 576, 256),
            "intermediate_size": self.pick(12_288, 1536, 512),
            "num_hidden_layers": self.pick(36, 30, 2),
            "num_attention_heads": self.pick(32, 9, 4),
            "num_key_value_heads": self.pick(8, 3, 2),
            "head_dim": self.pick(128, 64, 128),
            "vocab_size": self.pick(151_936, 49_152, 1024),
            "max_position_embeddings": self.pick(40_960, 8192, 4096),
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "tie_word_embeddings": self.pick(false, true, false),
            "hidden_act": "silu",
        })
    }
}

/// A tokenizer whose vocabulary is every byte, then made-up words, then the special tokens in `markup`. It has no
/// merges, so a prompt has a token for each byte.
fn tokenizer(size: usize, markup: &[&str]) -> Value {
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
