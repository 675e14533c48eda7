//! The trait that each role needs from an inference engine, and the engines other than candle, which are optional
//! features.

mod ggml;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(feature = "whisper-cpp")]
mod whisper_cpp;

pub use ggml::Ggml;

use crate::{sentence, vit};
use anyhow::{Result, bail};
use std::path::Path;
use vivad_ops::Device;

pub const HAS_ONNX: bool = cfg!(feature = "onnx");
pub const HAS_WHISPER_CPP: bool = cfg!(feature = "whisper-cpp");

pub trait ImageEncoder: Send {
    fn config(&self) -> &vit::Config;

    /// Each image is normalised pixels as [3, size, size].
    fn encode(&mut self, images: &[&[f32]]) -> Result<Vec<vit::Features>>;

    /// Whether the model outputs embeddings. If it does not, [`vit::Features::embedding`] is empty.
    fn gives_vectors(&self) -> bool {
        true
    }
}

pub trait TextEncoder: Send {
    /// One vector for each text's tokens.
    fn encode(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>>;
}

/// A Whisper engine that transcribes a whole segment in one call. The candle model, in contrast, runs a step at a time.
pub trait Transcriber: Send {
    fn transcribe(&mut self, speech: Speech) -> Result<Transcription>;

    /// The encoder by itself, to be timed and checked.
    fn encode(&mut self, samples: &[f32]) -> Result<()>;

    /// Runs one decoder step by itself and returns its logits, to be timed and checked.
    fn decode(&mut self, token: u32, past: usize) -> Result<Vec<f32>>;
}

pub struct Speech<'a> {
    /// Mono samples at 16 kHz.
    pub samples: &'a [f32],
    /// The length of the encoder's window, in audio positions.
    pub positions: usize,
    /// The language, as an offset from the first language token. `None` detects it.
    pub language: Option<u32>,
    pub prompt: &'a [u32],
}

#[derive(Default)]
pub struct Transcription {
    pub language: u32,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
    /// The position at which each token starts, and that at which the last ends.
    pub starts: Vec<usize>,
    /// Whether decoding stopped at the engine's token limit.
    pub is_truncated: bool,
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    File(&'a Path),
    Memory(&'a [u8]),
}

/// Where an engine runs a model.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub device: &'a Device,
    /// The bytes that the memory plan has set aside for the model.
    pub bytes: usize,
}

#[allow(unused_variables, unreachable_code, reason = "a build may lack the engine")]
impl Source<'_> {
    pub fn whisper_cpp(self, header: &Ggml, device: &Device) -> Result<Box<dyn Transcriber>> {
        #[cfg(feature = "whisper-cpp")]
        return Ok(Box::new(whisper_cpp::WhisperCpp::load(self, header, device)?));
        bail!("this build has no whisper.cpp")
    }

    pub fn onnx_vit(self, config: &vit::Config, placement: Placement) -> Result<Box<dyn ImageEncoder>> {
        #[cfg(feature = "onnx")]
        return Ok(Box::new(onnx::Vit::load(self, config, placement)?));
        bail!("this build has no ONNX Runtime")
    }

    pub fn onnx_sentences(self, pooling: sentence::Pooling, placement: Placement) -> Result<Box<dyn TextEncoder>> {
        #[cfg(feature = "onnx")]
        return Ok(Box::new(onnx::Sentences::load(self, pooling, placement)?));
        bail!("this build has no ONNX Runtime")
    }
}

impl ImageEncoder for vit::Vit {
    fn config(&self) -> &vit::Config {
        self.config()
    }

    fn encode(&mut self, images: &[&[f32]]) -> Result<Vec<vit::Features>> {
        self.forward(images)
    }
}

impl TextEncoder for sentence::SentenceEncoder {
    fn encode(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        self.forward(texts)
    }
}
