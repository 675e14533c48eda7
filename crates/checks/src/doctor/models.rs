//! Tiny seeded models of each architecture, batched and cached, against candle-transformers one input at a time.

use super::{Comparison, Doctor, rows};
use crate::{baseline::Baseline, flat, noise, tokens};
use anyhow::Result;
use candle_core::{DType, Device::Cpu};
use vivad_engine::{CandleEmbedder, CandleLlm, CandleVit, CandleWhisper, Config, ModelSpec, Role, Shapes};
use vivad_models::{llm, sentence, softmax, vit, whisper};
use vivad_ops::{Arithmetic, Device, KernelPath, Target};

/// The relative error that is allowed for a whole model, on a device whose matmuls have the error `rounding`.
fn tolerance(role: Role, rounding: f64) -> f64 {
    match role {
        // candle's Whisper approximates GELU.
        Role::Speech => 4.0 * rounding + 2e-3,
        // The LLM's matmuls are quantised.
        Role::Llm => 5e-2,
        _ => 4.0 * rounding,
    }
}

pub(super) fn run(doctor: &mut Doctor) {
    for role in [Role::Speech, Role::Vision, Role::Embedding, Role::Llm] {
        doctor.check(format!("{role} model"), tolerance(role, doctor.rounding(Arithmetic::Int16)), |device| {
            against_baseline(role, KernelPath::Plain, "", device)
        });
    }
}

pub(super) fn run_fused(doctor: &mut Doctor) {
    for role in [Role::Speech, Role::Vision, Role::Embedding] {
        let paths = [("fused", KernelPath::Fused), ("as graphs", KernelPath::FusedGraphs)];
        let has_path =
            |path| doctor.device.target() == Target::Cuda && (path == KernelPath::Fused || role != Role::Embedding);
        for (name, kernels) in Vec::from_iter(paths.into_iter().filter(|path| has_path(path.1))) {
            doctor.check(
                format!("{role} model, {name}"),
                tolerance(role, doctor.rounding(Arithmetic::Int16)),
                |device| against_baseline(role, kernels, "", device),
            );
        }
        doctor.check(format!("{role} model in W8A8"), 2.0 * doctor.rounding(Arithmetic::W8a8), |device| {
            against_baseline(role, KernelPath::FusedGraphs, "precision = 'w8a8'", device)
        });
    }
}

/// `setting` is a line of the role's table in the config.
fn against_baseline(role: Role, kernels: KernelPath, setting: &str, device: &Device) -> Result<Comparison> {
    let config = Config::parse(&format!("[{role}]\nmodel = 'seeded'\n{setting}"))?;
    let mut spec = ModelSpec::read(role, &Config { synthetic: Some(Shapes::Tiny), ..config }, None)?;
    spec.set_kernels(&[kernels]);
    let baseline = |checkpoint| Baseline { files: &spec.files, checkpoint, device: &Cpu, dtype: DType::F32 };
    if let Some(model) = spec.model::<CandleWhisper>() {
        speech(&model.build(device)?, &baseline(&model.weights.checkpoint))
    } else if let Some(model) = spec.model::<CandleVit>() {
        vision(&model.build(device)?, &baseline(&model.weights.checkpoint))
    } else if let Some(model) = spec.model::<CandleEmbedder>() {
        embedding(&model.build(device)?, &baseline(&model.weights.checkpoint))
    } else if let Some(model) = spec.model::<CandleLlm>() {
        language(&model.build(device)?, &baseline(model.checkpoint()))
    } else {
        anyhow::bail!("candle-transformers has no such model")
    }
}

fn speech(model: &whisper::Whisper, baseline: &Baseline) -> Result<Comparison> {
    let bins = model.config().num_mel_bins;
    let frames = [200, 130];
    let texts = [tokens(0, 6), tokens(1, 6)];
    let mels = [noise(1, [frames[0], bins], 1.0)?, noise(2, [frames[1], bins], 1.0)?];
    let mut cache = model.cache(2)?;
    model.encode_into(&mut cache, &[(1, &mels[0]), (0, &mels[1])])?;
    let mut got = Vec::new();
    let mut expected = Vec::new();
    let mut theirs = baseline.whisper()?;
    // A prefill of two sequences of different lengths, and then one decode step for both.
    for parts in [[0..5, 0..3], [5..6, 3..4]] {
        let sequence = |i: usize| whisper::Sequence {
            wants_logits: true,
            ..whisper::Sequence::new(1 - i, frames[i] / 2, parts[i].start, &texts[i][parts[i].clone()])
        };
        got.extend(model.decode(&mut cache, &[sequence(0), sequence(1)])?.into_iter().map(|output| output.logits));
        for i in 0..2 {
            let mel = baseline.input(&mels[i], (1, frames[i], bins))?.transpose(1, 2)?.contiguous()?;
            let audio = theirs.encoder.forward(&mel, true)?;
            let hidden = theirs.decoder.forward(&baseline.ids(&texts[i])?, &audio, true)?;
            expected.push(flat(&theirs.decoder.final_linear(&hidden.narrow(1, parts[i].end - 1, 1)?)?)?);
        }
    }
    rows(got, expected)
}

fn vision(model: &vit::Vit, baseline: &Baseline) -> Result<Comparison> {
    let size = model.config().image_size;
    let theirs = baseline.vit(model.config().labels().len())?;
    let images = [noise(1, [3, size * size], 1.0)?, noise(2, [3, size * size], 1.0)?];
    let got = model.forward(&[&images[0], &images[1]])?.into_iter().map(|features| features.probabilities);
    let expected =
        images.iter().map(|image| Ok(softmax(flat(&theirs.forward(&baseline.input(image, (1, 3, size, size))?)?)?)));
    rows(got.collect(), expected.collect::<Result<_>>()?)
}

fn embedding(model: &sentence::SentenceEncoder, baseline: &Baseline) -> Result<Comparison> {
    let texts = [tokens(0, 3), tokens(1, 70)];
    let theirs = baseline.bert()?;
    let expected = texts.iter().map(|text| {
        let ids = baseline.ids(text)?;
        flat(&theirs.forward(&ids, &ids.zeros_like()?, None)?.mean(1)?)
    });
    rows(model.forward(&[&texts[0], &texts[1]])?, expected.collect::<Result<_>>()?)
}

fn language(model: &llm::Llm, baseline: &Baseline) -> Result<Comparison> {
    let texts = [tokens(0, 40), tokens(1, 40)];
    let blocks = [[5, 0, 3], [1, 4, 2]];
    let mut cache = model.cache(6)?;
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
    let mut theirs = baseline.dense_llm()?;
    rows(got, texts.iter().map(|text| flat(&theirs(text, 0)?)).collect::<Result<_>>()?)
}
