//! Which generations hold KV blocks: admission, blocks on demand, and preemption.
//!
//! A generation is admitted with blocks for the tokens that it has, and takes one more whenever it outgrows them. When
//! none is free, the youngest generation of the lowest priority is preempted: it gives its blocks up, waits again, and
//! later recomputes whatever the prefix cache has lost by then.

mod batch;
mod generation;

pub use batch::{Chunk, LlmBatch};
pub use generation::Generation;

use crate::{BLOCK_TOKENS, JobId, LeaseId, MAX_SEQUENCES, Owner, Priority, blocks::Pool};
use std::collections::BTreeMap;

/// A live reply with more tokens than this to prefill drops to `Priority::Reply`, or it would delay the transcripts of
/// other interviews.
const LONGEST_AWAITED_PREFILL: usize = 256;

pub struct Generations {
    pool: Pool,
    waiting: BTreeMap<JobId, Generation>,
    running: BTreeMap<JobId, Generation>,
    /// Whether anything has happened that could let a waiting generation be admitted.
    changed: bool,
    steps: u64,
    pub preemptions: u64,
}

impl Generations {
    pub fn new(blocks: usize) -> Self {
        Self {
            pool: Pool::new(blocks),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            changed: false,
            steps: 0,
            preemptions: 0,
        }
    }

    pub fn forget_prefixes(&mut self) {
        self.pool.clear();
    }

    pub fn lost_leased_blocks(&self) -> u64 {
        self.pool.lost_leased_blocks
    }

    pub fn add(&mut self, job: JobId, generation: Generation) {
        self.waiting.insert(job, generation);
        self.changed = true;
    }

    pub fn get(&self, job: JobId) -> Option<&Generation> {
        self.running.get(&job)
    }

    pub fn extend(&mut self, job: JobId, tokens: &[u32], drafts: Vec<Vec<u32>>) {
        self.changed |= self.waiting.contains_key(&job);
        if let Some(generation) = self.running.get_mut(&job).or(self.waiting.get_mut(&job)) {
            generation.tokens.extend(tokens);
            generation.drafts = drafts;
            generation.awaits_tokens &= tokens.is_empty();
        }
    }

    pub fn set_priority(&mut self, job: JobId, priority: Priority) {
        self.changed |= self.waiting.contains_key(&job) || self.running.contains_key(&job);
        if let Some(waiting) = self.waiting.get_mut(&job) {
            waiting.priority = priority;
        } else if let Some(running) = self.running.get_mut(&job) {
            let may_be_awaited = !running.is_decoding && running.uncomputed() <= LONGEST_AWAITED_PREFILL;
            running.priority = if may_be_awaited { priority } else { priority.max(Priority::Reply) };
        }
    }

    pub fn hold(&mut self, job: JobId, is_held: bool) {
        self.changed |= self.waiting.contains_key(&job);
        if let Some(generation) = self.running.get_mut(&job).or(self.waiting.get_mut(&job)) {
            generation.awaits_tokens = is_held;
        }
    }

    pub fn blocks(&self) -> usize {
        self.pool.size()
    }

    pub fn remove(&mut self, job: JobId) {
        if let Some(generation) = self.running.remove(&job).or_else(|| self.waiting.remove(&job)) {
            if let Some(lease) = generation.lease {
                self.pool
                    .move_lease(lease, &self.pool.find(generation.salt, generation.owner, &generation.tokens).blocks);
            }
            self.pool.release(&generation.blocks);
            self.changed = true;
        }
    }

    pub fn lease_blocks(&mut self, job: JobId, lease: LeaseId) {
        self.waiting.entry(job).and_modify(|generation| generation.lease = Some(lease));
        self.pool.open_lease(lease);
    }

    pub fn set_owner(&mut self, job: JobId, owner: Owner) {
        self.waiting.entry(job).and_modify(|generation| generation.owner = owner);
    }

    pub fn charge_adapter(&mut self, job: JobId) {
        self.waiting.entry(job).and_modify(|generation| generation.has_adapter = true);
    }

    pub fn end_lease(&mut self, lease: LeaseId) {
        self.pool.end_lease(lease);
    }

    pub fn blocks_used(&self) -> usize {
        self.pool.size() - self.pool.available()
    }

    pub fn ready(&self) -> impl Iterator<Item = Priority> {
        self.running.values().filter(|generation| !generation.awaits_tokens).map(|generation| generation.priority)
    }

    pub fn advance(&mut self, chunk: &Chunk) {
        let Some(generation) = self.running.get_mut(&chunk.job) else { return };
        // A waiting generation may have been held back for a block that this fills.
        self.changed |= generation.computed % BLOCK_TOKENS + chunk.tokens >= BLOCK_TOKENS;
        generation.advance(chunk.tokens, &mut self.pool);
        generation.awaits_tokens = generation.uncomputed() == 0;
        generation.is_decoding |= generation.awaits_tokens;
        if generation.is_decoding {
            generation.priority = generation.priority.max(Priority::Reply);
        }
    }

    pub fn accept_drafts(&mut self, job: JobId, count: usize) {
        let Some(generation) = self.running.get_mut(&job) else { return };
        let accepted = std::mem::take(&mut generation.drafts)[..count].concat();
        generation.tokens.extend(&accepted);
        generation.advance(accepted.len(), &mut self.pool);
    }

    /// Gives every running generation KV blocks for all of its tokens, preempting where needed, and then admits waiting
    /// ones.
    pub fn allocate(&mut self) {
        for job in self.by_rank() {
            while let Some(generation) = self.running.get_mut(&job) {
                if self.pool.grow(generation.missing_blocks(0), &mut generation.blocks) {
                    break;
                }
                self.by_rank().last().into_iter().for_each(|&victim| self.preempt(victim));
            }
        }
        if std::mem::take(&mut self.changed) {
            self.admit();
        }
    }

    /// The running generations by priority and then by age. The last one is the first to be preempted.
    fn by_rank(&self) -> Vec<JobId> {
        let mut jobs: Vec<_> = self.running.keys().copied().collect();
        jobs.sort_by_key(|job| self.running[job].priority);
        jobs
    }

    fn preempt(&mut self, job: JobId) {
        let Some(mut generation) = self.running.remove(&job) else { return };
        self.pool.release(&std::mem::take(&mut generation.blocks));
        self.waiting.insert(job, Generation { computed: 0, was_preempted: true, is_decoding: false, ..generation });
        self.preemptions += 1;
        self.changed = true;
    }

    /// Admits live replies first, and then the others in order of arrival, skipping any that do not fit. One background
    /// call at a time keeps its place in that order. Further ones, and prompts that are prefilled ahead of their reply,
    /// come last and must leave a quarter of the KV blocks and of the sequence slots free.
    fn admit(&mut self) {
        let in_background = |generation: &Generation| generation.priority == Priority::Background;
        let mut has_background = self.running.values().any(in_background);
        let waiting = self.waiting.iter().filter(|(_, generation)| !generation.awaits_tokens);
        let mut yields = |generation: &Generation| {
            generation.priority == Priority::Spare
                || (in_background(generation) && std::mem::replace(&mut has_background, true))
        };
        let mut order: Vec<_> =
            waiting.map(|(&job, generation)| (yields(generation), !generation.is_live(), job)).collect();
        order.sort();
        for (yields, _, job) in order {
            self.try_admit(job, yields);
        }
    }

    /// Admits the generation if it fits. A call that was skipped preempts the later calls that overtook it, as soon as
    /// that frees enough, so that a stream of small calls cannot starve a large one. A live reply may preempt any call
    /// that is not live.
    fn try_admit(&mut self, job: JobId, yields: bool) {
        let generation = &self.waiting[&job];
        let mut overtakers = self.by_rank();
        overtakers.retain(|id| {
            let other = &self.running[id];
            (generation.is_live() && !other.is_live())
                || (!yields && *id > job && other.priority >= generation.priority)
        });
        let spare = |total: usize| if yields { total / 4 } else { 0 };
        let places = MAX_SEQUENCES - spare(MAX_SEQUENCES);
        if self.running.len() - overtakers.len() >= places {
            return;
        }
        // The last token is always computed, because its logits are needed.
        let hit = self.pool.find(generation.salt, generation.owner, &generation.tokens[..generation.tokens.len() - 1]);
        let cached = hit.blocks.len() * BLOCK_TOKENS;
        if self.running.values().any(|other| other.will_compute(generation, cached + BLOCK_TOKENS)) {
            return;
        }
        let count = generation.missing_blocks(0);
        let has_room_without = |victims: &[JobId]| {
            let others = self.running.len() - victims.len();
            let released = victims.iter().map(|victim| &self.running[victim].blocks[..]);
            // One free block is kept for each other running generation, or this one would be preempted as soon as they
            // grow.
            others < places && self.pool.has_room(&hit, count + others.max(spare(self.pool.size())), released)
        };
        let victims = |count: usize| &overtakers[overtakers.len() - count..];
        if !has_room_without(&overtakers) {
            return;
        }
        let fewest = (0..overtakers.len()).find(|&count| has_room_without(victims(count))).unwrap_or(overtakers.len());
        victims(fewest).iter().for_each(|&victim| self.preempt(victim));

        let Some(mut generation) = self.waiting.remove(&job) else { return };
        generation.blocks = self.pool.share(&hit);
        self.pool.grow(generation.missing_blocks(0), &mut generation.blocks);
        generation.computed = cached;
        generation.prefix = hit.prefix;
        if generation.uncomputed() > LONGEST_AWAITED_PREFILL {
            generation.priority = generation.priority.max(Priority::Reply);
        }
        if !generation.was_preempted {
            generation.cached = cached;
        }
        self.running.insert(job, generation);
    }
}
