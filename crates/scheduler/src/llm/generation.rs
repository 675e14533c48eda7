//! One generation's tokens and blocks.

use crate::{
    BLOCK_TOKENS, EVERYONE, LeaseId, Load, Owner, Priority, Salt,
    blocks::{Pool, Prefix},
};

pub struct Generation {
    /// The prompt, followed by the tokens generated so far.
    pub tokens: Vec<u32>,
    /// Runs of draft tokens that may follow `tokens`.
    pub drafts: Vec<Vec<u32>>,
    /// How many of `tokens` have their keys and values in the KV blocks.
    pub computed: usize,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached: usize,
    pub blocks: Vec<u32>,
    pub(super) priority: Priority,
    pub(super) salt: Salt,
    pub(super) owner: Owner,
    pub(super) has_adapter: bool,
    pub(super) lease: Option<LeaseId>,
    /// The prefix cache's identifier for the full blocks computed so far.
    pub(super) prefix: Prefix,
    pub(super) was_preempted: bool,
    /// Whether all tokens have been computed, and the caller has not yet supplied the next one, or holds it.
    pub(super) awaits_tokens: bool,
    /// Whether a token has been sampled since the generation was last admitted.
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
            owner: EVERYONE,
            has_adapter: false,
            lease: None,
            prefix: Prefix::Start(salt),
            was_preempted: false,
            awaits_tokens: false,
            is_decoding: false,
            last_step: 0,
        }
    }

    /// Whether this is a reply in a live interview.
    pub(super) fn is_live(&self) -> bool {
        self.priority <= Priority::Reply
    }

    pub(super) fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The load of the next `count` tokens, which are charged for reading `context` tokens of KV cache.
    pub(super) fn load_of(&self, count: usize, context: usize) -> Load {
        let load = self.adapted(Load::first_token(context) + Load::more_tokens(self.computed + 1, count - 1));
        if count == self.uncomputed() { load.with_logits() } else { load }
    }

    /// The load with its tokens counted as an adapter's, if this generation runs on one.
    pub(super) fn adapted(&self, load: Load) -> Load {
        Load { adapter_tokens: if self.has_adapter { load.units } else { 0.0 }, ..load }
    }

    /// The number of KV blocks still needed to hold `tokens` and `more` further tokens.
    pub(super) fn missing_blocks(&self, more: usize) -> usize {
        (self.tokens.len() + more).div_ceil(BLOCK_TOKENS).saturating_sub(self.blocks.len())
    }

    /// The tokens of context that a step is charged for. Cascade attention reads a long prefix that is shared with one
    /// of `others` only once. Its arithmetic remains, which on a CPU is about a third of its cost.
    pub(super) fn charged_context<'a>(&self, others: impl Iterator<Item = &'a Self>) -> usize {
        /// The shortest prefix for which `vivad-ops` uses cascade attention.
        const MIN_BLOCKS: usize = 16;
        let common = |other: &Self| self.blocks.iter().zip(&other.blocks).take_while(|(a, b)| a == b).count();
        let shared = others.map(common).filter(|&blocks| blocks >= MIN_BLOCKS).max().unwrap_or(0);
        self.computed - shared * BLOCK_TOKENS * 2 / 3
    }

    /// Whether this generation will soon compute the first `count` tokens of `other`, which can then reuse them from
    /// the prefix cache.
    pub(super) fn will_compute(&self, other: &Self, count: usize) -> bool {
        (self.salt == other.salt && [EVERYONE, other.owner].contains(&self.owner) && self.priority <= other.priority)
            && (self.computed < count && count <= self.tokens.len() && count < other.tokens.len())
            && self.tokens[..count] == other.tokens[..count]
    }

    /// Marks `count` more tokens as computed, and adds the blocks that they fill to the prefix cache.
    pub(super) fn advance(&mut self, count: usize, pool: &mut Pool) {
        let filled = self.computed / BLOCK_TOKENS..(self.computed + count) / BLOCK_TOKENS;
        self.computed += count;
        for index in filled {
            self.prefix = pool.publish(self.blocks[index], self.owner, self.prefix, self.tokens.as_chunks().0[index]);
        }
    }
}
