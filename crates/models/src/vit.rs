//! The vision transformer.

use crate::{
    Loader,
    block::{Block, Names, Stack},
    select_rows, to_rows,
};
use anyhow::{Result, ensure};
use candle_core::Tensor;
use serde::Deserialize;
use std::collections::HashMap;
use vivad_ops::{Device, Linear, Norm, Spans, Target};

const NAMES: Names = Names {
    qkv: ["attention.attention.query", "attention.attention.key", "attention.attention.value"],
    output: "attention.output.dense",
    attention_norm: "layernorm_before",
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "layernorm_after",
    norm_first: true,
};

#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub stack: Stack,
    pub image_size: usize,
    pub patch_size: usize,
    #[serde(default)]
    id2label: HashMap<usize, String>,
}

impl Config {
    pub fn labels(&self) -> Vec<String> {
        let mut labels: Vec<_> = self.id2label.iter().collect();
        labels.sort();
        labels.into_iter().map(|(_, label)| label.clone()).collect()
    }

    pub fn label_count(&self) -> usize {
        self.id2label.len()
    }

    /// The patches and the class token.
    pub fn tokens(&self) -> usize {
        (self.image_size / self.patch_size).pow(2) + 1
    }

    fn patch_values(&self) -> usize {
        3 * self.patch_size.pow(2)
    }

    pub fn workspace_bytes(&self, images: usize, target: Target) -> usize {
        images * self.tokens() * self.stack.token_bytes(target)
    }
}

#[derive(Debug)]
pub struct Features {
    /// The class token after the last norm.
    pub embedding: Vec<f32>,
    /// Empty for a checkpoint without labels.
    pub probabilities: Vec<f32>,
}

pub struct Vit {
    config: Config,
    patches: Linear,
    /// With the class token folded into the first row, for which `patches` is given zeros.
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    classifier: Option<Linear>,
    device: Device,
}

impl Vit {
    pub fn load(config: &Config, loader: &Loader) -> Result<Self> {
        let (prefix, width) = (loader.prefix(&["vit.", ""], "layernorm.weight"), config.stack.width);
        let projection = format!("{prefix}embeddings.patch_embeddings.projection");
        let mut positions =
            loader.values(&format!("{prefix}embeddings.position_embeddings"), [config.tokens(), width])?;
        let class = loader.values(&format!("{prefix}embeddings.cls_token"), [1, width])?;
        for ((position, class), bias) in positions.iter_mut().zip(class).zip(loader.bias(&projection, width)?) {
            *position += class - bias;
        }
        let labels = config.label_count();
        Ok(Self {
            config: config.clone(),
            patches: loader.linear(&projection, [width, config.patch_values()])?,
            positions: loader.matrix(positions, width)?,
            blocks: Block::load_all(loader, &format!("{prefix}encoder.layer"), &NAMES, &config.stack)?,
            norm: loader.layer_norm(&format!("{prefix}layernorm"), width, config.stack.epsilon)?,
            classifier: (labels > 0).then(|| loader.linear("classifier", [labels, width])).transpose()?,
            device: loader.device().clone(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Each image is normalised pixels as [3, size, size].
    pub fn forward(&self, images: &[&[f32]]) -> Result<Vec<Features>> {
        let tokens = self.config.tokens();
        let patches = self.device.matrix(self.cut_patches(images)?, self.config.patch_values())?;
        let x = self
            .patches
            .forward_add(&patches, &select_rows(&self.positions, images.iter().flat_map(|_| 0..tokens))?)?;
        let spans = Spans::packed(images.iter().map(|_| tokens), &self.device)?;
        let classes = Block::encode_rows(&self.blocks, x, &spans, (0..images.len()).map(|image| image * tokens))?;
        let classes = self.norm.forward(&classes)?;
        let logits = match &self.classifier {
            Some(classifier) => to_rows(&classifier.forward(&classes)?)?,
            None => vec![Vec::new(); images.len()],
        };
        let rows = to_rows(&classes)?.into_iter().zip(logits);
        Ok(rows.map(|(embedding, logits)| Features { embedding, probabilities: crate::softmax(logits) }).collect())
    }

    fn cut_patches(&self, images: &[&[f32]]) -> Result<Vec<f32>> {
        let (size, patch) = (self.config.image_size, self.config.patch_size);
        let mut values = Vec::with_capacity(images.len() * self.config.tokens() * self.config.patch_values());
        for image in images {
            ensure!(image.len() == 3 * size * size, "an image is not {size} by {size} pixels");
            values.resize(values.len() + self.config.patch_values(), 0.0);
            for index in 0..self.config.tokens() - 1 {
                let (top, left) = (index / (size / patch) * patch, index % (size / patch) * patch);
                for line in 0..3 * patch {
                    values.extend(&image[(line / patch * size + top + line % patch) * size + left..][..patch]);
                }
            }
        }
        Ok(values)
    }
}
