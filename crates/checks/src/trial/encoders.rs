//! The trial for Whisper, the ViT and the embedder.

use super::{LAYERS, TOLERANCE, fastest_s, is_timed, speedup};
use crate::{doctor::distance, noise, tokens};
use anyhow::Result;
use vivad_engine::Trial;
use vivad_models::{Checkpoint, Loader, sentence, vit, whisper};
use vivad_ops::{Arithmetic, Device, GreedyRow, KernelPath, WeightType};
use vivad_scheduler::{SEGMENT_S, SPEECH_SLOTS, TOKENS_PER_SECOND};

/// The results of one kernel path.
#[derive(Default)]
pub(super) struct Run {
    rows: Vec<Vec<f32>>,
    has_wrong_samples: bool,
    /// The time of each workload.
    seconds: Vec<f64>,
}

pub(super) trait Model {
    const HAS_GRAPHS: bool;

    /// Runs the model. With `is_timed`, it is also timed and checked at serving sizes, which use other kernels than
    /// small ones.
    fn run(&self, loader: &Loader, is_timed: bool) -> Result<Run>;
}

pub(super) fn run<M: Model>(
    model: &M,
    is_w8a8: bool,
    device: &Device,
    mut report: impl FnMut(Trial) -> Result<()>,
) -> Result<()> {
    let weights = Checkpoint::seeded(WeightType::F16, LAYERS);
    let arithmetic = if is_w8a8 { Arithmetic::W8a8 } else { Arithmetic::Float };
    let run = |kernels| model.run(&Loader::new(&weights, arithmetic, &device.with_kernels(kernels)), is_timed(device));
    let mut before = run(KernelPath::Plain)?;
    for kernels in [KernelPath::Fused].into_iter().chain(M::HAS_GRAPHS.then_some(KernelPath::FusedGraphs)) {
        let after = run(kernels)?;
        let is_close = |(got, expected): (&Vec<f32>, &Vec<f32>)| {
            distance(&(got.clone(), expected.clone(), expected.len())).is_ok_and(|error| error <= TOLERANCE)
        };
        let is_right = !after.has_wrong_samples
            && after.rows.len() == before.rows.len()
            && after.rows.iter().zip(&before.rows).all(is_close);
        report(Trial { is_right, speedup: speedup(&before.seconds, &after.seconds) })?;
        if !is_right {
            break;
        }
        before = after;
    }
    Ok(())
}

impl Model for whisper::Config {
    const HAS_GRAPHS: bool = true;

    /// A workload encodes a window and decodes an average segment's tokens, alone or in a full batch.
    fn run(&self, loader: &Loader, is_timed: bool) -> Result<Run> {
        let model = whisper::Whisper::load(&self.with_layers(LAYERS), loader)?;
        let positions = if is_timed { self.max_source_positions } else { 70 };
        let batches = [1, if is_timed { SPEECH_SLOTS } else { 2 }];
        let mut cache = model.cache(batches[1])?;
        let mel = noise(1, [positions * whisper::FRAMES_PER_POSITION, self.num_mel_bins], 1.0)?;
        (0..batches[1]).try_for_each(|slot| model.encode_into(&mut cache, &[(slot, &mel)]))?;

        let allowed = vec![0x0f0f_0f0f; self.vocab_size / 64];
        let row = GreedyRow { allowed: Some(&allowed), probe: None };
        let mut run = Run::default();
        for count in batches {
            let texts: Vec<_> = (0..count).map(|slot| tokens(slot, 6)).collect();
            for new in [0..5, 5..6] {
                let sequence = |slot: usize| whisper::Sequence {
                    outputs: std::slice::from_ref(&row),
                    wants_logits: true,
                    ..whisper::Sequence::new(slot, positions, new.start, &texts[slot][new.clone()])
                };
                for output in model.decode(&mut cache, &(0..count).map(sequence).collect::<Vec<_>>())? {
                    let pair = output.greedy.zip(row.sample(output.logits.clone()));
                    run.has_wrong_samples |=
                        !pair.is_some_and(|(a, b)| a.token == b.token && (a.logprob - b.logprob).abs() < 1e-3);
                    run.rows.push(output.logits);
                }
            }
        }
        if is_timed {
            let window_s = fastest_s(|| model.encode_into(&mut cache, &[(0, &mel)]))?;
            for count in batches {
                let sequences: Vec<_> =
                    (0..count).map(|slot| whisper::Sequence::new(slot, positions, 6, &[2])).collect();
                let step_s = fastest_s(|| model.decode(&mut cache, &sequences))?;
                let encoding_s = (count * self.encoder_layers) as f64 * window_s;
                let decoding_s = SEGMENT_S * TOKENS_PER_SECOND * self.decoder_layers as f64 * step_s;
                run.seconds.push((encoding_s + decoding_s) / LAYERS as f64);
            }
        }
        Ok(run)
    }
}

impl Model for vit::Config {
    const HAS_GRAPHS: bool = true;

    fn run(&self, loader: &Loader, is_timed: bool) -> Result<Run> {
        let model = vit::Vit::load(&self.with_layers(LAYERS), loader)?;
        let batches: &[u64] = if is_timed { &[1, 4, 8] } else { &[2] };
        let mut run = Run::default();
        for &count in batches {
            let images =
                (0..count).map(|seed| noise(seed, [3, self.image_size.pow(2)], 1.0)).collect::<Result<Vec<_>>>()?;
            let images: Vec<_> = images.iter().map(Vec::as_slice).collect();
            let features = model.forward(&images)?.into_iter();
            run.rows.extend(features.flat_map(|one| [one.embedding, one.probabilities]).filter(|row| !row.is_empty()));
            run.seconds.extend(is_timed.then(|| fastest_s(|| model.forward(&images))).transpose()?);
        }
        Ok(run)
    }
}

impl Model for sentence::Config {
    const HAS_GRAPHS: bool = false;

    fn run(&self, loader: &Loader, is_timed: bool) -> Result<Run> {
        let model = sentence::SentenceEncoder::load(&self.with_layers(LAYERS), sentence::Pooling::Mean, loader)?;
        let mut run = Run::default();
        for count in [1, if is_timed { 64 } else { 4 }] {
            let texts: Vec<_> = (0..count)
                .map(|seed| {
                    tokens(seed, self.max_tokens().min(24))
                        .into_iter()
                        .map(|token| token % self.vocab_size as u32)
                        .collect::<Vec<_>>()
                })
                .collect();
            let texts: Vec<_> = texts.iter().map(Vec::as_slice).collect();
            run.rows.extend(model.forward(&texts)?);
            run.seconds.extend(is_timed.then(|| fastest_s(|| model.forward(&texts))).transpose()?);
        }
        Ok(run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use vivad_engine::{Architecture, Config, ModelSpec, Role, Shapes};

    #[test]
    fn every_workload_can_be_timed() {
        let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
        let weights = Checkpoint::seeded(WeightType::F16, LAYERS);
        let loader = Loader::new(&weights, Arithmetic::Float, &Device::cpu());
        for role in [Role::Speech, Role::Vision, Role::Embedding] {
            let run = match ModelSpec::read(role, &config, None).unwrap().architecture {
                Architecture::Speech(model) => model.run(&loader, true),
                Architecture::Vision(model) => model.run(&loader, true),
                Architecture::Embedding(model, _) => model.run(&loader, true),
                _ => unreachable!(),
            };
            let Run { rows, has_wrong_samples, seconds } = run.unwrap();
            assert!(
                rows.len() > 8 && !has_wrong_samples && seconds.len() >= 2 && seconds.iter().all(|&time| time > 0.0)
            );
        }
    }
}
