//! Times a small and a large step of each kind, which also warms the device up.

use anyhow::Result;
use std::time::Instant;
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};
use vivad_ops::{BLOCK_TOKENS, Target};
use vivad_scheduler::{Cost, FULL_WINDOW_S, Load, SEGMENT_S, TOKENS_PER_SECOND};

/// A CPU gets the smaller sizes, so that it starts in seconds.
fn sizes(target: Target, cpu: [usize; 2], cuda: [usize; 2]) -> [usize; 2] {
    if target == Target::Cpu { cpu } else { cuda }
}

/// A GPU's first run of a shape loads kernels and grows buffers, so it gets more than one.
fn time<T>(target: Target, mut step: impl FnMut() -> Result<T>) -> Result<f64> {
    (0..if target == Target::Cpu { 1 } else { 3 }).try_fold(f64::INFINITY, |best, _| {
        let start = Instant::now();
        step()?;
        Ok(best.min(start.elapsed().as_secs_f64() * 1000.0))
    })
}

fn line<T>(target: Target, [few, many]: [usize; 2], mut step: impl FnMut(usize) -> Result<T>) -> Result<Cost> {
    step(few)?;
    let (long, short) = (time(target, || step(many))?, time(target, || step(few))?);
    let average = long / many as f64;
    let unit_ms = ((long - short) / (many - few) as f64).clamp(average / 10.0, average);
    Ok(Cost { fixed_ms: long - unit_ms * many as f64, unit_ms, pair_ms: 0.0 })
}

pub fn speech(model: &whisper::Whisper, cache: &mut whisper::Cache, target: Target) -> Result<(Cost, Cost)> {
    const POSITIONS_A_SECOND: usize = 50;
    let config = model.config();
    let second = POSITIONS_A_SECOND * whisper::FRAMES_PER_POSITION * config.num_mel_bins;
    let [few, many] = sizes(target, [1, 3], [10, 30]);
    let mut listen = line(target, [few, many], |seconds| model.listen(cache, &[(0, &vec![0.0; seconds * second])]))?;
    // Attention's share of the arithmetic grows with the window, by this much for each second of it.
    let growth = POSITIONS_A_SECOND as f64 / (6 * config.d_model) as f64;
    listen.unit_ms /= 1.0 + growth * (few + many) as f64;
    listen.pair_ms = listen.unit_ms * growth;

    let sequence =
        |slot| whisper::Sequence { slot, positions: config.max_source_positions, past: 0, tokens: &[0], guesses: 0 };
    let spell = line(target, sizes(target, [1, 3], [1, 8]), |count| {
        model.decode(cache, &(0..count).map(sequence).collect::<Vec<_>>())
    })?;
    Ok((listen, spell))
}

/// A window's cost includes an average segment's tokens, one by one. Admission and step sizes then count them.
pub fn whole_speech(model: &mut dyn Transcriber, target: Target) -> Result<Cost> {
    let window_ms = time(target, || model.listen(&[0.0; vivad_media::SAMPLE_RATE]))?;
    model.spell(0, 0)?;
    let token_ms = time(target, || (1..=4).try_for_each(|past| model.spell(0, past).map(drop)))? / 4.0;
    Ok(Cost {
        unit_ms: (window_ms + SEGMENT_S * TOKENS_PER_SECOND * token_ms) / FULL_WINDOW_S as f64,
        ..Cost::default()
    })
}

pub fn vision(model: &mut dyn ImageEncoder, target: Target) -> Result<Cost> {
    let image = vec![0.0; 3 * model.config().image_size.pow(2)];
    line(target, sizes(target, [1, 2], [1, 16]), |count| model.encode(&vec![&image[..]; count]))
}

pub fn embedding(model: &mut dyn TextEncoder, target: Target) -> Result<Cost> {
    line(target, sizes(target, [16, 128], [64, 2048]), |tokens| model.encode(&vec![&[0; 16][..]; tokens / 16]))
}

/// The costs of decoding and of prefill. No generation holds a block yet.
pub fn llm(model: &llm::Llm, cache: &mut llm::Cache, blocks: usize, target: Target) -> Result<(Cost, Cost)> {
    const PAST: usize = 1024;
    let table: Vec<_> = (0..blocks as u32).cycle().take(2 * PAST / BLOCK_TOKENS).collect();
    let mut step = |sequences: usize, tokens: usize, past: usize| {
        let sequence =
            llm::Sequence { tokens: &vec![0; tokens], past, blocks: &table, adapter: None, wants_logits: true };
        model.forward(cache, &vec![sequence; sequences])
    };
    let ([few, many], sequences) = (sizes(target, [8, 32], [32, 256]), sizes(target, [1, 4], [1, 8]));
    let mut decode = line(target, sequences, |count| step(count, 1, 0))?;
    let mut prefill = line(target, [few, many], |tokens| step(1, tokens, 0))?;
    for (cost, sequences, tokens) in [(&mut decode, sequences[1], 1), (&mut prefill, 1, many)] {
        let extra = time(target, || step(sequences, tokens, PAST))? - cost.of(Load::units(sequences * tokens));
        cost.pair_ms = extra.max(0.0) / (sequences * tokens * PAST) as f64;
    }
    Ok((decode, prefill))
}
