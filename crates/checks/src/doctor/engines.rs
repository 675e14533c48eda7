//! Tiny seeded models in the other engines' formats, against transformers. `scripts/make_engine_samples.py` writes
//! both.

use super::{Comparison, Doctor, rows};
use crate::tokens;
use anyhow::Result;
use serde::Deserialize;
use vivad_models::{
    engines::{Ggml, HAS_ONNX, HAS_WHISPER_CPP, Placement, Source},
    sentence::Pooling,
    vit,
};
use vivad_ops::Device;

#[derive(Deserialize)]
struct Expected {
    vit_config: vit::Config,
    vit: Vec<Vec<f32>>,
    bert: Vec<Vec<f32>>,
    whisper: Vec<Vec<f32>>,
}

pub(super) fn run(doctor: &mut Doctor) {
    // whisper.cpp keeps its caches in f16, and a GPU may multiply in TF32.
    if HAS_WHISPER_CPP {
        doctor.check("speech model, on whisper-cpp", 5e-3, speech);
    }
    if HAS_ONNX {
        doctor.check("vision model, on onnx", 3e-3, vision);
        doctor.check("embedding model, on onnx", 3e-3, embedding);
    }
}

fn expected() -> Result<Expected> {
    Ok(serde_json::from_str(include_str!("../../samples/expected.json"))?)
}

/// A rising tone, which serves as pixels too.
fn chirp(length: usize) -> Vec<f32> {
    (0..length).map(|index| ((index as f64).powi(2) / 20_000.0).sin() as f32).collect()
}

fn speech(device: &Device) -> Result<Comparison> {
    let file: &[u8] = include_bytes!("../../samples/whisper.ggml");
    let mut model = Source::Memory(file).whisper_cpp(&Ggml::read(file.into())?, device)?;
    model.encode(&chirp(16_000))?;
    let logits = tokens(0, 3).into_iter().enumerate().map(|(past, token)| model.decode(token, past));
    rows(logits.collect::<Result<_>>()?, expected()?.whisper)
}

fn vision(device: &Device) -> Result<Comparison> {
    let Expected { vit_config, vit, .. } = expected()?;
    let file = include_bytes!("../../samples/vit.onnx");
    let mut model = Source::Memory(file).onnx_vit(&vit_config, Placement { device, bytes: 256 << 20 })?;
    let size = 3 * vit_config.image_size.pow(2);
    let features = model.encode(&chirp(2 * size).chunks(size).collect::<Vec<_>>())?;
    rows(features.into_iter().map(|one| [one.embedding, one.probabilities].concat()).collect(), vit)
}

fn embedding(device: &Device) -> Result<Comparison> {
    let file = include_bytes!("../../samples/bert.onnx");
    let mut model = Source::Memory(file).onnx_sentences(Pooling::Mean, Placement { device, bytes: 256 << 20 })?;
    rows(model.encode(&[&tokens(0, 20), &tokens(1, 3), &tokens(2, 7)])?, expected()?.bert)
}
