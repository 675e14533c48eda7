//! whisper.cpp and ONNX Runtime on the work that candle is timed on, under the same names, so that runs compare.

use super::{Figure, fastest, sentences};
use crate::{noise, tokens};
use anyhow::Result;
use vivad_engine::{ModelSpec, OnnxEmbedder, OnnxVit, WhisperCpp};
use vivad_ops::Device;

pub fn other_engine(spec: &ModelSpec, device: &Device) -> Result<Vec<Figure>> {
    let figure = |name: &str, unit, value| Figure::alone(name.into(), unit, value);
    Ok(if let Some(model) = spec.model::<WhisperCpp>() {
        let mut model = model.build(device)?;
        let samples = noise(1, [10, 16_000], 0.1)?;
        let text = tokens(0, 50);
        let encoder = fastest(|| model.encode(&samples))?;
        let decoder =
            fastest(|| text.iter().enumerate().try_for_each(|(past, &token)| model.decode(token, past).map(drop)))?;
        vec![
            figure("speech: encoder, 30 s window", "ms", 1000.0 * encoder),
            figure("speech: 10 s, 50 tokens", "real-time factor", (encoder + decoder) / 10.0),
        ]
    } else if let Some(model) = spec.model::<OnnxVit>() {
        let mut model = model.build(device)?;
        let image = noise(1, [3, model.config().image_size.pow(2)], 1.0)?;
        let batch = |count: usize| {
            let seconds = fastest(|| model.encode(&vec![&image[..]; count]))?;
            Ok(figure(&format!("vision: batch of {count}"), "ms a crop", 1000.0 * seconds / count as f64))
        };
        [1, 8].into_iter().map(batch).collect::<Result<_>>()?
    } else if let Some(model) = spec.model::<OnnxEmbedder>() {
        let mut model = model.build(device)?;
        let texts = sentences();
        let seconds = fastest(|| model.encode(&texts.iter().map(Vec::as_slice).collect::<Vec<_>>()))?;
        vec![figure("embedding: 64 of 8 to 48 tokens", "sentences/s", texts.len() as f64 / seconds)]
    } else {
        Vec::new()
    })
}
