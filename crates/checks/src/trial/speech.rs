//! The trial of Whisper. Each half runs without the other, so that a fault in one is not laid to both.

use super::{LAYERS, Run, encoders::Dense, fastest_s};
use crate::{flat, noise, tokens};
use anyhow::Result;
use vivad_models::{
    Loader,
    whisper::{Config, FRAMES_PER_POSITION, Sequence, Whisper},
};
use vivad_ops::{Device, LogprobOf, SamplerRow};
use vivad_scheduler::SPEECH_SLOTS;

pub(super) struct Encoder<'a>(pub &'a Config);
pub(super) struct Decoder<'a>(pub &'a Config);

impl Dense for Encoder<'_> {
    /// Every position of a full window is compared.
    fn run(&self, loader: &Loader, device: &Device) -> Result<Run<'static>> {
        let mut config = self.0.with_layers(LAYERS, 0);
        config.vocab_size = 8;
        let model = Whisper::load(&config, loader)?;
        let mel = noise(1, [config.max_source_positions * FRAMES_PER_POSITION, config.num_mel_bins], 1.0)?;
        let rows = flat(&model.encode(&[&mel])?)?.chunks(config.d_model).map(Vec::from).collect();
        let device = device.clone();
        let encode = move || model.encode(&[&mel]).and_then(|_| Ok(device.synchronize()?));
        Ok(Run { rows, has_wrong_samples: false, time: Box::new(move || Ok(vec![fastest_s(&encode)?])) })
    }
}

impl Dense for Decoder<'_> {
    /// The steps read a prompt, check draft tokens and decode a token, for one sequence and for a full batch.
    fn run(&self, loader: &Loader, device: &Device) -> Result<Run<'static>> {
        const BATCHES: [usize; 2] = [1, SPEECH_SLOTS];
        let config = self.0.with_layers(0, LAYERS);
        let model = Whisper::load(&config, loader)?;
        let mut cache = model.cache(SPEECH_SLOTS)?;
        let full = config.max_source_positions;
        let positions = |slot: usize| if slot == 0 { full } else { full.min(33 + 37 * slot) };
        for slot in 0..SPEECH_SLOTS {
            let audio = device.matrix(noise(slot as u64, [positions(slot), config.d_model], 2.0)?, config.d_model)?;
            model.store(&mut cache, &audio, &[(slot, positions(slot))])?;
        }

        let allowed = vec![0x0f0f_0f0f; config.vocab_size / 64];
        let row = SamplerRow { logprob: LogprobOf::Sampled, ..SamplerRow::greedy(&allowed) };
        let texts: Vec<_> = (0..SPEECH_SLOTS).map(|slot| tokens(slot, 18)).collect();
        let mut rows = Vec::new();
        let mut has_wrong_samples = false;
        for count in BATCHES {
            for new in [0..12, 12..17, 17..18] {
                let sequence = |slot: usize| Sequence {
                    outputs: std::slice::from_ref(&row),
                    wants_logits: true,
                    ..Sequence::new(slot, positions(slot), new.start, &texts[slot][new.clone()])
                };
                for output in model.decode(&mut cache, &(0..count).map(sequence).collect::<Vec<_>>())? {
                    let pair = output.sample.zip(row.sample(&output.logits));
                    has_wrong_samples |=
                        !pair.is_some_and(|(a, b)| a.token == b.token && (a.logprob - b.logprob).abs() < 1e-3);
                    rows.push(output.logits);
                }
            }
        }
        let step_s = move |count: usize| {
            let sequences: Vec<_> = (0..count).map(|slot| Sequence::new(slot, full, 18, &[2])).collect();
            fastest_s(|| model.decode(&mut cache, &sequences))
        };
        Ok(Run { rows, has_wrong_samples, time: Box::new(move || BATCHES.into_iter().map(step_s).collect()) })
    }
}
