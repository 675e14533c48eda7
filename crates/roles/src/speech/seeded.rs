//! A Whisper with seeded weights.

use serde_json::json;
use vivad_config::Shapes;
use vivad_ops::WeightType;
use vivad_store::{Seeded, seeded::tokenizer};

const MARKUP: [&str; 7] = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|ko|>",
    "<|transcribe|>",
    "<|startofprev|>",
    "<|notimestamps|>",
];

pub fn files(shapes: Shapes) -> Seeded {
    let width = shapes.pick(1280, 768, 128);
    let config = json!({
        "model_type": "whisper",
        "d_model": width,
        "num_mel_bins": shapes.pick(128, 80, 80),
        "vocab_size": shapes.pick(51_866, 51_865, 512),
        "encoder_layers": shapes.pick(32, 12, 2),
        "encoder_attention_heads": width / 64,
        "encoder_ffn_dim": 4 * width,
        "decoder_layers": shapes.pick(4, 12, 2),
        "decoder_attention_heads": width / 64,
        "decoder_ffn_dim": 4 * width,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
    });
    let others = |name: &str, vocabulary| match name {
        "tokenizer.json" => Some(tokenizer(vocabulary, &MARKUP)),
        "generation_config.json" => Some(json!({"alignment_heads": [[1, 0], [1, 1]]})),
        _ => None,
    };
    Seeded { config, matrices: shapes.pick(WeightType::F16, WeightType::F32, WeightType::F16), others }
}
