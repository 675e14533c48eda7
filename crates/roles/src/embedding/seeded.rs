//! An embedder with seeded weights.

use serde_json::json;
use vivad_config::Shapes;
use vivad_ops::WeightType;
use vivad_store::{
    Seeded,
    seeded::{encoder_config, tokenizer},
};

pub fn files(shapes: Shapes) -> Seeded {
    let mut config = encoder_config(shapes, shapes.pick("roberta", "bert", "bert"), shapes.pick(768, 384, 64));
    config["vocab_size"] = shapes.pick(32_000, 250_037, 512).into();
    config["max_position_embeddings"] = 514.into();
    config["type_vocab_size"] = 1.into();
    config["pad_token_id"] = 1.into();
    config["hidden_dropout_prob"] = 0.0.into();
    config["initializer_range"] = 0.02.into();
    let others = |name: &str, _| match name {
        "sentence_bert_config.json" => Some(json!({"max_seq_length": 128})),
        "tokenizer.json" => {
            let mut tokenizer = tokenizer(258, &["[CLS]", "[SEP]"]);
            tokenizer["post_processor"] =
                json!({"type": "BertProcessing", "cls": ["[CLS]", 256], "sep": ["[SEP]", 257]});
            Some(tokenizer)
        }
        _ => None,
    };
    Seeded { config, matrices: WeightType::F32, others }
}
