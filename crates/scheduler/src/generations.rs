//! Generations wait in order for all the blocks that they could need, so that none fails once it runs.

use crate::{
    BLOCK_TOKENS, JobId, Load, MAX_LLM_TOKENS, MAX_SEQUENCES, Priority, Salt, Work,
    blocks::{Pool, Prefix},
    costs::Batch,
    shares::Lane,
};
use std::collections::BTreeMap;

pub struct Generation {
    /// The prompt and what has been written since.
    pub tokens: Vec<u32>,
    /// How many of them the blocks hold.
    pub computed: usize,
    /// How many of them came from the prefix cache.
    pub cached: usize,
    pub blocks: Vec<u32>,
    priority: Priority,
    salt: Salt,
    prompt: usize,
    limit: usize,
    /// Names the full blocks so far.
    prefix: Prefix,
    last_turn: u64,
}

impl Generation {
    fn lane(&self) -> Option<Lane> {
        let work = if self.computed < self.prompt { Work::Prefill } else { Work::Decode };
        (self.computed < self.tokens.len()).then_some(Lane(self.priority, work))
    }

    /// The tokens of context that a decode step is charged for. A long prefix that one of `others` has too is read
    /// once, which leaves its arithmetic: on a CPU, about a third of its cost.
    fn charged_context(&self, others: &[&[u32]]) -> usize {
        /// `vivad-ops` shares no less.
        const LEAST_BLOCKS: usize = 16;
        let common = |other: &&[u32]| self.blocks.iter().zip(*other).take_while(|(a, b)| a == b).count();
        let shared = others.iter().map(common).filter(|&blocks| blocks >= LEAST_BLOCKS).max().unwrap_or(0);
        self.computed - shared * BLOCK_TOKENS * 2 / 3
    }

    /// Whether this one's prefill is about to compute the first `count` tokens of `other`.
    fn will_compute(&self, other: &Self, count: usize) -> bool {
        (self.salt == other.salt && self.priority <= other.priority)
            && (self.computed < count && count <= self.prompt && count < other.prompt)
            && self.tokens[..count] == other.tokens[..count]
    }
}

pub struct Generations {
    pool: Pool,
    waiting: BTreeMap<JobId, Generation>,
    running: BTreeMap<JobId, Generation>,
    /// Whether anything has happened that could let a waiting one in.
    changed: bool,
    turn: u64,
}

impl Generations {
    pub fn new(blocks: usize) -> Self {
        Self { pool: Pool::new(blocks), waiting: BTreeMap::new(), running: BTreeMap::new(), changed: false, turn: 0 }
    }

    pub fn add(&mut self, job: JobId, priority: Priority, salt: Salt, tokens: Vec<u32>, limit: usize) {
        let (prompt, prefix, blocks) = (tokens.len(), Prefix::Start(salt), Vec::new());
        let generation =
            Generation { tokens, computed: 0, cached: 0, blocks, priority, salt, prompt, limit, prefix, last_turn: 0 };
        self.waiting.insert(job, generation);
        self.changed = true;
    }

    pub fn get(&self, job: JobId) -> Option<&Generation> {
        self.running.get(&job)
    }

    pub fn extend(&mut self, job: JobId, tokens: &[u32]) {
        if let Some(generation) = self.running.get_mut(&job).or(self.waiting.get_mut(&job)) {
            generation.tokens.extend(tokens);
        }
    }

    pub fn remove(&mut self, job: JobId) {
        if let Some(generation) = self.running.remove(&job).or_else(|| self.waiting.remove(&job)) {
            self.pool.release(&generation.blocks);
            self.changed = true;
        }
    }

    pub fn blocks_used(&self) -> usize {
        self.pool.size() - self.pool.available()
    }

    /// One background call at a time keeps its place in the order. Further ones come last, and leave a quarter of
    /// the blocks and of the places free.
    pub fn admit(&mut self) {
        if !std::mem::take(&mut self.changed) {
            return;
        }
        let in_background = |generation: &Generation| generation.priority == Priority::Background;
        let mut has_background = self.running.values().any(in_background);
        let mut order: Vec<_> = (self.waiting.iter())
            .map(|(&job, generation)| (in_background(generation) && std::mem::replace(&mut has_background, true), job))
            .collect();
        order.sort();
        for (yields, job) in order {
            let generation = &self.waiting[&job];
            // The prompt's last token is always computed, because its logits are needed.
            let hit = self.pool.find(generation.salt, &generation.tokens[..generation.prompt - 1]);
            let cached = hit.blocks.len() * BLOCK_TOKENS;
            if self.running.values().any(|other| other.will_compute(generation, cached + BLOCK_TOKENS)) {
                continue;
            }
            let spare = |total: usize| if yields { total / 4 } else { 0 };
            if self.running.len() + spare(MAX_SEQUENCES) >= MAX_SEQUENCES {
                break;
            }
            let Some(blocks) =
                self.pool.reserve(&hit, generation.limit.div_ceil(BLOCK_TOKENS), spare(self.pool.size()))
            else {
                break;
            };
            if let Some(generation) = self.waiting.remove(&job) {
                self.running
                    .insert(job, Generation { blocks, cached, computed: cached, prefix: hit.prefix, ..generation });
            }
        }
    }

    pub fn ready(&self) -> impl Iterator<Item = Lane> {
        self.running.values().filter_map(Generation::lane)
    }

    pub fn take(&mut self, lane: Lane, mut batch: Batch) -> Batch {
        self.turn += 1;
        let mut ready: Vec<_> =
            self.running.iter_mut().filter(|(_, generation)| generation.lane() == Some(lane)).collect();
        ready.sort_by_key(|(_, generation)| generation.last_turn);
        let mut decoding = Vec::new();
        for (&job, generation) in ready {
            let past = generation.charged_context(&decoding);
            let most = (generation.tokens.len() - generation.computed).min(MAX_LLM_TOKENS - batch.load.units as usize);
            let fitting = (1..=most).take_while(|&count| batch.fits(Load::tokens(past, count))).last();
            let count = fitting.unwrap_or(most.min(BLOCK_TOKENS));
            if count > 0 && batch.offer(job, count, Load::tokens(past, count)) {
                generation.last_turn = self.turn;
                decoding.extend((lane.1 == Work::Decode).then_some(&generation.blocks[..]));
            }
        }
        batch
    }

    pub fn advance(&mut self, job: JobId, count: usize) {
        let Some(generation) = self.running.get_mut(&job) else { return };
        self.changed |= generation.computed < generation.prompt;
        let full = generation.computed / BLOCK_TOKENS..(generation.computed + count) / BLOCK_TOKENS;
        generation.computed += count;
        for index in full {
            generation.prefix =
                self.pool.publish(generation.blocks[index], generation.prefix, generation.tokens.as_chunks().0[index]);
        }
    }
}
