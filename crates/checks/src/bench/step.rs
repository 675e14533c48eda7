//! What one decode step of the fused path launches, allocates and sends back. These are counts, not times.

use super::Figure;
use crate::{llm_steps, tiny_llm};
use anyhow::{Context, Result};
use vivad_models::{Checkpoint, llm::Sequence};
use vivad_ops::{Device, KvType, LlmKernels, WeightType};

/// As in Qwen3-8B. The counts do not depend on a layer's width, so the layers are narrow.
const LAYERS: usize = 36;
const SEQUENCES: usize = 8;

pub fn step_counts(device: &Device) -> Result<Vec<Figure>> {
    let counts = || device.gpu_counts().context("`--only step` counts what a GPU does, and this is a CPU");
    counts()?;
    let config = tiny_llm(2, 1, 128, LAYERS)?;
    let weights = Checkpoint::seeded(WeightType::Q4K, LAYERS);
    let model = llm_steps::load(&config, &weights, LlmKernels::FusedGraphs, KvType::Int8, device)?;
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
        let before = counts()?;
        model.greedy(&mut cache, &blocks.chunks(1).enumerate().map(sequence).collect::<Vec<_>>())?;
        let after = counts()?;
        for (name, unit, count) in [
            ("launches", "kernels", after.launches - before.launches),
            ("graphs", "replays", after.graph_replays - before.graph_replays),
            ("allocations", "allocations", after.allocations - before.allocations),
            ("back to host", "bytes a sequence", (after.bytes_to_host - before.bytes_to_host) / SEQUENCES),
        ] {
            figures.push(Figure::alone(format!("step, {kind}: {name}"), unit, count as f64));
        }
    }
    Ok(figures)
}
