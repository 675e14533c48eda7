//! Whisper on candle, which is encoded in one step and then decoded a step at a time.

use super::{
    front::{Abilities, Speech},
    whisper::{Decoding, Tokens, WindowCall},
};
use crate::{
    Loaded, Part, Setup, Subject,
    kernels::misaligned,
    model::{Model, provenance},
};
use anyhow::Result;
use std::sync::Arc;
use vivad_config::{Config, ModelEngine, ModelTable};
use vivad_media::{FRAME_SAMPLES, LogMel, SAMPLE_RATE};
use vivad_models::whisper::{self, Cache, FRAMES_PER_POSITION, Sequence, Whisper};
use vivad_ops::{Device, KernelPath, Target};
use vivad_runtime::{Calibration, Footprint, Job, Provenance, Runner, ensure_finite, tasks};
use vivad_scheduler::{Batch, JobId, MAX_WINDOWS, SPEECH_SLOTS, Scheduler, SpeechSlot, Step};
use vivad_store::{Files, Weights};

const POSITIONS_A_SECOND: usize = 50;

pub struct CandleWhisper {
    pub config: whisper::Config,
    pub weights: Weights,
    /// The paths of the encoder and of the decoder.
    kernels: [KernelPath; 2],
}

impl CandleWhisper {
    pub(super) fn read(files: &Files, table: ModelTable) -> Result<Self> {
        let config =
            files.config(&["whisper"], &["generation_config.json", "tokenizer.json"], ModelEngine::WhisperCpp)?;
        Ok(Self { config, weights: Weights::open(files, table.precision)?, kernels: [KernelPath::Plain; 2] })
    }

    pub fn build(&self, device: &Device) -> Result<Whisper> {
        let [encoder, decoder] = self.kernels.map(|path| self.weights.loader(device, path));
        Whisper::load_apart(&self.config, &encoder, &decoder)
    }
}

impl Model for CandleWhisper {
    fn provenance(&self, target: Target) -> Provenance {
        let mut names = Vec::from(self.kernels.map(|path| self.weights.arithmetic(target, path).name(target)));
        names.dedup();
        provenance(ModelEngine::Candle, names.join("+"))
    }

    fn footprint(&self, _: &Config, target: Target) -> Result<Footprint> {
        let [encoder, decoder] = self.kernels.map(|path| self.weights.measuring(target, path));
        Whisper::load_apart(&self.config, &encoder, &decoder)?;
        Ok(Footprint {
            parts: vec![
                ("weights", encoder.bytes() + decoder.bytes()),
                ("slots", SPEECH_SLOTS * self.config.slot_bytes(target)),
            ],
            shared_workspace: self.config.workspace_bytes(MAX_WINDOWS, target),
            ..Footprint::default()
        })
    }

    fn parts(&self) -> Result<Vec<Part>> {
        let obstacle = misaligned(&self.config.matmul_depths());
        let is_w8a8 = self.weights.precision.is_eight_bit();
        Ok(vec![
            Part::new("encoder", Subject::SpeechEncoder { model: self.config.clone(), is_w8a8 }, false, obstacle),
            Part::new("decoder", Subject::SpeechDecoder { model: self.config.clone(), is_w8a8 }, true, obstacle),
        ])
    }

    fn set_kernels(&mut self, paths: &[KernelPath]) {
        self.kernels = [paths[0], paths[paths.len() - 1]];
    }

    fn load(&self, files: &Files, provenance: Provenance, Setup { inbox, .. }: Setup) -> Result<Loaded> {
        let tokens = Arc::new(Tokens::read(files, &self.config)?);
        let mel = LogMel::new(self.config.num_mel_bins);
        let abilities = Abilities {
            features: Box::new(move |samples, window_s| mel.compute(samples, window_s * SAMPLE_RATE / FRAME_SAMPLES)),
            takes_draft_tokens: true,
            has_word_times: !tokens.alignment_heads.is_empty(),
            has_timestamps: tokens.first_time.is_some(),
            no_keywords: None,
        };
        let front = Speech::new(tokens.clone(), abilities, provenance, inbox)?;
        let model = self.build(&front.inbox.runtime.device)?;
        let runner = Box::new(move || -> Result<Box<dyn Runner>> {
            Ok(Box::new(WhisperRunner {
                cache: model.cache(SPEECH_SLOTS)?,
                model,
                tokens,
                decodings: Default::default(),
            }))
        });
        Ok(Loaded { front, runner })
    }
}

struct WhisperRunner {
    model: Whisper,
    cache: Cache,
    tokens: Arc<Tokens>,
    /// The text so far of the audio in each slot of the cache.
    decodings: [Option<Decoding>; SPEECH_SLOTS],
}

impl WhisperRunner {
    fn encode_silence(&mut self, windows: usize, positions: usize) -> Result<()> {
        let mel = vec![0.0; positions * FRAMES_PER_POSITION * self.model.config().num_mel_bins];
        self.model.encode_into(&mut self.cache, &(0..windows).map(|slot| (slot, &mel[..])).collect::<Vec<_>>())
    }

    fn encode(&mut self, slots: &[SpeechSlot], calls: Vec<&mut WindowCall>) -> Result<()> {
        let windows = slots.iter().zip(&calls).map(|(taken, call)| (taken.slot, &call.input.0[..]));
        self.model.encode_into(&mut self.cache, &windows.collect::<Vec<_>>())?;
        for (taken, call) in slots.iter().zip(calls) {
            let (mel, options) = &mut call.input;
            *mel = Vec::new();
            self.decodings[taken.slot] = Some(Decoding::new(self.tokens.clone(), options.clone()));
        }
        Ok(())
    }

    fn decode(&mut self, slots: &[SpeechSlot], calls: Vec<&mut WindowCall>) -> Result<()> {
        let mut batch = Vec::new();
        for (slot, decoding) in self.decodings.iter_mut().enumerate() {
            if let Some(decoding) = decoding
                && !decoding.is_over()
                && slots.iter().any(|taken| taken.slot == slot)
            {
                batch.push((slot, decoding));
            }
        }
        Decoding::step(&self.model, &mut self.cache, batch)?;
        for (taken, call) in slots.iter().zip(calls) {
            if let Some(decoding) = self.decodings[taken.slot].take_if(|decoding| decoding.is_over()) {
                call.answer(decoding.is_finite, decoding.written);
            }
        }
        Ok(())
    }
}

impl Runner for WhisperRunner {
    fn warm_up(&mut self) -> Result<()> {
        self.encode_silence(MAX_WINDOWS, self.model.config().max_source_positions)
    }

    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()> {
        let [few, many] = calibration.sizes([1, 3], [10, 30]);
        let mut encode =
            calibration.line([few, many], |seconds| self.encode_silence(1, seconds * POSITIONS_A_SECOND))?;
        let config = self.model.config();
        // Attention's share of the arithmetic grows with the window, by this much for each second of it.
        let growth = POSITIONS_A_SECOND as f64 / (6 * config.d_model) as f64;
        encode.unit_ms /= 1.0 + growth * (few + many) as f64;
        encode.pair_ms = encode.unit_ms * growth;
        scheduler.costs.speech_encode = encode;

        let sequence = |slot| Sequence::new(slot, config.max_source_positions, 0, &[0]);
        scheduler.costs.speech_decode = calibration.line(calibration.sizes([1, 3], [1, 8]), |count| {
            self.model.decode(&mut self.cache, &(0..count).map(sequence).collect::<Vec<_>>())
        })?;
        Ok(())
    }

    fn check(&mut self, _: &mut Scheduler) -> Result<()> {
        self.encode_silence(1, POSITIONS_A_SECOND)?;
        let outputs = self.model.decode(&mut self.cache, &[Sequence::new(0, POSITIONS_A_SECOND, 0, &[0])])?;
        ensure_finite(outputs.iter().all(|output| output.sample.is_some()))
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        let window_s = job.task::<WindowCall>().input.1.window_s;
        scheduler.add_speech(id, job.priority, window_s);
    }

    fn step(&mut self, step: &mut Step, jobs: &mut [Job], _: &Scheduler) -> Result<()> {
        match &step.batch {
            Batch::Encode(slots) => self.encode(slots, tasks(jobs)),
            Batch::Decode(slots) => self.decode(slots, tasks(jobs)),
            _ => anyhow::bail!("the step is not Whisper's"),
        }
    }
}
