//! Cuts texts into windows, and averages their vectors.

use super::{modules::Modules, recent::RecentVectors, runner::TextCall};
use crate::Front;
use serde_json::Value;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;
use vivad_config::Role;
use vivad_models::sentence;
use vivad_runtime::{Done, Error, Inbox, Provenance, Result, Timing, Urgency, prepare_cancellable};
use vivad_scheduler::Priority;
use vivad_store::Files;
use vivad_text::{Passage, SentenceTokenizer, Span, SurrogatePairs};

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
    /// With [`Overflow::Split`], each window's place and its vector.
    pub passages: Vec<(Span, Vec<f32>)>,
}

struct Window {
    /// The index of its text.
    text: usize,
    tokens: Vec<u32>,
    span: Span,
}

pub struct Embedder {
    pub provenance: Provenance,
    pub(super) tokenizer: SentenceTokenizer,
    always_normalizes: bool,
    vocabulary: usize,
    pub hidden_size: usize,
    pub(super) max_texts: usize,
    pub(super) max_passages: usize,
    pub(super) recent: RecentVectors,
    pub(super) inbox: Inbox,
}

impl Front for Embedder {
    fn role() -> Role {
        Role::Embedding
    }
}

impl Embedder {
    pub(super) fn new(
        files: &Files,
        model: &sentence::Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let limits = inbox.runtime.config.limits;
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
            max_texts: limits.texts,
            // Every text is at least one passage.
            max_passages: limits.passages.max(limits.texts),
            recent: RecentVectors::default(),
            inbox,
        })
    }

    pub async fn embed(
        self: &Arc<Self>,
        texts: Vec<String>,
        normalize: bool,
        overflow: Overflow,
        priority: Priority,
    ) -> Result<Embedded> {
        let _permit = self.inbox.permit()?;
        if texts.len() > self.max_texts {
            return Err(Error::over_limit("texts", texts.len(), "texts", self.max_texts));
        }
        let mut timing = Timing::start();
        let this = self.clone();
        let (mut embeddings, windows) =
            prepare_cancellable(move |cancelled| this.cut(&texts, overflow, cancelled)).await?;
        // Each f32 vector is held twice: as computed, and in the encoded reply.
        let vectors = embeddings.len() + if overflow == Overflow::Split { windows.len() } else { 0 };
        let bytes = 8 * vectors * self.hidden_size + 4 * windows.len() * self.tokenizer.max_tokens();
        let _reservation = self.inbox.runtime.host_memory.reserve(bytes)?;
        let take = |number: usize, vector: Vec<f32>| {
            let Window { text, tokens, span } = &windows[number];
            let embedding = &mut embeddings[*text];
            let share = tokens.len() as f32 / embedding.tokens as f32;
            embedding.values.resize(vector.len(), 0.0);
            for (mean, value) in embedding.values.iter_mut().zip(&vector) {
                *mean += share * value;
            }
            if overflow == Overflow::Split {
                embedding.passages.push((span.clone(), vector));
            }
        };
        let tokens: Vec<_> = windows.iter().map(|window| &window.tokens[..]).collect();
        self.encode(&tokens, priority, &mut timing, take).await?;
        if normalize || self.always_normalizes {
            for embedding in &mut embeddings {
                make_unit(&mut embedding.values);
                for (_, vector) in &mut embedding.passages {
                    make_unit(vector);
                }
            }
        }
        tracing::Span::current().record("prompt_tokens", embeddings.iter().map(|one| one.tokens).sum::<usize>());
        Ok(Done { value: embeddings, provenance: self.provenance.clone(), timing })
    }

    /// Runs the model on each window, and hands `take` its number and its vector.
    pub(super) async fn encode(
        &self,
        windows: &[&[u32]],
        priority: Priority,
        timing: &mut Timing,
        mut take: impl FnMut(usize, Vec<f32>),
    ) -> Result<()> {
        let urgency = Urgency::new(priority);
        for (first, group) in (0..).step_by(GROUP).zip(windows.chunks(GROUP)) {
            let (jobs, results): (Vec<_>, Vec<_>) =
                group.iter().map(|tokens| TextCall::job(tokens.to_vec(), &urgency)).unzip();
            self.inbox.submit(jobs).await?;
            for (number, pending) in (first..).zip(results) {
                let (vector, compute_span) = pending.wait().await?;
                timing.add(compute_span);
                take(number, vector);
            }
        }
        Ok(())
    }

    pub(super) fn too_many_passages(&self, least: usize) -> Error {
        Error::over_limit("passages or more", least, "passages", self.max_passages)
    }

    pub(super) fn has_weights_for(&self, tokens: &[u32]) -> bool {
        tokens.iter().all(|&token| (token as usize) < self.vocabulary)
    }

    /// Tokenises the texts and cuts them into windows. Each text's embedding is still without values.
    fn cut(
        &self,
        texts: &[String],
        overflow: Overflow,
        cancelled: &CancellationToken,
    ) -> Result<(Vec<Embedding>, Vec<Window>)> {
        let mut embeddings = Vec::new();
        let mut windows = Vec::new();
        let most = self.tokenizer.max_tokens();
        for (index, text) in texts.iter().enumerate().take_while(|_| !cancelled.is_cancelled()) {
            let first = windows.len();
            let mut truncated = false;
            if matches!(overflow, Overflow::Average | Overflow::Split) {
                let pairs = SurrogatePairs::of(if overflow == Overflow::Split { text } else { "" });
                for passage in self.tokenizer.passages(text).take_while(|_| !cancelled.is_cancelled()) {
                    let Passage { tokens, range } = passage?;
                    windows.push(Window { text: index, tokens, span: pairs.span(range) });
                    if windows.len() > self.max_passages {
                        return Err(self.too_many_passages(windows.len()));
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
                windows.push(Window { text: index, tokens, span: Span::default() });
            }
            if !windows[first..].iter().all(|window| self.has_weights_for(&window.tokens)) {
                return Err(Error::Invalid(format!("text {index} has a token that the model has no weights for")));
            }
            let tokens = windows[first..].iter().map(|window| window.tokens.len()).sum();
            embeddings.push(Embedding { tokens, truncated, ..Embedding::default() });
        }
        Ok((embeddings, windows))
    }
}

pub(super) fn make_unit(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
