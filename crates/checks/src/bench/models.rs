//! Forward passes, with candle-transformers as the baseline, on the same weights and device.

use super::{Figure, engines::other_engine, fastest, sentences};
use crate::{baseline::Baseline, flat, noise, seeded_adapter, tokens};
use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use std::time::Instant;
use vivad_engine::{CandleEmbedder, CandleLlm, CandleVit, CandleWhisper, ModelSpec};
use vivad_models::{llm, sentence, vit, whisper};
use vivad_ops::{BLOCK_TOKENS, Device, Lora};

const BASELINE: &str = "stock candle";

/// Only a model on candle has the baseline beside it.
pub fn forward_passes(spec: &ModelSpec, device: &Device) -> Result<Vec<Figure>> {
    let baseline =
        |checkpoint| Baseline { files: &spec.files, checkpoint, device: device.candle(), dtype: device.dtype() };
    if let Some(model) = spec.model::<CandleWhisper>() {
        // candle's Whisper has its positions and its mask in f32 only.
        speech(&model.build(device)?, &Baseline { dtype: DType::F32, ..baseline(&model.weights.checkpoint) }, device)
    } else if let Some(model) = spec.model::<CandleVit>() {
        vision(&model.build(device)?, &baseline(&model.weights.checkpoint), device)
    } else if let Some(model) = spec.model::<CandleEmbedder>() {
        embedding(&model.build(device)?, &baseline(&model.weights.checkpoint), device)
    } else if let Some(model) = spec.model::<CandleLlm>() {
        language(model.build(device)?, &model.config, &baseline(model.checkpoint()), device)
    } else {
        other_engine(spec, device)
    }
}

fn milliseconds(seconds: f64) -> f64 {
    seconds * 1000.0
}

fn speech(model: &whisper::Whisper, baseline: &Baseline, device: &Device) -> Result<Vec<Figure>> {
    const SPEECH_S: f64 = 10.0;
    let bins = model.config().num_mel_bins;
    let positions = model.config().max_source_positions;
    let text = tokens(0, 50);
    let mel = noise(1, [2 * positions, bins], 1.0)?;
    let mut cache = model.cache(1)?;
    let encoder = fastest(|| device.run(|| flat(&model.encode(&[&mel])?.get(0)?)))?;
    let whole = fastest(|| {
        device.run(|| {
            model.encode_into(&mut cache, &[(0, &mel)])?;
            let sequence = |past| whisper::Sequence::new(0, positions, past, &text[past..=past]);
            (0..text.len()).try_for_each(|past| model.decode(&mut cache, &[sequence(past)]).map(drop))
        })
    })?;
    let mut theirs = baseline.whisper()?;
    let input = baseline.input(&mel, (1, bins, 2 * positions))?;
    let mut audio = input.clone();
    let their_encoder = fastest(|| {
        audio = theirs.encoder.forward(&input, true)?;
        flat(&audio.narrow(1, 0, 1)?)
    })?;
    let their_decoder = fastest(|| {
        (0..text.len()).try_for_each(|past| {
            let hidden = theirs.decoder.forward(&baseline.ids(&text[..=past])?, &audio, past == 0)?;
            flat(&theirs.decoder.final_linear(&hidden.narrow(1, past, 1)?)?).map(drop)
        })
    });
    let their_whole = (BASELINE, their_decoder.map(|decoder| their_encoder + decoder));
    Ok(vec![
        Figure::new("speech: encoder, 30 s window", "ms", encoder, (BASELINE, Ok(their_encoder)), milliseconds),
        Figure::new("speech: 10 s, 50 tokens", "real-time factor", whole, their_whole, |seconds| seconds / SPEECH_S),
    ])
}

fn vision(model: &vit::Vit, baseline: &Baseline, device: &Device) -> Result<Vec<Figure>> {
    let size = model.config().image_size;
    let theirs = baseline.vit(model.config().labels().len())?;
    let image = noise(1, [3, size * size], 1.0)?;
    let batch = |count: usize| {
        let ours = fastest(|| device.run(|| model.forward(&vec![&image[..]; count])))?;
        let their_s =
            fastest(|| flat(&theirs.forward(&baseline.input(&image.repeat(count), (count, 3, size, size))?)?));
        Ok(Figure::new(&format!("vision: batch of {count}"), "ms a crop", ours, (BASELINE, their_s), |seconds| {
            milliseconds(seconds) / count as f64
        }))
    };
    [1, 8].into_iter().map(batch).collect()
}

fn embedding(model: &sentence::SentenceEncoder, baseline: &Baseline, device: &Device) -> Result<Vec<Figure>> {
    let texts = sentences();
    let ours = fastest(|| device.run(|| model.forward(&texts.iter().map(Vec::as_slice).collect::<Vec<_>>())))?;
    let padded = texts.iter().flat_map(|text| (0..48).map(|at| text.get(at).copied().unwrap_or(0)));
    let ids = Tensor::from_iter(padded, baseline.device)?.reshape((texts.len(), ()))?;
    let their_s = baseline
        .bert()
        .and_then(|theirs| fastest(|| flat(&theirs.forward(&ids, &ids.zeros_like()?, Some(&ids.ne(0u32)?))?.mean(1)?)));
    Ok(vec![Figure::new("embedding: 64 of 8 to 48 tokens", "sentences/s", ours, (BASELINE, their_s), |seconds| {
        64.0 / seconds
    })])
}

fn language(model: llm::Llm, config: &llm::Config, baseline: &Baseline, device: &Device) -> Result<Vec<Figure>> {
    const PROMPT: usize = 128;
    const REPLY: usize = 16;
    let text = tokens(0, PROMPT + REPLY);
    let blocks: Vec<_> = (0..((PROMPT + REPLY) / BLOCK_TOKENS) as u32).collect();
    let time = |forward: &mut dyn FnMut(&[u32], usize) -> Result<()>| {
        let mut best = [f64::INFINITY; 2];
        fastest(|| {
            let start = Instant::now();
            forward(&text[..PROMPT], 0)?;
            let prefill = start.elapsed().as_secs_f64();
            (PROMPT..text.len()).try_for_each(|past| forward(&text[past..=past], past))?;
            best = [best[0].min(prefill), best[1].min(start.elapsed().as_secs_f64() - prefill)];
            Ok(())
        })
        .map(|_| best)
    };
    let mut cache = model.cache(blocks.len())?;
    let ours = time(&mut |tokens, past| {
        device.run(|| {
            model
                .greedy(
                    &mut cache,
                    &[llm::Sequence { tokens, past, blocks: &blocks, adapter: None, outputs: &[tokens.len() - 1] }],
                )
                .map(drop)
        })
    })?;
    drop((model, cache));
    let quantised =
        baseline.checkpoint.dtype("model.embed_tokens.weight", [config.vocabulary, config.hidden_size])?.block_size()
            > 1;
    let mut theirs = if quantised { baseline.quantised_qwen3(config) } else { baseline.dense_llm() }?;
    let their_s = time(&mut |tokens, past| flat(&theirs(tokens, past)?).map(drop))?;
    Ok(vec![
        Figure::new("llm: prefill of 128", "tokens/s", ours[0], (BASELINE, Ok(their_s[0])), |seconds| {
            PROMPT as f64 / seconds
        }),
        Figure::new("llm: decode", "tokens/s", ours[1], (BASELINE, Ok(their_s[1])), |seconds| REPLY as f64 / seconds),
    ])
}

/// Decode steps over three adapters of rank 16 on all seven projections.
pub fn adapters(spec: &ModelSpec, device: &Device) -> Result<Vec<Figure>> {
    const RANK: usize = 16;
    const SEQUENCE_BLOCKS: usize = 8;
    let spec = spec.model::<CandleLlm>().context("only a language model takes adapters")?;
    let config = &spec.config;
    let model = spec.build_with(llm::Options { max_lora_rank: RANK, ..spec.options }, device)?;
    let adapters = (0..3).map(|seed| seeded_adapter(seed, RANK, config, device)).collect::<Result<Vec<_>>>()?;
    let blocks: Vec<_> = (0..32 * SEQUENCE_BLOCKS as u32).collect();
    let mut cache = model.cache(blocks.len())?;
    let mut step = |count: usize, adapters: &[Lora]| {
        let sequence = |(index, blocks)| {
            let adapter = adapters.get(index % 3usize);
            llm::Sequence { tokens: &[2], past: SEQUENCE_BLOCKS * BLOCK_TOKENS - 1, blocks, adapter, outputs: &[0] }
        };
        let sequences: Vec<_> = blocks.chunks(SEQUENCE_BLOCKS).take(count).enumerate().map(sequence).collect();
        fastest(|| device.run(|| model.greedy(&mut cache, &sequences)))
    };
    let figure = |count| {
        let base = ("no adapter", step(count, &[]));
        let name = format!("llm: {count} sequences, 3 adapters");
        Ok(Figure::new(&name, "ms a step", step(count, &adapters)?, base, milliseconds))
    };
    [8, 32].into_iter().map(figure).collect()
}
