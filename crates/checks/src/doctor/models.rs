//! Tiny seeded models of each architecture, batched and cached, against candle-transformers one input at a time.

use super::{Comparison, Doctor, rows};
use crate::{flat, noise, stock::Stock, tokens};
use anyhow::Result;
use candle_core::{DType, Device::Cpu};
use vivad_engine::{Architecture, Blueprint, Config, Role, Shapes};
use vivad_models::{llm, sentence, softmax, vit, whisper};
use vivad_ops::Arithmetic;

pub(super) fn run(doctor: &mut Doctor) {
    let rounding = 4.0 * doctor.rounding(Arithmetic::Rounded);
    // candle's Whisper approximates GELU, and the LLM's products are quantised.
    for (role, tolerance) in Role::ALL.into_iter().zip([rounding + 2e-3, rounding, rounding, 5e-2]) {
        doctor.check(format!("{role} model"), tolerance, |device| {
            let blueprint =
                Blueprint::read(role, &Config { synthetic: Some(Shapes::Tiny), ..Config::default() }, None)?;
            let (loader, stock) = (
                blueprint.loader(device)?,
                Stock { blueprint: &blueprint, checkpoint: blueprint.checkpoint()?, device: &Cpu, dtype: DType::F32 },
            );
            match &blueprint.architecture {
                Architecture::Speech(config) => speech(&whisper::Whisper::load(config, &loader)?, &stock),
                Architecture::Vision(config) => vision(&vit::Vit::load(config, &loader)?, &stock),
                Architecture::Embedding(config, pooling) => {
                    embedding(&sentence::SentenceEncoder::load(config, *pooling, &loader)?, &stock)
                }
                Architecture::Llm(config) => language(&llm::Llm::load(config, blueprint.llm_options, &loader)?, &stock),
                Architecture::Ggml(_) => anyhow::bail!("seeded models are candle's"),
            }
        });
    }
}

fn speech(model: &whisper::Whisper, stock: &Stock) -> Result<Comparison> {
    let (bins, frames, text) = (model.config().num_mel_bins, [200, 130], [tokens(0, 6), tokens(1, 6)]);
    let mels = [noise(1, [frames[0], bins], 1.0)?, noise(2, [frames[1], bins], 1.0)?];
    let mut cache = model.cache(2)?;
    model.encode_into(&mut cache, &[(1, &mels[0]), (0, &mels[1])])?;
    let mut decode = |past, end| {
        let sequence = |i: usize| whisper::Sequence {
            slot: 1 - i,
            positions: frames[i] / 2,
            past,
            tokens: &text[i][past..end],
            guesses: 0,
        };
        model.decode(&mut cache, &[sequence(0), sequence(1)])
    };
    let (got, mut theirs) = (decode(0, 5).and_then(|_| decode(5, 6))?, stock.whisper()?);
    let expected = (0..2).map(|i| {
        let audio = theirs
            .encoder
            .forward(&stock.input(&mels[i], (1, frames[i], bins))?.transpose(1, 2)?.contiguous()?, true)?;
        let hidden = theirs.decoder.forward(&stock.ids(&text[i])?, &audio, true)?;
        flat(&theirs.decoder.final_linear(&hidden.narrow(1, 5, 1)?)?)
    });
    rows(got, expected.collect::<Result<_>>()?)
}

fn vision(model: &vit::Vit, stock: &Stock) -> Result<Comparison> {
    let (size, theirs) = (model.config().image_size, stock.vit(model.config().labels().len())?);
    let images = [noise(1, [3, size * size], 1.0)?, noise(2, [3, size * size], 1.0)?];
    let got = model.forward(&[&images[0], &images[1]])?.into_iter().map(|features| features.probabilities);
    let expected =
        images.iter().map(|image| Ok(softmax(flat(&theirs.forward(&stock.input(image, (1, 3, size, size))?)?)?)));
    rows(got.collect(), expected.collect::<Result<_>>()?)
}

fn embedding(model: &sentence::SentenceEncoder, stock: &Stock) -> Result<Comparison> {
    let (texts, theirs) = ([tokens(0, 3), tokens(1, 70)], stock.bert()?);
    let expected = texts.iter().map(|text| {
        let ids = stock.ids(text)?;
        flat(&theirs.forward(&ids, &ids.zeros_like()?, None)?.mean(1)?)
    });
    rows(model.forward(&[&texts[0], &texts[1]])?, expected.collect::<Result<_>>()?)
}

fn language(model: &llm::Llm, stock: &Stock) -> Result<Comparison> {
    let (texts, blocks, mut cache) = ([tokens(0, 40), tokens(1, 40)], [[5, 0, 3], [1, 4, 2]], model.cache(6)?);
    let mut got = Vec::new();
    for (past, end) in [(0, 21), (21, 39), (39, 40)] {
        let sequence = |i: usize| llm::Sequence {
            tokens: &texts[i][past..end],
            past,
            blocks: &blocks[i],
            adapter: None,
            outputs: if end == 40 { &[0] } else { &[] },
        };
        got = model.logits(&mut cache, &[sequence(0), sequence(1)])?;
    }
    let mut theirs = stock.dense_llm()?;
    rows(got, texts.iter().map(|text| flat(&theirs(text, 0)?)).collect::<Result<_>>()?)
}
