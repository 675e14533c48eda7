//! How a packed batch divides into sequences, and where each one's keys are.

mod cascade;

use crate::Device;
use candle_core::{Result, Tensor, bail};
pub(crate) use cascade::Cascade;

/// Tokens in one block of a paged cache. `kernels/kv_cache.cuh` must use the same value.
pub const BLOCK_TOKENS: usize = 16;

/// The rows of keys and values that a sequence attends to.
#[derive(Clone, Copy)]
pub enum Keys<'a> {
    Rows { first: usize, count: usize },
    Blocks { table: &'a [u32], count: usize },
}

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub first_query: usize,
    pub queries: usize,
    pub keys: usize,
    /// The first row of keys, or if `paged`, the index in the block table of the sequence's first block.
    pub first_key: usize,
    pub paged: bool,
}

pub struct Spans {
    pub(crate) spans: Vec<Span>,
    pub(crate) causal: bool,
    /// One past the highest key row, so that an operation can check its bounds at once.
    pub(crate) key_rows: usize,
    pub(crate) device: Device,
    /// The device's copy of [`Self::words`]. It is `None` on a CPU.
    pub(crate) uploaded: Option<Tensor>,
    pub(crate) cascade: Option<Box<Cascade>>,
    table: Vec<u32>,
}

impl Spans {
    /// Sequences of these lengths, in which every token sees its whole sequence.
    pub fn packed(lengths: impl IntoIterator<Item = usize>, device: &Device) -> Result<Self> {
        let mut end = 0;
        let sequences = lengths.into_iter().map(|count| {
            end += count;
            (count, Keys::Rows { first: end - count, count })
        });
        Self::full(sequences, device)
    }

    /// Non-causal attention. Each sequence is a count of queries, and the keys that all of those queries attend to.
    pub fn full<'a>(sequences: impl IntoIterator<Item = (usize, Keys<'a>)>, device: &Device) -> Result<Self> {
        Self::new(sequences, false, device)
    }

    /// Causal attention. Each sequence is a count of queries, which are its last tokens, and its keys. Put sequences
    /// that start with the same KV blocks side by side, so that cascade attention reads those blocks once.
    pub fn causal<'a>(sequences: impl IntoIterator<Item = (usize, Keys<'a>)>, device: &Device) -> Result<Self> {
        let this = Self::new(sequences, true, device)?;
        Ok(Self { cascade: Cascade::of(&this)?.map(Box::new), ..this })
    }

    fn new<'a>(sequences: impl IntoIterator<Item = (usize, Keys<'a>)>, causal: bool, device: &Device) -> Result<Self> {
        let mut this = Self {
            spans: Vec::new(),
            causal,
            key_rows: 0,
            device: device.clone(),
            uploaded: None,
            cascade: None,
            table: Vec::new(),
        };
        for (queries, keys) in sequences {
            let (count, first_key, paged, end) = match keys {
                Keys::Rows { first, count } => (count, first, false, first + count),
                Keys::Blocks { table, count } => {
                    let Some(used) = table.get(..count.div_ceil(BLOCK_TOKENS)) else {
                        bail!("{} blocks do not hold {count} tokens", table.len());
                    };
                    this.table.extend(used);
                    let end = used.iter().max().map_or(0, |&block| (block as usize + 1) * BLOCK_TOKENS);
                    (count, this.table.len() - used.len(), true, end)
                }
            };
            if queries == 0 || count == 0 || (causal && queries > count) {
                bail!("a sequence has {queries} queries and {count} keys");
            }
            this.spans.push(Span { first_query: this.tokens(), queries, keys: count, first_key, paged });
            this.key_rows = this.key_rows.max(end);
        }
        if this.spans.is_empty() {
            bail!("a batch has no sequences");
        }
        this.upload()
    }

    /// A batch with this one's block table and other spans, which must cover the same queries and a subset of the keys.
    pub(crate) fn with_spans(&self, spans: Vec<Span>, causal: bool) -> Result<Self> {
        let device = self.device.clone();
        let table = self.table.clone();
        Self { spans, causal, key_rows: self.key_rows, device, uploaded: None, cascade: None, table }.upload()
    }

    fn upload(mut self) -> Result<Self> {
        if self.device.gpu.is_some() {
            self.uploaded = Some(Tensor::new(self.words(), self.device.candle())?);
        }
        Ok(self)
    }

    /// For kernels: five values a span, each token's cache row, then the block table.
    pub(crate) fn words(&self) -> Vec<u32> {
        let spans = self.spans.iter().flat_map(|s| [s.first_query, s.queries, s.keys, s.first_key, s.paged.into()]);
        spans.chain(self.new_rows()).map(|value| value as u32).chain(self.table.iter().copied()).collect()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The full blocks before a causal span's first query.
    pub(crate) fn past_blocks(&self, span: &Span) -> &[u32] {
        if span.paged { &self.table[span.first_key..][..(span.keys - span.queries) / BLOCK_TOKENS] } else { &[] }
    }

    /// Every sequence's blocks, end to end.
    pub(crate) fn table(&self) -> &[u32] {
        &self.table
    }

    pub fn tokens(&self) -> usize {
        self.spans.last().map_or(0, |span| span.first_query + span.queries)
    }

    /// Each query's position, where the queries are their sequence's last tokens.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// The cache row that holds each query token's key and value.
    pub(crate) fn new_rows(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(|span| span.positions().map(|position| self.key_row(span, position)))
    }

    #[inline(always)]
    pub(crate) fn key_row(&self, span: &Span, position: usize) -> usize {
        if span.paged {
            self.table[span.first_key + position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
        } else {
            span.first_key + position
        }
    }

    /// How many keys the span's query number `query` sees.
    #[inline(always)]
    pub(crate) fn visible(&self, span: &Span, query: usize) -> usize {
        if self.causal { span.keys - span.queries + query + 1 } else { span.keys }
    }
}

impl Span {
    fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let first = self.keys.saturating_sub(self.queries);
        let last = self.keys.saturating_sub(1);
        (first..first + self.queries).map(move |position| position.min(last))
    }
}
