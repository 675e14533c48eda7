//! Whisper on whisper.cpp, which cannot be stepped, and so transcribes a whole window within the encode step.

use super::{
    front::{Abilities, Speech},
    whisper::{Times, Tokens, WindowCall, Written, cut_loop},
};
use crate::{
    Loaded, Setup,
    model::{Model, provenance},
};
use anyhow::{Context, Result};
use std::sync::Arc;
use vivad_config::{Config, ModelEngine, ModelTable, Role};
use vivad_media::SAMPLE_RATE;
use vivad_models::engines::{self, Ggml, Source, Transcriber};
use vivad_ops::{Device, Target, map_file};
use vivad_runtime::{Calibration, Footprint, Job, Provenance, Runner, ensure_finite, is_finite, tasks};
use vivad_scheduler::{Cost, FULL_WINDOW_S, JobId, SEGMENT_S, Scheduler, Step, TOKENS_PER_SECOND};
use vivad_store::{ExternalFile, Files};

pub struct WhisperCpp {
    header: Ggml,
    file: ExternalFile,
}

impl WhisperCpp {
    pub(super) fn read(files: &Files, table: ModelTable) -> Result<Self> {
        let file = ExternalFile::ggml(Role::Speech, files, table.file)?;
        let header = Ggml::read(map_file(&file.path)?).with_context(|| file.path.display().to_string())?;
        Ok(Self { header, file })
    }

    pub fn build(&self, device: &Device) -> Result<Box<dyn Transcriber>> {
        Source::File(&self.file.path).whisper_cpp(&self.header, device)
    }
}

impl Model for WhisperCpp {
    fn provenance(&self, _: Target) -> Provenance {
        provenance(ModelEngine::WhisperCpp, self.header.precision)
    }

    fn footprint(&self, _: &Config, target: Target) -> Result<Footprint> {
        let parts = vec![("weights", self.file.weight_bytes(target)), ("own workspace", self.header.workspace_bytes())];
        Ok(Footprint { parts, ..Footprint::default() })
    }

    fn load(&self, _: &Files, provenance: Provenance, Setup { inbox, .. }: Setup) -> Result<Loaded> {
        let tokens = Arc::new(Tokens::of_ggml(&self.header)?);
        let abilities = Abilities {
            // It computes its own log-mel frames.
            features: Box::new(|samples, _| samples.into()),
            takes_draft_tokens: false,
            has_word_times: true,
            has_timestamps: false,
            no_keywords: Some("`keywords` need the candle engine; with whisper.cpp, use `prompt`"),
        };
        let front = Speech::new(tokens.clone(), abilities, provenance, inbox)?;
        let runner = WhisperCppRunner { model: self.build(&front.inbox.runtime.device)?, tokens };
        Ok(Loaded { front, runner: Box::new(|| Ok(Box::new(runner))) })
    }
}

struct WhisperCppRunner {
    model: Box<dyn Transcriber>,
    tokens: Arc<Tokens>,
}

impl Runner for WhisperCppRunner {
    /// A window's cost includes decoding an average segment, so that admission and step sizes count that too.
    fn calibrate(&mut self, calibration: Calibration, scheduler: &mut Scheduler) -> Result<()> {
        let window_ms = calibration.time(|| self.model.encode(&[0.0; SAMPLE_RATE]))?;
        self.model.decode(0, 0)?;
        let token_ms = calibration.time(|| (1..=4).try_for_each(|past| self.model.decode(0, past).map(drop)))? / 4.0;
        let unit_ms = (window_ms + SEGMENT_S * TOKENS_PER_SECOND * token_ms) / FULL_WINDOW_S as f64;
        scheduler.costs.speech_encode = Cost { unit_ms, ..Cost::default() };
        Ok(())
    }

    /// Decodes one token, against the audio that was encoded last.
    fn check(&mut self, _: &mut Scheduler) -> Result<()> {
        ensure_finite(is_finite(&self.model.decode(0, 0)?))
    }

    fn enqueue(&mut self, id: JobId, job: &mut Job, scheduler: &mut Scheduler) {
        let window_s = job.task::<WindowCall>().input.1.window_s;
        scheduler.add_speech(id, job.priority, window_s);
    }

    fn step(&mut self, _: &mut Step, jobs: &mut [Job], _: &Scheduler) -> Result<()> {
        let first_language = self.tokens.start + 1;
        // A model without languages knows only the first, which is English.
        let only_language = self.tokens.languages.is_empty().then_some(0);
        for call in tasks::<WindowCall>(jobs).into_iter().filter(|call| !call.is_answered()) {
            let (samples, options) = &call.input;
            let language = options.language.map(|token| token - first_language).or(only_language);
            let speech = engines::Speech { samples, positions: options.positions(), language, prompt: &options.prompt };
            let mut heard = self.model.transcribe(speech)?;
            let written = Written {
                looped: cut_loop(&mut heard.tokens, options.audio_s, heard.is_truncated),
                language: Some(first_language + heard.language),
                text: heard.tokens,
                logprobs: heard.logprobs,
                times: options.aligns.then_some(Times::Starts(heard.starts)),
                ..Written::default()
            };
            call.answer(is_finite(&written.logprobs), written);
        }
        Ok(())
    }

    fn starts_threads(&self) -> bool {
        true
    }
}
