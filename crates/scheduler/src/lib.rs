//! What runs next, which cache blocks it gets, and what fits in memory.
//!
//! Plain numbers only: no tensors, no clock, and no other vivad crate. The device thread and the simulation drive
//! the same code.

mod batches;
mod blocks;
mod costs;
mod generations;
mod memory;
mod shares;
pub mod simulation;
mod speech;

pub use blocks::{BLOCK_TOKENS, Salt};
pub use costs::{Cost, Costs, Load, Work};
pub use generations::Generation;
pub use memory::{KvDemand, KvPlan, Shortfall, plan_kv};
pub use speech::{FULL_WINDOW_S, SEGMENT_S, SPEECH_SLOTS, TOKENS_PER_SECOND, fitted_window_s};

use batches::Batches;
use generations::Generations;
use shares::{Lane, Shares};
use speech::Speech;

pub type JobId = u64;

/// The most that one step takes, whatever its cost. The memory plan counts the workspace for these.
pub const MAX_WINDOWS: usize = 4;
pub const MAX_CROPS: usize = 32;
pub const MAX_TEXT_TOKENS: usize = 8192;
pub const MAX_LLM_TOKENS: usize = 512;
pub const MAX_SEQUENCES: usize = 32;

/// The first two always go first. The others share what is left by weight, so that none starves.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Priority {
    /// Part of a live answer that has ended.
    Awaited,
    /// Settled speech of a live answer that goes on.
    Live,
    Normal,
    /// Partials and speculation.
    Spare,
    Background,
}

/// One piece of work for the device.
pub struct Step {
    pub work: Work,
    pub parts: Vec<Part>,
    pub load: Load,
    lane: Lane,
}

#[derive(Clone, Copy)]
pub struct Part {
    pub job: JobId,
    /// For speech, the job's slot. For a generation, how many tokens to compute.
    pub value: usize,
}

pub struct Scheduler {
    pub costs: Costs,
    speech: Speech,
    crops: Batches,
    texts: Batches,
    generations: Generations,
    shares: Shares,
}

impl Scheduler {
    pub fn new(costs: Costs, kv_blocks: usize) -> Self {
        Self {
            costs,
            speech: Speech::default(),
            crops: Batches::new(MAX_CROPS),
            texts: Batches::new(MAX_TEXT_TOKENS),
            generations: Generations::new(kv_blocks),
            shares: Shares::default(),
        }
    }

    /// While interviews are open, most speech slots are kept for them.
    pub fn set_open_interviews(&mut self, count: usize) {
        self.speech.has_interviews = count > 0;
    }

    /// It is encoded once, and then decoded until it is removed.
    pub fn add_speech(&mut self, job: JobId, priority: Priority, window_s: usize) {
        self.speech.add(job, priority, window_s);
    }

    pub fn add_crop(&mut self, job: JobId, priority: Priority) {
        self.crops.add(job, priority, 1);
    }

    pub fn add_text(&mut self, job: JobId, priority: Priority, tokens: usize) {
        self.texts.add(job, priority, tokens);
    }

    /// `limit` counts the prompt and all that may follow, and must fit the pool.
    pub fn add_generation(&mut self, job: JobId, priority: Priority, salt: Salt, prompt: Vec<u32>, limit: usize) {
        self.generations.add(job, priority, salt, prompt, limit);
    }

    /// A generation runs whenever it has tokens that are not computed yet.
    pub fn extend(&mut self, job: JobId, tokens: &[u32]) {
        self.generations.extend(job, tokens);
    }

    pub fn generation(&self, job: JobId) -> Option<&Generation> {
        self.generations.get(job)
    }

    /// The answer that this speech or crop belongs to has ended.
    pub fn promote(&mut self, job: JobId) {
        self.speech.promote(job);
        self.crops.promote(job);
    }

    /// Frees whatever the job holds, whether it is done or cancelled.
    pub fn remove(&mut self, job: JobId) {
        self.speech.remove(job);
        self.crops.remove(job);
        self.texts.remove(job);
        self.generations.remove(job);
    }

    /// Blocks that running generations hold.
    pub fn kv_blocks_used(&self) -> usize {
        self.generations.blocks_used()
    }

    pub fn plan(&mut self) -> Option<Step> {
        self.generations.admit();
        let lanes = self.speech.ready().map(|priority| Lane(priority, Work::Listen));
        let lanes = lanes.chain(self.crops.ready().map(|priority| Lane(priority, Work::Crops)));
        let lanes = lanes.chain(self.texts.ready().map(|priority| Lane(priority, Work::Texts)));
        let lane = self.shares.pick(lanes.chain(self.generations.ready()))?;
        let (Lane(priority, work), costs) = (lane, &self.costs);
        let (work, batch) = match work {
            Work::Listen | Work::Spell => self.speech.take(priority, costs),
            Work::Crops => (work, self.crops.take(priority, costs.batch(work))),
            Work::Texts => (work, self.texts.take(priority, costs.batch(work))),
            Work::Prefill | Work::Decode => (work, self.generations.take(lane, costs.batch(work))),
        };
        Some(Step { work, parts: batch.parts, load: batch.load, lane })
    }

    /// The step ran, and took this long. The jobs of a step that failed are removed instead.
    pub fn commit(&mut self, step: &Step, milliseconds: f64) {
        self.shares.charge(step.lane, milliseconds);
        self.costs.of_mut(step.work).observe(step.load, milliseconds);
        if matches!(step.work, Work::Prefill | Work::Decode) {
            step.parts.iter().for_each(|part| self.generations.advance(part.job, part.value));
        }
    }
}
