//! Sentences to vectors.

use crate::{
    Config, Done, Error, Files, Priority, Provenance, Reservation, Result, Timing,
    device::{Inbox, Job, Pending, Task},
    preparation::prepare_cancellable,
};
use anyhow::bail;
use serde_json::Value;
use std::{ops::Range, sync::Arc};
use tokio_util::sync::CancellationToken;
use vivad_models::sentence::{self, Pooling};
use vivad_text::{Passage, SentenceTokenizer};

/// A request queues this many windows at a time, so that a large one does not hold up a small one.
const GROUP: usize = 128;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Overflow {
    Truncate,
    Reject,
    #[default]
    Average,
    Split,
}

pub type Embedded = Done<Vec<Embedding>>;

#[derive(Debug, Default)]
pub struct Embedding {
    pub values: Vec<f32>,
    pub tokens: usize,
    pub truncated: bool,
    /// With [`Overflow::Split`], each window's range of code points and its vector.
    pub passages: Vec<(Range<usize>, Vec<f32>)>,
}

/// What sentence-transformers puts after the encoder.
pub struct Modules {
    pub pooling: Pooling,
    normalizes: bool,
}

impl Modules {
    pub fn read(files: &Files) -> anyhow::Result<Self> {
        let mut this = Self { pooling: Pooling::Mean, normalizes: false };
        for module in files.optional::<Vec<Value>>("modules.json")?.unwrap_or_default() {
            match module["type"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default() {
                "Transformer" => {}
                "Normalize" => this.normalizes = true,
                "Pooling" => {
                    this.pooling =
                        pooling(&files.json(&format!("{}/config.json", module["path"].as_str().unwrap_or(".")))?)?
                }
                other => bail!("{} has a `{other}` module, which is not supported", files.name),
            }
        }
        Ok(this)
    }
}

fn pooling(config: &serde_json::Map<String, Value>) -> anyhow::Result<Pooling> {
    let flags = config.iter().filter(|(_, on)| **on == true).filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match flags.chain(config.get("pooling_mode").and_then(Value::as_str)).collect::<Vec<_>>()[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["max" | "max_tokens"] => Ok(Pooling::Max),
        ref modes => bail!("the pooling {modes:?} is not supported, only one of mean, cls and max"),
    }
}

pub struct Embedder {
    pub provenance: Provenance,
    tokenizer: SentenceTokenizer,
    always_normalizes: bool,
    vocabulary: usize,
    pub hidden_size: usize,
    max_texts: usize,
    max_passages: usize,
    inbox: Inbox,
}

impl Embedder {
    pub fn new(
        files: &Files,
        model: &sentence::Config,
        config: &Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let own: Value = files.optional("sentence_bert_config.json")?.unwrap_or_default();
        let tokenizer: Value = files.optional("tokenizer_config.json")?.unwrap_or_default();
        let stated = own["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
        let max_tokens = model.max_tokens().min(stated.map_or(usize::MAX, |stated| stated as usize));
        Ok(Self {
            provenance,
            tokenizer: SentenceTokenizer::new(files.json("tokenizer.json")?, max_tokens, own["do_lower_case"] == true)?,
            always_normalizes: Modules::read(files)?.normalizes,
            vocabulary: model.vocab_size,
            hidden_size: model.stack.hidden_size,
            max_texts: config.limits.texts,
            // Every text is at least one passage.
            max_passages: config.limits.passages.max(config.limits.texts),
            inbox,
        })
    }

    pub async fn embed(
        self: &Arc<Self>,
        texts: Vec<String>,
        normalize: bool,
        overflow: Overflow,
        priority: Priority,
        mut held: Reservation,
    ) -> Result<Embedded> {
        if texts.len() > self.max_texts {
            return Err(Error::over_limit("texts", texts.len(), "texts", self.max_texts));
        }
        let mut timing = Timing::start();
        let this = self.clone();
        let (mut embeddings, windows) =
            prepare_cancellable(move |cancelled| this.cut(&texts, overflow, cancelled)).await?;
        // Each f32 vector is held twice: as computed, and in the encoded reply.
        let vectors = embeddings.len() + if overflow == Overflow::Split { windows.len() } else { 0 };
        held.grow_to((8 * vectors * self.hidden_size + 4 * windows.len() * self.tokenizer.max_tokens()) as u64)?;
        for group in windows.chunks(GROUP) {
            let (jobs, results): (Vec<_>, Vec<_>) = (group.iter())
                .map(|(_, window)| {
                    let (reply, pending) = Pending::new();
                    (
                        Job { task: Task::Text { tokens: window.tokens.clone(), reply }, priority, awaited: None },
                        pending,
                    )
                })
                .unzip();
            self.inbox.submit(jobs).await?;
            for ((text, window), pending) in group.iter().zip(results) {
                let (vector, compute_span) = pending.wait().await?;
                let embedding = &mut embeddings[*text];
                timing.add(compute_span);
                let share = window.tokens.len() as f32 / embedding.tokens as f32;
                embedding.values.resize(vector.len(), 0.0);
                embedding.values.iter_mut().zip(&vector).for_each(|(mean, value)| *mean += share * value);
                embedding.passages.extend((overflow == Overflow::Split).then(|| (window.range.clone(), vector)));
            }
        }
        for embedding in embeddings.iter_mut().filter(|_| normalize || self.always_normalizes) {
            embedding
                .passages
                .iter_mut()
                .map(|passage| &mut passage.1)
                .chain([&mut embedding.values])
                .for_each(|v| make_unit(v));
        }
        Ok(Done { value: embeddings, provenance: self.provenance.clone(), timing })
    }

    /// Tokenises the texts and cuts them into windows. Returns each text's embedding, still without values, and every
    /// window with the index of its text.
    #[allow(clippy::type_complexity)]
    fn cut(
        &self,
        texts: &[String],
        overflow: Overflow,
        cancelled: &CancellationToken,
    ) -> Result<(Vec<Embedding>, Vec<(usize, Passage)>)> {
        let mut embeddings = Vec::new();
        let mut windows = Vec::new();
        let most = self.tokenizer.max_tokens();
        for (index, text) in texts.iter().enumerate().take_while(|_| !cancelled.is_cancelled()) {
            let first = windows.len();
            let mut truncated = false;
            if matches!(overflow, Overflow::Average | Overflow::Split) {
                for passage in self.tokenizer.passages(text).take_while(|_| !cancelled.is_cancelled()) {
                    windows.push((index, passage?));
                    if windows.len() > self.max_passages {
                        return Err(Error::over_limit(
                            "passages or more",
                            windows.len(),
                            "passages",
                            self.max_passages,
                        ));
                    }
                }
            } else {
                let (tokens, least) = self.tokenizer.first(text)?;
                truncated = least > most;
                if truncated && overflow == Overflow::Reject {
                    return Err(Error::Invalid(format!(
                        "text {index} has at least {least} tokens, and the model takes {most}"
                    )));
                }
                windows.push((index, Passage { tokens, range: 0..0 }));
            }
            let tokens = windows[first..].iter().flat_map(|window| &window.1.tokens);
            if tokens.clone().any(|&token| token as usize >= self.vocabulary) {
                return Err(Error::Invalid(format!("text {index} has a token that the model has no weights for")));
            }
            embeddings.push(Embedding { tokens: tokens.count(), truncated, ..Embedding::default() });
        }
        Ok((embeddings, windows))
    }
}

fn make_unit(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
