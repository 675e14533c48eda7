//! One generation's tokens and blocks.

use crate::{
    BLOCK_TOKENS, LeaseId, Priority, Salt,
    blocks::{Pool, Prefix},
};

pub struct Generation {
    /// The prompt and what has been written since.
    pub tokens: Vec<u32>,
    /// Runs of draft tokens that may follow them.
    pub drafts: Vec<Vec<u32>>,
    /// How many of `tokens` the blocks hold.
    pub computed: usize,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached: usize,
    pub blocks: Vec<u32>,
    pub(super) priority: Priority,
    pub(super) salt: Salt,
    pub(super) lease: Option<LeaseId>,
    /// Names the full blocks so far.
    pub(super) prefix: Prefix,
    pub(super) was_preempted: bool,
    /// Its last token has been computed, and the caller has not yet said what follows.
    pub(super) awaits_tokens: bool,
    /// A token has been sampled since it got its blocks.
    pub(super) is_decoding: bool,
    pub(super) last_step: u64,
}

impl Generation {
    pub(crate) fn new(priority: Priority, salt: Salt, prompt: Vec<u32>) -> Self {
        Self {
            tokens: prompt,
            drafts: Vec::new(),
            computed: 0,
            cached: 0,
            blocks: Vec::new(),
            priority,
            salt,
            lease: None,
            prefix: Prefix::Start(salt),
            was_preempted: false,
            awaits_tokens: false,
            is_decoding: false,
            last_step: 0,
        }
    }

    /// It is a reply in an interview.
    pub(super) fn is_live(&self) -> bool {
        self.priority <= Priority::Reply
    }

    pub(super) fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The blocks that it lacks for its tokens and this many more.
    pub(super) fn missing_blocks(&self, more: usize) -> usize {
        (self.tokens.len() + more).div_ceil(BLOCK_TOKENS).saturating_sub(self.blocks.len())
    }

    /// The tokens of context that a step is charged for. A long prefix that one of `others` has too is read once, which
    /// leaves its arithmetic: on a CPU, about a third of its cost.
    pub(super) fn charged_context<'a>(&self, others: impl Iterator<Item = &'a Self>) -> usize {
        /// `vivad-ops` shares no less.
        const LEAST_BLOCKS: usize = 16;
        let common = |other: &Self| self.blocks.iter().zip(&other.blocks).take_while(|(a, b)| a == b).count();
        let shared = others.map(common).filter(|&blocks| blocks >= LEAST_BLOCKS).max().unwrap_or(0);
        self.computed - shared * BLOCK_TOKENS * 2 / 3
    }

    /// Whether this one is about to compute the first `count` tokens of `other`.
    pub(super) fn will_compute(&self, other: &Self, count: usize) -> bool {
        (self.salt == other.salt && self.priority <= other.priority)
            && (self.computed < count && count <= self.tokens.len() && count < other.tokens.len())
            && self.tokens[..count] == other.tokens[..count]
    }

    /// So many more tokens are in the blocks. Those that they fill go into the prefix cache.
    pub(super) fn advance(&mut self, count: usize, pool: &mut Pool) {
        let filled = self.computed / BLOCK_TOKENS..(self.computed + count) / BLOCK_TOKENS;
        self.computed += count;
        for index in filled {
            self.prefix = pool.publish(self.blocks[index], self.prefix, self.tokens.as_chunks().0[index]);
        }
    }
}
