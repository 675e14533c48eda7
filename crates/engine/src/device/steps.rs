//! Runs each kind of step on its model.

use super::{Reply, Task, calibrate, thread::Entry};
use crate::{Costs, Error, speech::Decoding};
use anyhow::{Context, Result};
use std::time::Instant;
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};
use vivad_ops::Target;
use vivad_scheduler::{SPEECH_SLOTS, Scheduler, Step, Work};

const _: () = assert!(vivad_ops::BLOCK_TOKENS == vivad_scheduler::BLOCK_TOKENS);

#[allow(clippy::large_enum_variant, reason = "there are four of these, and each is moved once")]
pub enum Model {
    Speech(whisper::Whisper),
    /// It does all of a segment in the step that would only encode it.
    WholeSpeech(Box<dyn Transcriber>),
    Vision(Box<dyn ImageEncoder>),
    Embedding(Box<dyn TextEncoder>),
    Llm(llm::Llm),
}

pub struct Models {
    kv_blocks: usize,
    speech: Option<(whisper::Whisper, whisper::Cache)>,
    whole_speech: Option<Box<dyn Transcriber>>,
    vision: Option<Box<dyn ImageEncoder>>,
    embedding: Option<Box<dyn TextEncoder>>,
    llm: Option<(llm::Llm, llm::Cache)>,
}

const ABSENT: &str = "its model is not loaded";

impl Models {
    pub fn new(kv_blocks: usize) -> Self {
        Self { kv_blocks, speech: None, whole_speech: None, vision: None, embedding: None, llm: None }
    }

    pub fn install(&mut self, model: Model, target: Target, costs: &mut Costs) -> Result<()> {
        match model {
            Model::Speech(model) => {
                let mut cache = model.cache(SPEECH_SLOTS)?;
                (costs.listen, costs.spell) = calibrate::speech(&model, &mut cache, target)?;
                self.speech = Some((model, cache));
            }
            Model::WholeSpeech(model) => {
                costs.listen = calibrate::whole_speech(&mut **self.whole_speech.insert(model), target)?
            }
            Model::Vision(model) => costs.crops = calibrate::vision(&mut **self.vision.insert(model), target)?,
            Model::Embedding(model) => costs.texts = calibrate::embedding(&mut **self.embedding.insert(model), target)?,
            Model::Llm(model) => {
                let mut cache = model.cache(self.kv_blocks)?;
                (costs.decode, costs.prefill) = calibrate::llm(&model, &mut cache, self.kv_blocks, target)?;
                self.llm = Some((model, cache));
            }
        }
        Ok(())
    }

    pub fn is_whole_speech(&self, work: Work) -> bool {
        work == Work::Listen && self.whole_speech.is_some()
    }

    /// `entries` are those of the step's parts. Each is given back, in order, unless it has been answered.
    pub fn run(&mut self, step: &Step, mut entries: Vec<Entry>, scheduler: &Scheduler) -> Result<Vec<Option<Entry>>> {
        match step.work {
            Work::Crops => return self.crops(entries).map(|()| Vec::new()),
            Work::Texts => return self.texts(entries).map(|()| Vec::new()),
            Work::Spell => return self.spell(step, entries),
            work if self.is_whole_speech(work) => return self.transcribe(entries).map(|()| Vec::new()),
            Work::Listen => self.listen(step, &mut entries)?,
            Work::Prefill | Work::Decode => self.generate(step, &mut entries, scheduler)?,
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

    fn listen(&mut self, step: &Step, entries: &mut [Entry]) -> Result<()> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let take = |entry: &mut Entry| {
            if let Task::Speech { input, .. } = &mut entry.job.task { std::mem::take(input) } else { Vec::new() }
        };
        let mels: Vec<_> = entries.iter_mut().map(take).collect();
        model.listen(cache, &step.parts.iter().zip(&mels).map(|(part, mel)| (part.value, &mel[..])).collect::<Vec<_>>())
    }

    fn spell(&mut self, step: &Step, mut entries: Vec<Entry>) -> Result<Vec<Option<Entry>>> {
        let (model, cache) = self.speech.as_mut().context(ABSENT)?;
        let decodings = entries.iter_mut().filter_map(|entry| match &mut entry.job.task {
            Task::Speech { decoding, .. } => Some(&mut **decoding),
            _ => None,
        });
        Decoding::step(model, cache, step.parts.iter().map(|part| part.value).zip(decodings).collect())?;
        let settle = |entry: Entry| match entry.job.task {
            Task::Speech { decoding, reply, .. } if decoding.is_over() => {
                answer(reply, Some(decoding).filter(|decoding| decoding.is_finite()), entry.started?);
                None
            }
            _ => Some(entry),
        };
        Ok(entries.into_iter().map(settle).collect())
    }

    fn generate(&mut self, step: &Step, entries: &mut [Entry], scheduler: &Scheduler) -> Result<()> {
        let (model, cache) = self.llm.as_mut().context(ABSENT)?;
        let jobs = entries
            .iter_mut()
            .filter_map(|entry| if let Task::Generation(job) = &mut entry.job.task { Some(job) } else { None });
        let (mut sequences, mut waiting) = (Vec::new(), Vec::new());
        for (part, job) in step.parts.iter().zip(jobs) {
            let generation = scheduler.generation(part.job).context("a generation has no blocks")?;
            let (past, end) = (generation.computed, generation.computed + part.value);
            let (adapter, wants_logits) =
                (job.adapter.as_ref().map(|adapter| &adapter.weights), end == generation.tokens.len());
            sequences.push(llm::Sequence {
                tokens: &generation.tokens[past..end],
                past,
                blocks: &generation.blocks,
                adapter,
                wants_logits,
            });
            waiting.extend(wants_logits.then_some(&mut job.logits));
        }
        waiting.into_iter().zip(model.forward(cache, &sequences)?).for_each(|(slot, logits)| *slot = Some(logits));
        Ok(())
    }
}

fn is_finite(values: &[f32]) -> bool {
    values.iter().all(|value| value.is_finite())
}

/// `None` stands for a result that was not finite.
fn answer<T>(reply: Reply<T>, value: Option<T>, started: Instant) {
    reply.send(value.map(|value| (value, started..Instant::now())).ok_or_else(Error::not_finite)).ok();
}
