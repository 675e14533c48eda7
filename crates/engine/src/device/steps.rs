//! Runs each kind of step on its model.

use super::{KvBudget, Reply, Task, calibrate::Calibration, thread::Entry, warm_up};
use crate::{Error, speech::Decoding};
use anyhow::{Context, Result};
use std::time::Instant;
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};
use vivad_ops::Device;
use vivad_scheduler::{Batch, Chunk, Generation, SPEECH_SLOTS, Scheduler, SpeechSlot, Step, Work};

const _: () = assert!(vivad_ops::BLOCK_TOKENS == vivad_scheduler::BLOCK_TOKENS);
const _: () = assert!(vivad_ops::MAX_LOGIT_ROWS == vivad_scheduler::MAX_LOGIT_ROWS);

#[allow(clippy::large_enum_variant, reason = "there are four of these, and each is moved once")]
pub enum Model {
    Speech(whisper::Whisper),
    /// It does all of a segment in the step that would only encode it.
    WholeSpeech(Box<dyn Transcriber>),
    Vision(Box<dyn ImageEncoder>),
    Embedding(Box<dyn TextEncoder>),
    Llm(llm::Llm),
}

#[derive(Default)]
pub struct Models {
    pub kv_blocks: usize,
    speech: Option<(whisper::Whisper, whisper::Cache)>,
    whole_speech: Option<Box<dyn Transcriber>>,
    vision: Option<Box<dyn ImageEncoder>>,
    embedding: Option<Box<dyn TextEncoder>>,
    llm: Option<(llm::Llm, llm::Cache)>,
}

const ABSENT: &str = "its model is not loaded";

impl Models {
    pub fn install(&mut self, model: Model, device: &Device, kv: KvBudget, scheduler: &mut Scheduler) -> Result<()> {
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
            Model::WholeSpeech(model) => {
                scheduler.costs.speech_encode = calibration.whole_speech(&mut **self.whole_speech.insert(model))?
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
                calibration.llm(&model, &mut cache, self.kv_blocks, &mut scheduler.costs)?;
                scheduler.set_kv_blocks(self.kv_blocks);
                self.llm = Some((model, cache));
            }
        }
        Ok(())
    }

    pub fn is_whole_speech(&self, work: Work) -> bool {
        work == Work::Encode && self.whole_speech.is_some()
    }

    /// `entries` are those of the step's jobs. Each is given back, in order, unless it has been answered.
    pub fn run(&mut self, step: &Step, mut entries: Vec<Entry>, scheduler: &Scheduler) -> Result<Vec<Option<Entry>>> {
        match &step.batch {
            Batch::Crops(_) => return self.crops(entries).map(|()| Vec::new()),
            Batch::Texts(_) => return self.texts(entries).map(|()| Vec::new()),
            Batch::Decode(slots) => return self.decode_speech(slots, entries),
            Batch::Encode(_) if self.whole_speech.is_some() => return self.transcribe(entries).map(|()| Vec::new()),
            Batch::Encode(slots) => self.encode_speech(slots, &mut entries)?,
            Batch::Llm(batch) => self.generate(&batch.chunks, &mut entries, scheduler)?,
        }
        Ok(entries.into_iter().map(Some).collect())
    }

    fn crops(&mut self, entries: Vec<Entry>) -> Result<()> {
        let start = Instant::now();
        let crop =
            |entry: Entry| if let Task::Crop { pixels, reply } = entry.job.task { Some((pixels, reply)) } else { None };
        let (images, replies): (Vec<_>, Vec<_>) = entries.into_iter().filter_map(crop).unzip();
        let features =
            self.vision.as_mut().context(ABSENT)?.encode(&images.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        for (reply, features) in replies.into_iter().zip(features) {
            let finite = is_finite(&features.embedding) && is_finite(&features.probabilities);
            answer(reply, finite.then_some(features), start);
        }
        Ok(())
    }

    fn texts(&mut self, entries: Vec<Entry>) -> Result<()> {
        let start = Instant::now();
        let text =
            |entry: Entry| if let Task::Text { tokens, reply } = entry.job.task { Some((tokens, reply)) } else { None };
        let (texts, replies): (Vec<_>, Vec<_>) = entries.into_iter().filter_map(text).unzip();
        let vectors =
            self.embedding.as_mut().context(ABSENT)?.encode(&texts.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        for (reply, vector) in replies.into_iter().zip(vectors) {
            answer(reply, Some(vector).filter(|vector| is_finite(vector)), start);
        }
        Ok(())
    }

    fn transcribe(&mut self, entries: Vec<Entry>) -> Result<()> {
        let model = self.whole_speech.as_mut().context(ABSENT)?;
        for entry in entries {
            if let Task::Speech { input, mut decoding, reply } = entry.job.task {
                let start = Instant::now();
                decoding.run_whole(&mut **model, &input)?;
                answer(reply, Some(decoding).filter(|decoding| decoding.is_finite()), start);
            }
        }
        Ok(())
    }

    fn encode_speech(&mut self, slots: &[SpeechSlot], entries: &mut [Entry]) -> Result<()> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let take = |entry: &mut Entry| {
            if let Task::Speech { input, .. } = &mut entry.job.task { std::mem::take(input) } else { Vec::new() }
        };
        let mels: Vec<_> = entries.iter_mut().map(take).collect();
        model
            .encode_into(cache, &slots.iter().zip(&mels).map(|(taken, mel)| (taken.slot, &mel[..])).collect::<Vec<_>>())
    }

    fn decode_speech(&mut self, slots: &[SpeechSlot], mut entries: Vec<Entry>) -> Result<Vec<Option<Entry>>> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let decodings = entries.iter_mut().filter_map(|entry| match &mut entry.job.task {
            Task::Speech { decoding, .. } => Some(&mut **decoding),
            _ => None,
        });
        Decoding::step(model, cache, slots.iter().map(|taken| taken.slot).zip(decodings).collect())?;
        let settle = |entry: Entry| match entry.job.task {
            Task::Speech { decoding, reply, .. } if decoding.is_over() => {
                answer(reply, Some(decoding).filter(|decoding| decoding.is_finite()), entry.started?);
                None
            }
            _ => Some(entry),
        };
        Ok(entries.into_iter().map(settle).collect())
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
        let mut drawn = model.sample(cache, &sequences, &samplers)?.into_iter();
        for (input, job) in inputs.iter().zip(jobs) {
            job.drawn = drawn.by_ref().take(input.outputs.len()).collect();
        }
        Ok(())
    }
}

/// A chunk's tokens and drafts end to end, and the places after which a token is sampled.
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

fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

/// `None` stands for a result that was not finite.
fn answer<T>(reply: Reply<T>, value: Option<T>, started: Instant) {
    reply.send(value.map(|value| (value, started..Instant::now())).ok_or_else(Error::not_finite)).ok();
}
