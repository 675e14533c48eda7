//! The vision transformer.

use crate::{
    Loader,
    block::{Block, Names, Stack},
    softmax, to_rows,
};
use anyhow::{Result, ensure};
use candle_core::Tensor;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use vivad_ops::{Device, EncoderGraphs, KernelPath, Linear, Norm, Spans, Target};

/// Batches of up to this many images run as CUDA graphs, because launch overhead would be a noticeable share of their
/// time.
const MAX_GRAPH_IMAGES: usize = 8;

const NAMES: Names = Names {
    qkv: ["attention.attention.query", "attention.attention.key", "attention.attention.value"],
    output: "attention.output.dense",
    attention_norm: "layernorm_before",
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "layernorm_after",
    is_pre_norm: true,
};

#[derive(Clone, Deserialize, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub stack: Stack,
    pub image_size: usize,
    pub patch_size: usize,
    #[serde(default)]
    id2label: BTreeMap<usize, String>,
}

impl Config {
    pub fn labels(&self) -> Vec<String> {
        self.id2label.values().cloned().collect()
    }

    /// A copy of the config with `layers` layers. It keeps only the first few labels, because some models have
    /// thousands.
    pub fn with_layers(&self, layers: usize) -> Self {
        let id2label = self.id2label.clone().into_iter().take(15).collect();
        Self { stack: Stack { layers, ..self.stack.clone() }, id2label, ..self.clone() }
    }

    /// The input widths of the matmuls whose width is not already a multiple of an attention head's.
    pub fn matmul_depths(&self) -> [usize; 2] {
        [self.patch_values(), self.stack.intermediate_size]
    }

    pub fn label_count(&self) -> usize {
        self.id2label.len()
    }

    /// The tokens of one image: its patches and the class token.
    pub fn tokens(&self) -> usize {
        (self.image_size / self.patch_size).pow(2) + 1
    }

    fn patch_values(&self) -> usize {
        3 * self.patch_size.pow(2)
    }

    pub fn workspace_bytes(&self, images: usize, target: Target) -> usize {
        let image_bytes = self.tokens() * self.stack.token_bytes(target);
        let graph_inputs = (1..=MAX_GRAPH_IMAGES).sum::<usize>() * self.tokens() * self.patch_values() * 2;
        let graph_bytes = if target == Target::Cuda { MAX_GRAPH_IMAGES * image_bytes + graph_inputs } else { 0 };
        images * image_bytes + graph_bytes
    }
}

#[derive(Debug, Default)]
pub struct Features {
    /// The class token after the last norm.
    pub embedding: Vec<f32>,
    /// Empty for a checkpoint without labels.
    pub probabilities: Vec<f32>,
}

pub struct Vit {
    config: Config,
    patches: Linear,
    /// The position embeddings. The class token is folded into the first row, whose input to `patches` is all zeros.
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    classifier: Option<Linear>,
    graphs: Option<Mutex<EncoderGraphs>>,
    device: Device,
}

impl Vit {
    pub fn load(config: &Config, loader: &Loader) -> Result<Self> {
        let prefix = loader.prefix(&["vit.", ""], "layernorm.weight");
        let hidden_size = config.stack.hidden_size;
        let projection = format!("{prefix}embeddings.patch_embeddings.projection");
        let mut positions =
            loader.values(&format!("{prefix}embeddings.position_embeddings"), [config.tokens(), hidden_size])?;
        let class = loader.values(&format!("{prefix}embeddings.cls_token"), [1, hidden_size])?;
        for ((position, class), bias) in positions.iter_mut().zip(class).zip(loader.bias(&projection, hidden_size)?) {
            *position += class - bias;
        }
        let labels = config.label_count();
        let device = loader.device();
        let mut this = Self {
            config: config.clone(),
            patches: loader.for_raw_input().linear(&projection, [hidden_size, config.patch_values()])?,
            positions: loader.matrix(positions, hidden_size)?,
            blocks: Block::load_all(loader, &format!("{prefix}encoder.layer"), &NAMES, &config.stack)?,
            norm: loader.layer_norm(&format!("{prefix}layernorm"), hidden_size, config.stack.epsilon)?,
            classifier: (labels > 0).then(|| loader.linear("classifier", [labels, hidden_size])).transpose()?,
            graphs: None,
            device: device.clone(),
        };
        if device.kernels() == KernelPath::FusedGraphs {
            let encode = |patches: &Tensor| this.encode(patches);
            let graphs =
                EncoderGraphs::capture(MAX_GRAPH_IMAGES, config.tokens(), config.patch_values(), device, encode)?;
            this.graphs = Some(graphs.into());
        }
        Ok(this)
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Each image is normalised pixels as [3, size, size].
    pub fn forward(&self, images: &[&[f32]]) -> Result<Vec<Features>> {
        let patches = self.cut_patches(images)?;
        let outputs = match self.graphs.as_ref().filter(|_| images.len() <= MAX_GRAPH_IMAGES) {
            Some(graphs) => graphs.lock().run(images.len(), &patches)?,
            None => {
                let outputs = self.encode(&self.device.matrix(patches, self.config.patch_values())?)?;
                outputs.iter().map(|output| Ok(to_rows(output)?.concat())).collect::<Result<_>>()?
            }
        };
        let labels = self.config.label_count();
        let features =
            outputs[0].chunks(self.config.stack.hidden_size).enumerate().map(|(image, embedding)| Features {
                embedding: embedding.into(),
                probabilities: softmax(
                    outputs.get(1).map_or(Vec::new(), |logits| logits[image * labels..][..labels].into()),
                ),
            });
        Ok(features.collect())
    }

    /// Each image's class token and then, with a classifier, its logits.
    fn encode(&self, patches: &Tensor) -> Result<Vec<Tensor>> {
        let tokens = self.config.tokens();
        let images = 0..patches.dim(0)? / tokens;
        let positions = self.device.gather_rows(&self.positions, images.clone().flat_map(|_| 0..tokens))?;
        let x = self.patches.forward_add(patches, &positions)?;
        let spans = Spans::packed(images.clone().map(|_| tokens), &self.device)?;
        let classes =
            self.norm.forward(&Block::encode_rows(&self.blocks, x, &spans, images.map(|image| image * tokens))?)?;
        let logits = self.classifier.as_ref().map(|classifier| classifier.forward(&classes)).transpose()?;
        Ok([classes].into_iter().chain(logits).collect())
    }

    fn cut_patches(&self, images: &[&[f32]]) -> Result<Vec<f32>> {
        let size = self.config.image_size;
        let patch = self.config.patch_size;
        let mut values = Vec::with_capacity(images.len() * self.config.tokens() * self.config.patch_values());
        for image in images {
            ensure!(image.len() == 3 * size * size, "an image is not {size} by {size} pixels");
            values.resize(values.len() + self.config.patch_values(), 0.0);
            for index in 0..self.config.tokens() - 1 {
                let top = index / (size / patch) * patch;
                let left = index % (size / patch) * patch;
                for line in 0..3 * patch {
                    values.extend(&image[(line / patch * size + top + line % patch) * size + left..][..patch]);
                }
            }
        }
        Ok(values)
    }
}
