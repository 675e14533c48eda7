//! BERT and RoBERTa as sentence encoders.

use crate::{
    Loader, add,
    block::{Block, Names, Stack},
    to_rows,
};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vivad_ops::{Device, Norm, Spans, Target, Weight};

pub use vivad_ops::Pooling;

const NAMES: Names = Names {
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "output.LayerNorm",
    is_pre_norm: false,
};

#[derive(Clone, Deserialize, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub stack: Stack,
    pub vocab_size: usize,
    model_type: String,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    pad_token_id: Option<u32>,
    position_embedding_type: Option<String>,
}

impl Config {
    /// RoBERTa counts positions on from its padding token's id.
    fn padding(&self) -> Option<u32> {
        self.model_type.ends_with("roberta").then(|| self.pad_token_id.unwrap_or(1))
    }

    fn first_position(&self) -> usize {
        self.padding().map_or(0, |padding| padding as usize + 1)
    }

    pub fn with_layers(&self, layers: usize) -> Self {
        Self { stack: Stack { layers, ..self.stack.clone() }, ..self.clone() }
    }

    pub fn max_tokens(&self) -> usize {
        self.max_position_embeddings.saturating_sub(self.first_position())
    }

    pub fn workspace_bytes(&self, tokens: usize, target: Target) -> usize {
        tokens * self.stack.token_bytes(target)
    }
}

pub struct SentenceEncoder {
    config: Config,
    pooling: Pooling,
    words: Weight,
    positions: Weight,
    types: Weight,
    norm: Norm,
    blocks: Vec<Block>,
    device: Device,
}

impl SentenceEncoder {
    pub fn load(config: &Config, pooling: Pooling, loader: &Loader) -> Result<Self> {
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        ensure!(positions == "absolute", "`{positions}` positions are not supported, only `absolute`");
        let prefix = loader.prefix(&["", "bert.", "roberta."], "embeddings.word_embeddings.weight");
        let hidden_size = config.stack.hidden_size;
        let table =
            |name, rows| loader.table(&format!("{prefix}embeddings.{name}_embeddings.weight"), [rows, hidden_size]);
        Ok(Self {
            config: config.clone(),
            pooling,
            words: table("word", config.vocab_size)?,
            positions: table("position", config.max_position_embeddings)?,
            types: table("token_type", config.type_vocab_size)?,
            norm: loader.layer_norm(&format!("{prefix}embeddings.LayerNorm"), hidden_size, config.stack.epsilon)?,
            blocks: Block::load_all(loader, &format!("{prefix}encoder.layer"), &NAMES, &config.stack)?,
            device: loader.device().clone(),
        })
    }

    /// One vector for each text's tokens. The texts are packed, with no padding.
    pub fn forward(&self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let lengths = texts.iter().map(|text| text.len());
        let first = self.config.first_position();
        let tokens = texts.iter().flat_map(|text| text.iter().map(|&token| token as usize));
        let mut values = self.words.gather(tokens.clone())?;
        add(&mut values, self.types.gather(tokens.map(|_| 0))?);
        add(&mut values, self.positions.gather(lengths.clone().flat_map(|length| first..first + length))?);
        let x = self.norm.forward(&self.device.matrix(values, self.config.stack.hidden_size)?)?;
        let spans = Spans::packed(lengths, &self.device)?;
        to_rows(&self.pooling.apply(&Block::encode(&self.blocks, x, &spans)?, &spans)?)
    }
}
