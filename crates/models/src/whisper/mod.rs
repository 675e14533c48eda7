//! Whisper. A window of audio is encoded once into a slot of the cache, and then decoded token by token.

mod alignment;
mod decoder;
mod encoder;

pub use alignment::Alignment;
pub use decoder::Sequence;

use crate::{
    Loader,
    block::{Names, Stack},
};
use anyhow::Result;
use decoder::Decoder;
use encoder::Encoder;
use serde::Deserialize;
use vivad_ops::{Device, KvCache, KvType, Target};

const NAMES: Names = Names {
    qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    attention_norm: "self_attn_layer_norm",
    up: "fc1",
    down: "fc2",
    mlp_norm: "final_layer_norm",
    norm_first: true,
};

const EPSILON: f32 = 1e-5;

/// The encoder gives one position for this many mel frames.
pub const FRAMES_PER_POSITION: usize = 2;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub num_mel_bins: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub d_model: usize,
    pub decoder_layers: usize,
    decoder_attention_heads: usize,
    decoder_ffn_dim: usize,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    activation_function: String,
}

impl Config {
    fn encoder(&self) -> Stack {
        Stack {
            width: self.d_model,
            inner: self.encoder_ffn_dim,
            heads: self.encoder_attention_heads,
            layers: self.encoder_layers,
            epsilon: EPSILON,
            activation: self.activation_function.clone(),
        }
    }

    fn decoder(&self) -> Stack {
        let (inner, heads, layers) = (self.decoder_ffn_dim, self.decoder_attention_heads, self.decoder_layers);
        Stack { inner, heads, layers, ..self.encoder() }
    }

    /// One slot of the cache.
    pub fn slot_bytes(&self, target: Target) -> usize {
        let rows = self.max_source_positions + self.max_target_positions;
        self.decoder_layers * rows * KvCache::row_bytes(self.d_model, KvType::Float, target)
    }

    /// The activations of this many full windows in the encoder.
    pub fn workspace_bytes(&self, windows: usize, target: Target) -> usize {
        windows * self.max_source_positions * self.encoder().token_bytes(target)
    }
}

pub struct Whisper {
    encoder: Encoder,
    decoder: Decoder,
    config: Config,
    device: Device,
}

/// For each decoder layer, the keys and values of every slot's audio and text.
pub struct Cache {
    audio: Vec<KvCache>,
    text: Vec<KvCache>,
}

impl Whisper {
    pub fn load(config: &Config, loader: &Loader) -> Result<Self> {
        let prefix = loader.prefix(&["model.", ""], "encoder.conv1.weight");
        Ok(Self {
            encoder: Encoder::load(config, &format!("{prefix}encoder"), loader)?,
            decoder: Decoder::load(config, &format!("{prefix}decoder"), loader)?,
            config: config.clone(),
            device: loader.device().clone(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn cache(&self, slots: usize) -> Result<Cache> {
        let Stack { width, heads, layers, .. } = self.config.decoder();
        let caches = |rows| -> Result<Vec<_>, _> {
            (0..layers).map(|_| KvCache::new(slots * rows, heads, width / heads, KvType::Float, &self.device)).collect()
        };
        Ok(Cache { audio: caches(self.config.max_source_positions)?, text: caches(self.config.max_target_positions)? })
    }

    /// The encoder's output for windows of log-mel values, each [frames, bins], packed.
    pub fn encode(&self, mels: &[&[f32]]) -> Result<candle_core::Tensor> {
        self.encoder.forward(mels, &self.device)
    }

    /// Encodes each window into its slot.
    pub fn encode_into(&self, cache: &mut Cache, windows: &[(usize, &[f32])]) -> Result<()> {
        let audio = self.encode(&windows.iter().map(|window| window.1).collect::<Vec<_>>())?;
        let slots =
            windows.iter().map(|(slot, mel)| (*slot, mel.len() / self.config.num_mel_bins / FRAMES_PER_POSITION));
        self.decoder.store_audio(cache, &audio, slots)?;
        // The step must be over when this returns, or its cost would be charged to the next one.
        Ok(self.device.synchronize()?)
    }

    /// The logits that come before each sequence's guesses, and those that follow its last token.
    pub fn decode(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Vec<f32>>> {
        self.decoder.logits(cache, sequences)
    }

    /// Where in the audio each of the sequence's tokens looks, by these [layer, head] pairs.
    pub fn align(&self, cache: &mut Cache, sequence: Sequence, heads: &[[usize; 2]]) -> Result<Alignment> {
        self.decoder.align(cache, sequence, heads)
    }
}
