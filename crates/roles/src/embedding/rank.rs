//! Ranks documents or their passages by the words that they share with a query, and by meaning.

use super::{
    front::{Embedder, make_unit},
    recent,
};
use std::{ops::Range, sync::Arc};
use tokio_util::sync::CancellationToken;
use vivad_runtime::{Done, Error, Result, Timing, prepare_cancellable};
use vivad_scheduler::Priority;
use vivad_text::{Matches, Query, Span, SurrogatePairs, without_boilerplate};

const MAX_QUERY_PASSAGES: usize = 256;
/// Texts of more bytes than this for each passage that is allowed are refused unread.
const PASSAGE_BYTES: usize = 1024;
/// The memory for cutting one byte of a text.
const CUTTING_BYTES: usize = 48;
/// The part of a score that meaning gives. Words give the rest.
const MEANING: f32 = 0.3;

#[derive(Default)]
pub struct RankRequest {
    pub query: String,
    pub documents: Vec<String>,
    /// A result for each passage, and not for each document.
    pub by_passage: bool,
    pub top_n: Option<usize>,
    pub priority: Priority,
    /// Stands for the caller's API key.
    pub cache_owner: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Ranked {
    /// The document's.
    pub index: usize,
    pub score: f32,
    /// The passage, or the document's best one.
    pub text: String,
    pub span: Span,
}

pub struct Ranking {
    pub results: Vec<Ranked>,
    pub tokens: usize,
}

/// A request, cut into passages.
#[derive(Default)]
struct Cut {
    /// The query's, and then those of `passages`.
    windows: Vec<Vec<u32>>,
    passages: Vec<Ranked>,
    /// Each document's passages.
    documents: Vec<Range<usize>>,
}

impl Embedder {
    pub async fn rank(self: &Arc<Self>, mut request: RankRequest) -> Result<Done<Ranking>> {
        let _permit = self.inbox.permit()?;
        self.check_sizes(&request)?;
        let mut timing = Timing::start();
        let longest = request.documents.iter().map(String::len).fold(request.query.len(), usize::max);
        let cutting = self.inbox.runtime.host_memory.reserve(CUTTING_BYTES * longest)?;
        let this = self.clone();
        let (cut, request) = prepare_cancellable(move |cancelled| {
            request.query = without_boilerplate(&request.query);
            Ok((this.cut_passages(&request, cancelled)?, request))
        })
        .await?;
        drop(cutting);
        let tokens = cut.windows.iter().map(Vec::len).sum();
        tracing::Span::current().record("prompt_tokens", tokens);
        // A passage holds its vector, its tokens, and a count for each term that it shares with the query.
        let _reservation =
            self.inbox.runtime.host_memory.reserve(4 * self.hidden_size * cut.windows.len() + 64 * tokens)?;
        let vectors = self.unit_vectors(&cut.windows, &request, &mut timing).await?;
        let results = prepare_cancellable(move |cancelled| Ok(order(&request, cut, &vectors, cancelled))).await?;
        Ok(Done { value: Ranking { results, tokens }, provenance: self.provenance.clone(), timing })
    }

    fn check_sizes(&self, RankRequest { query, documents, .. }: &RankRequest) -> Result<()> {
        if documents.len() > self.max_texts {
            return Err(Error::over_limit("documents", documents.len(), "texts", self.max_texts));
        }
        if query.len() > MAX_QUERY_PASSAGES * PASSAGE_BYTES {
            return Err(long_query());
        }
        match documents.iter().map(String::len).sum::<usize>().div_ceil(PASSAGE_BYTES) {
            least if least > self.max_passages => Err(self.too_many_passages(least)),
            _ => Ok(()),
        }
    }

    fn cut_passages(&self, request: &RankRequest, cancelled: &CancellationToken) -> Result<Cut> {
        let mut cut = Cut::default();
        let asked = self.tokenizer.outline(&request.query, MAX_QUERY_PASSAGES + 1)?;
        cut.windows.extend(asked.into_iter().map(|passage| passage.tokens));
        match cut.windows.len() {
            0 => return Err(Error::Invalid("the query is empty".into())),
            1..=MAX_QUERY_PASSAGES => {}
            _ => return Err(long_query()),
        }
        for (index, document) in request.documents.iter().enumerate().take_while(|_| !cancelled.is_cancelled()) {
            let first = cut.passages.len();
            let letters: Vec<_> = document.chars().collect();
            let pairs = SurrogatePairs::of(document);
            for passage in self.tokenizer.outline(document, (self.max_passages - first).saturating_add(1))? {
                let text = letters[passage.range.clone()].iter().collect();
                cut.passages.push(Ranked { index, score: 0.0, text, span: pairs.span(passage.range) });
                cut.windows.push(passage.tokens);
                if cut.passages.len() > self.max_passages {
                    return Err(self.too_many_passages(cut.passages.len()));
                }
            }
            cut.documents.push(first..cut.passages.len());
        }
        if !cut.windows.iter().all(|tokens| self.has_weights_for(tokens)) {
            return Err(Error::Invalid("a text has a token that the model has no weights for".into()));
        }
        Ok(cut)
    }

    async fn unit_vectors(
        &self,
        windows: &[Vec<u32>],
        request: &RankRequest,
        timing: &mut Timing,
    ) -> Result<Vec<Arc<[f32]>>> {
        let keys: Vec<_> = windows.iter().map(|tokens| recent::key(request.cache_owner, tokens)).collect();
        let mut vectors: Vec<_> = keys.iter().map(|key| self.recent.get(key).unwrap_or_default()).collect();
        let missing: Vec<_> = (0..windows.len()).filter(|&index| vectors[index].is_empty()).collect();
        let tokens: Vec<_> = missing.iter().map(|&index| &windows[index][..]).collect();
        let take = |number: usize, mut vector: Vec<f32>| {
            let index = missing[number];
            make_unit(&mut vector);
            vectors[index] = vector.into();
            self.recent.insert(keys[index], vectors[index].clone());
        };
        self.encode(&tokens, request.priority, timing, take).await?;
        Ok(vectors)
    }
}

fn long_query() -> Error {
    Error::Invalid(format!("the query has more than {MAX_QUERY_PASSAGES} passages"))
}

fn fuse(words: f32, meaning: f32) -> f32 {
    (1.0 - MEANING) * words + MEANING * meaning.clamp(0.0, 1.0)
}

/// A passage means as much as the query's nearest passage does. A document should answer each of the query's passages
/// with one of its own, and its words count both as a whole and in its best passage.
fn order(request: &RankRequest, cut: Cut, vectors: &[Arc<[f32]>], cancelled: &CancellationToken) -> Vec<Ranked> {
    let Cut { mut passages, documents, .. } = cut;
    let (asked, offered) = vectors.split_at(vectors.len() - passages.len());
    let query = Query::new(&request.query);
    let matches: Vec<_> = passages.iter().map(|passage| query.find_in(&passage.text)).collect();
    let words = query.scores(&matches);
    let whole = |own: &Range<usize>| {
        let mut whole = Matches::default();
        matches[own.clone()].iter().for_each(|passage| whole.add(passage));
        whole
    };
    let whole_words = query.scores(&documents.iter().map(whole).collect::<Vec<_>>());

    let mut results = Vec::new();
    for (index, own) in documents.into_iter().enumerate() {
        let mut answered = vec![0.0f32; asked.len()];
        for number in own.clone().take_while(|_| !cancelled.is_cancelled()) {
            let mut nearest = 0.0f32;
            for (answered, asked) in answered.iter_mut().zip(asked) {
                let cosine = asked.iter().zip(&*offered[number]).map(|(a, b)| a * b).sum();
                *answered = answered.max(cosine);
                nearest = nearest.max(cosine);
            }
            passages[number].score = fuse(words[number], nearest);
        }
        let best_words = words[own.clone()].iter().copied().fold(0.0, f32::max);
        let score = fuse(best_words.midpoint(whole_words[index]), answered.iter().sum::<f32>() / asked.len() as f32);
        let best = passages[own].iter().min_by(|a, b| b.score.total_cmp(&a.score));
        results.push(Ranked { index, score, ..best.cloned().unwrap_or_default() });
    }
    let mut results = if request.by_passage { passages } else { results };
    results.sort_by(|a, b| b.score.total_cmp(&a.score));
    results.truncate(request.top_n.unwrap_or(usize::MAX));
    results
}
