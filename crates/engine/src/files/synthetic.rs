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
        let stack = |model_type: &str, [width, layers, heads]: [usize; 3]| {
            json!({
                "model_type": model_type, "hidden_size": width, "intermediate_size": 4 * width, "hidden_act": "gelu",
                "num_hidden_layers": layers, "num_attention_heads": heads, "layer_norm_eps": 1e-12,
            })
        };
        let (mut config, more) = match role {
            Role::Speech => {
                return whisper(self.pick([1280, 32, 4, 128, 51866], [768, 12, 12, 80, 51865], [128, 2, 2, 80, 512]));
            }
            Role::Llm => return self.llm(),
            Role::Vision => {
                let labels: Map<_, _> =
                    (0..self.pick(7, 1000, 7)).map(|i| (i.to_string(), format!("label {i}").into())).collect();
                let more = json!({
                    "image_size": self.pick(224, 224, 64), "patch_size": 16, "num_channels": 3, "qkv_bias": true, "id2label": labels,
                });
                (stack("vit", self.pick([768, 12, 12], [768, 12, 12], [128, 2, 2])), more)
            }
            Role::Embedding => {
                let more = json!({
                    "vocab_size": self.pick(32_000, 250_037, 512), "max_position_embeddings": 514, "type_vocab_size": 1,
                    "pad_token_id": 1, "hidden_dropout_prob": 0.0, "initializer_range": 0.02,
                });
                (stack(self.pick("roberta", "bert", "bert"), self.pick([768, 12, 12], [384, 12, 12], [64, 2, 2])), more)
            }
        };
        more.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
        config
    }

    fn llm(self) -> Value {
        let [width, inner, layers, heads, kv_heads, head_width, vocabulary, context] = self.pick(
            [4096, 12_288, 36, 32, 8, 128, 151_936, 40_960],
            [576, 1536, 30, 9, 3, 64, 49_152, 8192],
            [256, 512, 2, 4, 2, 128, 1024, 4096],
        );
        json!({
            "model_type": self.pick("qwen3", "llama", "qwen3"), "hidden_size": width, "intermediate_size": inner,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
            "head_dim": head_width, "vocab_size": vocabulary, "max_position_embeddings": context, "rms_norm_eps": 1e-6,
            "rope_theta": 1e6, "tie_word_embeddings": self.pick(false, true, false), "hidden_act": "silu",
        })
    }
}

fn whisper([width, encoder_layers, decoder_layers, bins, vocabulary]: [usize; 5]) -> Value {
    json!({
        "model_type": "whisper", "d_model": width, "num_mel_bins": bins, "vocab_size": vocabulary,
        "encoder_layers": encoder_layers, "encoder_attention_heads": width / 64, "encoder_ffn_dim": 4 * width,
        "decoder_layers": decoder_layers, "decoder_attention_heads": width / 64, "decoder_ffn_dim": 4 * width,
        "max_source_positions": 1500, "max_target_positions": 448, "activation_function": "gelu",
    })
}

/// Every byte, then made-up words, then `markup`. It has no merges, so a prompt has a token for each byte.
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
