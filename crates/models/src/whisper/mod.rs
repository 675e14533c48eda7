//! Whisper. A window of audio is encoded once into a slot of the cache, and then decoded token by token.

mod alignment;
mod decoder;
mod encoder;
mod sequence;
mod step;

pub use alignment::Alignment;
pub use sequence::Sequence;
pub use step::Output;

use crate::{
    Loader,
    block::{Names, Stack},
};
use anyhow::Result;
use candle_core::Tensor;
use decoder::Decoder;
use encoder::Encoder;
use serde::{Deserialize, Serialize};
use vivad_ops::{DecoderGraphs, KernelPath, KvCache, KvType, Target};

const NAMES: Names = Names {
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    attention_norm: "self_attn_layer_norm",
    up: "fc1",
    down: "fc2",
    mlp_norm: "final_layer_norm",
    is_pre_norm: true,
};

const EPSILON: f32 = 1e-5;

/// The encoder gives one position for this many mel frames.
pub const FRAMES_PER_POSITION: usize = 2;

#[derive(Clone, Deserialize, Serialize)]
pub struct Config {
    pub vocab_size: usize,
    pub num_mel_bins: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub d_model: usize,
    pub decoder_layers: usize,
    decoder_attention_heads: usize,
    decoder_ffn_dim: usize,
    pub encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    activation_function: String,
}

impl Config {
    fn encoder(&self) -> Stack {
        Stack {
            hidden_size: self.d_model,
            intermediate_size: self.encoder_ffn_dim,
            heads: self.encoder_attention_heads,
            layers: self.encoder_layers,
            epsilon: EPSILON,
            activation: self.activation_function.clone(),
        }
    }

    fn decoder(&self) -> Stack {
        let intermediate_size = self.decoder_ffn_dim;
        let heads = self.decoder_attention_heads;
        let layers = self.decoder_layers;
        Stack { intermediate_size, heads, layers, ..self.encoder() }
    }

    pub fn with_layers(&self, encoder_layers: usize, decoder_layers: usize) -> Self {
        Self { encoder_layers, decoder_layers, ..self.clone() }
    }

    /// The input widths of the matmuls whose width is not already a multiple of an attention head's.
    pub fn matmul_depths(&self) -> [usize; 2] {
        [self.encoder_ffn_dim, self.decoder_ffn_dim]
    }

    /// The bytes of one slot's self-attention and cross-attention KV cache.
    pub fn slot_bytes(&self, target: Target) -> usize {
        let rows = self.max_source_positions + self.max_target_positions;
        self.decoder_layers * rows * KvCache::row_bytes(self.d_model, KvType::Float, target)
    }

    /// The activations of this many full windows in the encoder.
    pub fn workspace_bytes(&self, windows: usize, target: Target) -> usize {
        /// The decoder's graphs keep 64 rows of logits, and each has its own inputs.
        const GRAPH_BYTES: usize = 12 << 20;
        let graph_bytes = if target == Target::Cuda { GRAPH_BYTES } else { 0 };
        windows * self.max_source_positions * self.encoder().token_bytes(target) + graph_bytes
    }
}

pub struct Whisper {
    encoder: Encoder,
    decoder: Decoder,
    config: Config,
}

pub struct Cache {
    layers: Vec<LayerCache>,
    /// The decode step's CUDA graphs. They belong to the cache, because they hold the addresses of its layers.
    graphs: Option<DecoderGraphs>,
}

/// One decoder layer's keys and values, for every slot.
struct LayerCache {
    audio: KvCache,
    text: KvCache,
}

impl Whisper {
    pub fn load(config: &Config, loader: &Loader) -> Result<Self> {
        Self::load_apart(config, loader, loader)
    }

    /// Loads the encoder and the decoder each with its own kernels and arithmetic, on one device.
    pub fn load_apart(config: &Config, encoder: &Loader, decoder: &Loader) -> Result<Self> {
        let prefix = encoder.prefix(&["model.", ""], "encoder.conv1.weight");
        Ok(Self {
            encoder: Encoder::load(config, &format!("{prefix}encoder"), encoder)?,
            decoder: Decoder::load(config, &format!("{prefix}decoder"), decoder)?,
            config: config.clone(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn cache(&self, slots: usize) -> Result<Cache> {
        let Stack { hidden_size, heads, layers, .. } = self.config.decoder();
        let device = &self.decoder.device;
        let cache = |rows| KvCache::new(slots * rows, heads, hidden_size / heads, KvType::Float, device);
        let layer = |_| {
            Ok(LayerCache {
                audio: cache(self.config.max_source_positions)?,
                text: cache(self.config.max_target_positions)?,
            })
        };
        let mut layers = (0..layers).map(layer).collect::<Result<Vec<_>>>()?;
        let has_graphs = device.kernels() == KernelPath::FusedGraphs;
        let graphs = has_graphs.then(|| self.decoder.capture(&mut layers, slots)).transpose()?;
        Ok(Cache { layers, graphs })
    }

    /// The encoder's output for windows of log-mel values, each [frames, bins], packed.
    pub fn encode(&self, mels: &[&[f32]]) -> Result<Tensor> {
        self.encoder.forward(mels)
    }

    /// Encodes each window into its slot.
    pub fn encode_into(&self, cache: &mut Cache, windows: &[(usize, &[f32])]) -> Result<()> {
        let audio = self.encode(&windows.iter().map(|window| window.1).collect::<Vec<_>>())?;
        let slots =
            windows.iter().map(|(slot, mel)| (*slot, mel.len() / self.config.num_mel_bins / FRAMES_PER_POSITION));
        self.store(cache, &audio, &slots.collect::<Vec<_>>())
    }

    /// Puts the encoder's output into the decoder's cache. `slots` has each packed window's slot and length.
    pub fn store(&self, cache: &mut Cache, audio: &Tensor, slots: &[(usize, usize)]) -> Result<()> {
        self.decoder.store_audio(&mut cache.layers, audio, slots.iter().copied())?;
        // The step must be over when this returns, or its cost would be charged to the next one.
        Ok(self.decoder.device.synchronize()?)
    }

    /// One step of the decoder. It gives each sequence's outputs, end to end.
    pub fn decode(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Output>> {
        self.decoder.step(cache, sequences)
    }

    /// The cross-attention scores of the sequence's tokens over the audio, for the given [layer, head] alignment heads.
    pub fn align(&self, cache: &mut Cache, sequence: Sequence, heads: &[[usize; 2]]) -> Result<Alignment> {
        self.decoder.align(&mut cache.layers, sequence, heads)
    }
}
