//! Runs each model on a fixed input, and checks that what comes out is finite.

use anyhow::{Result, ensure};
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};

pub fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

fn check(is_finite: bool) -> Result<()> {
    ensure!(is_finite, "it gives NaN or infinite values; its weights may be damaged");
    Ok(())
}

/// Encodes one second of audio and decodes one token. It overwrites the first cache slot.
pub fn speech(model: &whisper::Whisper, cache: &mut whisper::Cache) -> Result<()> {
    const POSITIONS: usize = 50;
    let mel = vec![0.0; POSITIONS * whisper::FRAMES_PER_POSITION * model.config().num_mel_bins];
    model.encode_into(cache, &[(0, &mel)])?;
    let sequence = whisper::Sequence::new(0, POSITIONS, 0, &[0]);
    check(model.decode(cache, &[sequence])?.iter().all(|output| output.greedy.is_some()))
}

/// Decodes one token on an external engine, against the audio that it encoded last.
pub fn external_speech(model: &mut dyn Transcriber) -> Result<()> {
    check(is_finite(&model.decode(0, 0)?))
}

pub fn vision(model: &mut dyn ImageEncoder) -> Result<()> {
    let image = vec![0.5; 3 * model.config().image_size.pow(2)];
    check(model.encode(&[&image])?.iter().all(|one| is_finite(&one.embedding) && is_finite(&one.probabilities)))
}

pub fn embedding(model: &mut dyn TextEncoder) -> Result<()> {
    check(model.encode(&[&[0; 4]])?.iter().all(|vector| is_finite(vector)))
}

/// Runs a short prefill, which overwrites the first KV block.
pub fn llm(model: &llm::Llm, cache: &mut llm::Cache) -> Result<()> {
    let sequence = llm::Sequence { tokens: &[0; 4], past: 0, blocks: &[0], adapter: None, outputs: &[3] };
    check(model.greedy(cache, &[sequence])?.iter().all(Option::is_some))
}
