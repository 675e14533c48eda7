//! An LLM with seeded weights.

use serde_json::json;
use vivad_config::Shapes;
use vivad_ops::WeightType;
use vivad_store::{Seeded, seeded::tokenizer};

const CHAT_MARKUP: [&str; 6] = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"];
const CHAT_TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                             <|im_start|>assistant\n\n";

pub fn files(shapes: Shapes) -> Seeded {
    let config = json!({
        "model_type": shapes.pick("qwen3", "llama", "qwen3"),
        "hidden_size": shapes.pick(4096, 576, 256),
        "intermediate_size": shapes.pick(12_288, 1536, 512),
        "num_hidden_layers": shapes.pick(36, 30, 2),
        "num_attention_heads": shapes.pick(32, 9, 4),
        "num_key_value_heads": shapes.pick(8, 3, 2),
        "head_dim": shapes.pick(128, 64, 128),
        "vocab_size": shapes.pick(151_936, 49_152, 1024),
        "max_position_embeddings": shapes.pick(40_960, 8192, 4096),
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": shapes.pick(false, true, false),
        "hidden_act": "silu",
    });
    let others = |name: &str, vocabulary| match name {
        "tokenizer.json" => Some(tokenizer(vocabulary, &CHAT_MARKUP)),
        "tokenizer_config.json" => Some(json!({"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE})),
        _ => None,
    };
    Seeded { config, matrices: shapes.pick(WeightType::Q4K, WeightType::BF16, WeightType::Q4K), others }
}
