//! Runs each kind of step on its model.

use super::{KvBudget, Task, calibrate::Calibration, jobs::Output, self_check, thread::Entry, warm_up};
use crate::{Role, whisper::Decoding};
use anyhow::{Context, Result};
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};
use vivad_ops::Device;
use vivad_scheduler::{Batch, Chunk, Generation, SPEECH_SLOTS, Scheduler, SpeechSlot, Step};

const _: () = assert!(vivad_ops::BLOCK_TOKENS == vivad_scheduler::BLOCK_TOKENS);
const _: () = assert!(vivad_ops::MAX_LOGIT_ROWS == vivad_scheduler::MAX_LOGIT_ROWS);

#[allow(clippy::large_enum_variant, reason = "there are four of these, and each is moved once")]
pub enum Model {
    Speech(whisper::Whisper),
    /// Whisper on an external engine, which transcribes a whole segment within the encode step.
    ExternalSpeech(Box<dyn Transcriber>),
    Vision(Box<dyn ImageEncoder>),
    Embedding(Box<dyn TextEncoder>),
    Llm(llm::Llm),
}

#[derive(Default)]
pub struct Models {
    pub kv_blocks: usize,
    speech: Option<(whisper::Whisper, whisper::Cache)>,
    external_speech: Option<Box<dyn Transcriber>>,
    vision: Option<Box<dyn ImageEncoder>>,
    embedding: Option<Box<dyn TextEncoder>>,
    llm: Option<(llm::Llm, llm::Cache)>,
}

const ABSENT: &str = "its model is not loaded";

impl Models {
    pub fn install(&mut self, model: Model, device: &Device, kv: KvBudget, scheduler: &mut Scheduler) -> Result<()> {
        let role = match model {
            Model::Speech(_) | Model::ExternalSpeech(_) => Role::Speech,
            Model::Vision(_) => Role::Vision,
            Model::Embedding(_) => Role::Embedding,
            Model::Llm(_) => Role::Llm,
        };
        let calibration = Calibration::of(device);
        let has_own_memory = device.gpu_memory().is_some();
        match model {
            Model::Speech(model) => {
                let mut cache = model.cache(SPEECH_SLOTS)?;
                if has_own_memory {
                    warm_up::speech(&model, &mut cache)?;
                }
                calibration.speech(&model, &mut cache, &mut scheduler.costs)?;
                self.speech = Some((model, cache));
            }
            Model::ExternalSpeech(model) => {
                scheduler.costs.speech_encode =
                    calibration.external_speech(&mut **self.external_speech.insert(model))?
            }
            Model::Vision(mut model) => {
                if has_own_memory {
                    warm_up::vision(&mut *model)?;
                }
                scheduler.costs.crops = calibration.vision(&mut **self.vision.insert(model))?;
            }
            Model::Embedding(mut model) => {
                if has_own_memory {
                    warm_up::embedding(&mut *model)?;
                }
                scheduler.costs.texts = calibration.embedding(&mut **self.embedding.insert(model))?;
            }
            Model::Llm(model) => {
                self.kv_blocks = warm_up::kv_blocks(&model, device, kv)?;
                let mut cache = model.cache(self.kv_blocks)?;
                calibration.llm(&model, &mut cache, self.kv_blocks, device, &mut scheduler.costs)?;
                scheduler.set_kv_blocks(self.kv_blocks);
                self.llm = Some((model, cache));
            }
        }
        self.check(role, scheduler)
    }

    /// The role must have no job, because the check writes to its cache.
    pub fn check(&mut self, role: Role, scheduler: &mut Scheduler) -> Result<()> {
        match role {
            Role::Speech => match &mut self.speech {
                Some((model, cache)) => self_check::speech(model, cache),
                None => self_check::external_speech(&mut **self.external_speech.as_mut().context(ABSENT)?),
            },
            Role::Vision => self_check::vision(&mut **self.vision.as_mut().context(ABSENT)?),
            Role::Embedding => self_check::embedding(&mut **self.embedding.as_mut().context(ABSENT)?),
            Role::Llm => {
                let (model, cache) = self.llm.as_mut().context(ABSENT)?;
                scheduler.forget_prefixes();
                self_check::llm(model, cache)
            }
        }
    }

    pub fn has_own_threads(&self, role: Role) -> bool {
        role == Role::Speech && self.external_speech.is_some()
    }

    /// Runs one step on the `entries` of its jobs. Returns one output for each crop or text, and none for other work.
    /// After an error, any of the jobs can be run again.
    pub fn run(&mut self, step: &Step, entries: &mut [Entry], scheduler: &Scheduler) -> Result<Vec<Output>> {
        match &step.batch {
            Batch::Crops(_) => return self.crops(entries),
            Batch::Texts(_) => return self.texts(entries),
            Batch::Decode(slots) => self.decode_speech(slots, entries)?,
            Batch::Encode(_) if self.external_speech.is_some() => self.transcribe(entries)?,
            Batch::Encode(slots) => self.encode_speech(slots, entries)?,
            Batch::Llm(batch) => self.generate(&batch.chunks, entries, scheduler)?,
        }
        Ok(Vec::new())
    }

    fn crops(&mut self, entries: &[Entry]) -> Result<Vec<Output>> {
        let images = entries.iter().filter_map(|entry| match &entry.job.task {
            Task::Crop { pixels, .. } => Some(&pixels[..]),
            _ => None,
        });
        let features = self.vision.as_mut().context(ABSENT)?.encode(&images.collect::<Vec<_>>())?;
        Ok(features.into_iter().map(Output::Features).collect())
    }

    fn texts(&mut self, entries: &[Entry]) -> Result<Vec<Output>> {
        let texts = entries.iter().filter_map(|entry| match &entry.job.task {
            Task::Text { tokens, .. } => Some(&tokens[..]),
            _ => None,
        });
        let vectors = self.embedding.as_mut().context(ABSENT)?.encode(&texts.collect::<Vec<_>>())?;
        Ok(vectors.into_iter().map(Output::Vector).collect())
    }

    fn transcribe(&mut self, entries: &mut [Entry]) -> Result<()> {
        let model = self.external_speech.as_mut().context(ABSENT)?;
        let mut open = speech_tasks(entries).filter(|(_, decoding)| !decoding.is_over());
        open.try_for_each(|(input, decoding)| decoding.transcribe_external(&mut **model, input))
    }

    fn encode_speech(&mut self, slots: &[SpeechSlot], entries: &mut [Entry]) -> Result<()> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let windows = slots.iter().zip(speech_tasks(entries)).map(|(taken, (mel, _))| (taken.slot, &mel[..]));
        model.encode_into(cache, &windows.collect::<Vec<_>>())?;
        speech_tasks(entries).for_each(|(mel, _)| *mel = Vec::new());
        Ok(())
    }

    fn decode_speech(&mut self, slots: &[SpeechSlot], entries: &mut [Entry]) -> Result<()> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let decodings = slots.iter().zip(speech_tasks(entries)).map(|(taken, (_, decoding))| (taken.slot, decoding));
        Decoding::step(model, cache, decodings.filter(|(_, decoding)| !decoding.is_over()).collect())
    }

    fn generate(&mut self, chunks: &[Chunk], entries: &mut [Entry], scheduler: &Scheduler) -> Result<()> {
        let (model, cache) = self.llm.as_mut().context(ABSENT)?;
        let jobs = entries
            .iter_mut()
            .filter_map(|entry| if let Task::Generation(job) = &mut entry.job.task { Some(job) } else { None });
        let jobs: Vec<_> = jobs.collect();
        let inputs = chunks.iter().map(|chunk| ChunkInput::new(chunk, scheduler)).collect::<Result<Vec<_>>>()?;
        let mut sequences = Vec::new();
        let mut samplers = Vec::new();
        for (input, job) in inputs.iter().zip(&jobs) {
            sequences.push(llm::Sequence {
                tokens: &input.tokens,
                past: input.generation.computed,
                blocks: &input.generation.blocks,
                adapter: job.adapter.as_ref().map(|adapter| &adapter.weights),
                outputs: &input.outputs,
            });
            samplers.extend(job.samplers().take(input.outputs.len()));
        }
        let mut sampled_tokens = model.sample(cache, &sequences, &samplers)?.into_iter();
        for (input, job) in inputs.iter().zip(jobs) {
            job.sampled_tokens = sampled_tokens.by_ref().take(input.outputs.len()).collect();
        }
        Ok(())
    }
}

/// A chunk's tokens followed by its draft tokens, and the positions whose logits are sampled.
struct ChunkInput<'a> {
    generation: &'a Generation,
    tokens: Vec<u32>,
    outputs: Vec<usize>,
}

impl<'a> ChunkInput<'a> {
    fn new(chunk: &Chunk, scheduler: &'a Scheduler) -> Result<Self> {
        let generation = scheduler.generation(chunk.job).context("a generation has no blocks")?;
        let end = generation.computed + chunk.tokens;
        let mut tokens = generation.tokens[generation.computed..end].to_vec();
        let mut outputs = Vec::from_iter((end == generation.tokens.len()).then_some(tokens.len() - 1));
        for draft in &generation.drafts[..chunk.drafts] {
            tokens.extend(draft);
            outputs.push(tokens.len() - 1);
        }
        Ok(Self { generation, tokens, outputs })
    }
}

/// Each job's input and decoding.
fn speech_tasks(entries: &mut [Entry]) -> impl Iterator<Item = (&mut Vec<f32>, &mut Decoding)> {
    entries.iter_mut().filter_map(|entry| match &mut entry.job.task {
        Task::Speech { input, decoding, .. } => Some((input, &mut **decoding)),
        _ => None,
    })
}
