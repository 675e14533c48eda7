//! What one step of each model's fused path launches, allocates and sends back. These are counts, not times.
//! And the rate at which the card reads its memory, which bounds every such step.

use super::Figure;
use crate::{llm_steps, tiny_llm, tokens};
use anyhow::{Context, Result};
use vivad_engine::{CandleVit, CandleWhisper, Config, ModelSpec, Role, Shapes};
use vivad_models::{Checkpoint, Loader, llm::Sequence, vit, whisper};
use vivad_ops::{Arithmetic, Device, KernelPath, KvType, SamplerRow, WeightType};

/// The layer counts are those of the t4 profile. The figures do not depend on a layer's width, so the layers are
/// narrow.
const LLM_LAYERS: usize = 36;
const WHISPER_DECODER_LAYERS: usize = 4;
const VIT_LAYERS: usize = 12;
const SEQUENCES: usize = 8;

pub fn step_counts(device: &Device) -> Result<Vec<Figure>> {
    let mut figures = llm(device)?;
    let weights = Checkpoint::seeded(WeightType::F16, 0);
    let loader = Loader::new(&weights, Arithmetic::Float, &device.with_kernels(KernelPath::FusedGraphs));
    let tiny = |role| ModelSpec::read(role, &Config { synthetic: Some(Shapes::Tiny), ..Config::default() }, None);
    if let Some(CandleWhisper { config, .. }) = tiny(Role::Speech)?.model() {
        figures.extend(speech(&config.with_layers(0, WHISPER_DECODER_LAYERS), &loader, device)?);
    }
    if let Some(CandleVit { config, .. }) = tiny(Role::Vision)?.model() {
        let model = vit::Vit::load(&config.with_layers(VIT_LAYERS), &loader)?;
        let image = vec![0.5; 3 * config.image_size.pow(2)];
        figures.extend(count("ViT", device, || model.forward(&[&image[..]; SEQUENCES]))?);
    }
    Ok(figures)
}

pub fn bandwidth(device: &Device) -> Result<Figure> {
    let bytes_a_second = device.read_bandwidth()?.context("`--only bandwidth` measures a GPU, and this is a CPU")?;
    Ok(Figure::alone("memory: read bandwidth".into(), "GB/s", bytes_a_second / 1e9))
}

fn count<T>(kind: &str, device: &Device, step: impl FnOnce() -> Result<T>) -> Result<Vec<Figure>> {
    let counts = || device.gpu_counts().context(NO_GPU);
    let before = counts()?;
    step()?;
    let after = counts()?;
    let figures = [
        ("launches", "kernels", after.launches - before.launches),
        ("graphs", "replays", after.graph_replays - before.graph_replays),
        ("allocations", "allocations", after.allocations - before.allocations),
        ("back to host", "bytes a sequence", (after.bytes_to_host - before.bytes_to_host) / SEQUENCES),
    ];
    Ok(figures.map(|(name, unit, count)| Figure::alone(format!("step, {kind}: {name}"), unit, count as f64)).into())
}

const NO_GPU: &str = "`--only step` counts what a GPU does, and this is a CPU";

fn llm(device: &Device) -> Result<Vec<Figure>> {
    device.card().context(NO_GPU)?;
    let config = tiny_llm(2, 1, 128, LLM_LAYERS)?;
    let weights = Checkpoint::seeded(WeightType::Q4K, LLM_LAYERS);
    let model = llm_steps::load(&config, &weights, KernelPath::FusedGraphs, KvType::Int8, device)?;
    let adapters = llm_steps::adapters(&config, device)?;
    let mut cache = model.cache(SEQUENCES)?;
    let blocks: Vec<_> = (0..SEQUENCES as u32).collect();
    let mut figures = Vec::new();
    for (kind, adapters) in [("no adapter", &[][..]), ("3 adapters", &adapters)] {
        let sequence = |(index, blocks)| Sequence {
            tokens: &[2],
            past: 5,
            blocks,
            adapter: adapters.get(index % 3usize),
            outputs: &[0],
        };
        let sequences: Vec<_> = blocks.chunks(1).enumerate().map(sequence).collect();
        figures.extend(count(kind, device, || model.greedy(&mut cache, &sequences))?);
    }
    Ok(figures)
}

fn speech(config: &whisper::Config, loader: &Loader, device: &Device) -> Result<Vec<Figure>> {
    let model = whisper::Whisper::load(config, loader)?;
    let mut cache = model.cache(SEQUENCES)?;
    let mut figures = Vec::new();
    for (kind, length) in [("Whisper", 1), ("Whisper with drafts", 8)] {
        let tokens = tokens(0, length);
        let outputs = &vec![SamplerRow::GREEDY; length];
        let sequence = |slot| whisper::Sequence { outputs, ..whisper::Sequence::new(slot, 50, 5, &tokens) };
        let sequences: Vec<_> = (0..SEQUENCES).map(sequence).collect();
        figures.extend(count(kind, device, || model.decode(&mut cache, &sequences))?);
    }
    Ok(figures)
}
