//! Forward passes without the engine: latency for one input, and the workloads that `benches/peers` runs on other
//! engines.

use super::{Figure, Spread, fastest, sorted_runs};
use crate::{flat, noise, tokens};
use anyhow::Result;
use vivad_engine::{CandleLlm, CandleVit, CandleWhisper, ModelSpec};
use vivad_models::{llm, vit, whisper};
use vivad_ops::{BLOCK_TOKENS, Device, Target};
use vivad_scheduler::{FULL_WINDOW_S, TOKENS_PER_SECOND, fitted_window_s};

fn milliseconds<T: Send>(name: String, device: &Device, mut work: impl FnMut() -> Result<T> + Send) -> Result<Figure> {
    let runs: Vec<_> = sorted_runs(2, || device.run(&mut work))?.iter().map(|seconds| 1000.0 * seconds).collect();
    let spread = Spread { runs: runs.len(), median: runs[runs.len() / 2], worst: runs[runs.len() - 1] };
    Ok(Figure { spread: Some(spread), ..Figure::alone(name, "ms", runs[0]) })
}

pub fn latency(spec: &ModelSpec, device: &Device) -> Result<Vec<Figure>> {
    let length = 3 * TOKENS_PER_SECOND as usize;
    if let Some(model) = spec.model::<CandleWhisper>() {
        let model = model.build(device)?;
        let window = |(name, window_s)| {
            let work = Transcription { count: 1, window_s, length };
            let figure = transcription(format!("speech: 3 s, {name} window"), &model, work, device)?;
            Ok(Figure { real_time_factor: Some(figure.value / 3000.0), ..figure })
        };
        [("full", FULL_WINDOW_S), ("fitted", fitted_window_s(3.0))].into_iter().map(window).collect()
    } else if let Some(model) = spec.model::<CandleVit>() {
        Ok(vec![crops("vision: a crop".into(), &model.build(device)?, 1, device)?])
    } else {
        Ok(Vec::new())
    }
}

/// Times the workloads of `benches/peers`. Embedding is left out: it is timed from text to vectors, through a server.
pub fn shapes(spec: &ModelSpec, device: &Device) -> Result<Vec<Figure>> {
    if let Some(model) = spec.model::<CandleWhisper>() {
        let model = model.build(device)?;
        let mel = noise(1, [100 * FULL_WINDOW_S, model.config().num_mel_bins], 1.0)?;
        let both = |count| {
            let encode = || flat(&model.encode(&vec![&mel[..]; count])?.get(0)?);
            let name = format!("speech: {count} windows and 32 tokens");
            [
                milliseconds(format!("speech: encoder, {count} windows"), device, encode),
                transcription(name, &model, Transcription { count, window_s: FULL_WINDOW_S, length: 32 }, device),
            ]
        };
        [1, 8].into_iter().flat_map(both).collect()
    } else if let Some(model) = spec.model::<CandleVit>() {
        let model = model.build(device)?;
        [1, 8, 32].into_iter().map(|count| crops(format!("vision: {count} crops"), &model, count, device)).collect()
    } else if let Some(model) = spec.model::<CandleLlm>() {
        language(&model.build(device)?, device)
    } else {
        Ok(Vec::new())
    }
}

/// A batch of `count` windows of `window_s` seconds, each of which decodes `length` tokens.
struct Transcription {
    count: usize,
    window_s: usize,
    length: usize,
}

fn transcription(
    name: String,
    model: &whisper::Whisper,
    Transcription { count, window_s, length }: Transcription,
    device: &Device,
) -> Result<Figure> {
    let mel = noise(1, [100 * window_s, model.config().num_mel_bins], 1.0)?;
    let text = tokens(0, 3 + length);
    let mut cache = model.cache(count)?;
    milliseconds(name, device, || {
        model.encode_into(&mut cache, &(0..count).map(|slot| (slot, &mel[..])).collect::<Vec<_>>())?;
        // The first step prefills Whisper's four start-of-transcript tokens.
        (3..text.len()).try_for_each(|last| {
            let past = if last == 3 { 0 } else { last };
            let sequence = |slot| whisper::Sequence::new(slot, 50 * window_s, past, &text[past..=last]);
            model.decode(&mut cache, &(0..count).map(sequence).collect::<Vec<_>>()).map(drop)
        })
    })
}

fn crops(name: String, model: &vit::Vit, count: usize, device: &Device) -> Result<Figure> {
    let image = noise(1, [3, model.config().image_size.pow(2)], 1.0)?;
    milliseconds(name, device, || model.forward(&vec![&image[..]; count]))
}

/// Each sequence has its own KV blocks, as in the peer engine. Only the last figure has a shared prefix.
fn language(model: &llm::Llm, device: &Device) -> Result<Vec<Figure>> {
    const PROMPT: usize = 512;
    const STEPS: usize = 16;
    let contexts: &[usize] = if device.target() == Target::Cpu { &[PROMPT, 10 * PROMPT] } else { &[PROMPT, 6000] };
    let each = (contexts[1] + STEPS).div_ceil(BLOCK_TOKENS);
    let blocks: Vec<_> = (0..8 * each as u32).collect();
    let text = tokens(0, PROMPT);
    let mut cache = model.cache(8 * each)?;
    // Every KV block is written first. The OS maps untouched memory to one page of zeros, which would read too fast.
    for part in blocks.chunks(PROMPT) {
        let sequence = |blocks| llm::Sequence { tokens: &text[..1], past: 0, blocks, adapter: None, outputs: &[] };
        device.run(|| model.greedy(&mut cache, &part.chunks(1).map(sequence).collect::<Vec<_>>()))?;
    }
    let apart: Vec<_> = blocks.chunks(each).map(Vec::from).collect();
    let common = contexts[1] / BLOCK_TOKENS;
    let together: Vec<_> = apart.iter().map(|own| [&blocks[..common], &own[common..]].concat()).collect();
    let mut step = |tables: &[Vec<u32>], tokens: &[u32], past: usize| {
        let outputs = &[tokens.len() - 1];
        let sequences = tables.iter().map(|blocks| llm::Sequence { tokens, past, blocks, adapter: None, outputs });
        device.run(|| model.greedy(&mut cache, &sequences.collect::<Vec<_>>())).map(drop)
    };
    let prefill = PROMPT as f64 / fastest(|| step(&apart[..1], &text, 0))?;
    let mut figures = vec![Figure::alone(format!("llm: prefill of {PROMPT}"), "tokens/s", prefill)];
    let short: Vec<_> = blocks.chunks((PROMPT + STEPS).div_ceil(BLOCK_TOKENS)).map(Vec::from).collect();
    let decodes = [1, 8, 16, 32].map(|count| (PROMPT, &short[..count], "")).into_iter();
    let decodes = decodes.chain([1, 8].map(|count| (contexts[1], &apart[..count], "")));
    for (past, tables, kind) in decodes.chain([(contexts[1], &together[..], ", shared")]) {
        let seconds = fastest(|| (past..past + STEPS).try_for_each(|past| step(tables, &text[..1], past)))?;
        let name = format!("llm: decode of {} at {past}{kind}", tables.len());
        figures.push(Figure::alone(name, "tokens/s", (tables.len() * STEPS) as f64 / seconds));
    }
    Ok(figures)
}
