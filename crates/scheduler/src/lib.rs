//! What runs next, which cache blocks it gets, and what fits in memory.
//!
//! Plain numbers only: no tensors, no clock, and no other vivad crate. The device thread and the simulation drive
//! the same code.

mod batches;
mod blocks;
mod costs;
mod llm;
mod memory;
pub mod policy;
mod shares;
pub mod simulation;
mod speech;
mod t4;

pub use blocks::{BLOCK_TOKENS, EVERYONE, Owner, Salt};
pub use costs::{
    Cost, Costs, FULL_WINDOW_S, Load, MAX_CROPS, MAX_TEXT_TOKENS, SEGMENT_S, SPEECH_SLOTS, TOKENS_PER_SECOND, Work,
    padded_tokens,
};
pub use llm::{Chunk, Generation, LlmBatch};
pub use memory::{KvDemand, KvPlan, Shortfall, plan_kv};
pub use speech::{SpeechSlot, fitted_window_s};
pub use t4::{T4, T4Settings};

use batches::Batches;
use llm::Generations;
use shares::{Lane, Shares};
use speech::Speech;

pub type JobId = u64;
/// Names an open interview, or a prompt that the config lists.
pub type LeaseId = u64;

/// Hard limits on the size of a step, whatever its cost. The memory plan sizes the workspace for them.
pub const MAX_WINDOWS: usize = 4;
pub const MAX_LLM_TOKENS: usize = 512;
pub const MAX_SEQUENCES: usize = 32;
pub const MAX_LOGIT_ROWS: usize = 64;

/// A live frame waits up to `FRAME_WAIT_MS` for a batch to form, or until `FRAME_BATCH` frames are queued.
const FRAME_WAIT_MS: f64 = 400.0;
const FRAME_BATCH: usize = 8;

/// `Awaited` always goes first, and `Live` goes next unless a live reply is ready. All other work shares the device by
/// weight, so that none starves.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Priority {
    /// Part of a live answer that has ended, or its reply before the first token.
    Awaited,
    /// Settled speech of a live answer that goes on.
    Live,
    /// A live reply that has begun, or whose prompt is still long, and the speech before a pause that may end an answer.
    Reply,
    /// A video frame of a live answer that goes on. Frames have their own share of the device, so it never waits in
    /// line behind photos.
    Frame,
    #[default]
    Normal,
    /// Provisional transcripts, and the prefill of a reply's prompt while the live answer goes on.
    Spare,
    Background,
}

impl Priority {
    /// Whether it is one that only a live interview's work has.
    pub fn is_for_an_interview(self) -> bool {
        !matches!(self, Self::Normal | Self::Background)
    }
}

/// One piece of work for the device.
pub struct Step {
    pub batch: Batch,
    pub load: Load,
    lane: Lane,
}

pub enum Batch {
    /// Windows for Whisper's encoder.
    Encode(Vec<SpeechSlot>),
    /// One step of Whisper's decoder.
    Decode(Vec<SpeechSlot>),
    /// Jobs that finish in one step.
    Items(Work, Vec<JobId>),
    Llm(LlmBatch),
}

impl Step {
    pub fn work(&self) -> Work {
        match self.batch {
            Batch::Encode(_) => Work::Encode,
            Batch::Decode(_) => Work::Decode,
            Batch::Items(work, _) => work,
            Batch::Llm(_) => Work::Llm,
        }
    }

    pub fn jobs(&self) -> Vec<JobId> {
        match &self.batch {
            Batch::Encode(slots) | Batch::Decode(slots) => slots.iter().map(|slot| slot.job).collect(),
            Batch::Items(_, jobs) => jobs.clone(),
            Batch::Llm(batch) => batch.chunks.iter().map(|chunk| chunk.job).collect(),
        }
    }

    /// A step with only the job at `index`. It has no load, so its time does not update the cost model.
    pub fn part(&self, index: usize) -> Self {
        let batch = match &self.batch {
            Batch::Encode(slots) => Batch::Encode(vec![slots[index]]),
            Batch::Decode(slots) => Batch::Decode(vec![slots[index]]),
            Batch::Items(work, jobs) => Batch::Items(*work, vec![jobs[index]]),
            Batch::Llm(batch) => Batch::Llm(LlmBatch { chunks: vec![batch.chunks[index]], ..*batch }),
        };
        Self { batch, load: Load::default(), lane: self.lane }
    }
}

pub struct Scheduler {
    pub costs: Costs,
    speech: Speech,
    batches: Batches,
    generations: Generations,
    shares: Shares,
    holds_frames: bool,
}

impl Scheduler {
    pub fn new(costs: Costs, kv_blocks: usize) -> Self {
        Self {
            costs,
            speech: Speech::default(),
            batches: Batches::default(),
            generations: Generations::new(kv_blocks),
            shares: Shares::default(),
            holds_frames: false,
        }
    }

    /// Sets the size of the KV pool, for a caller that learns it after construction. It drops every generation.
    pub fn set_kv_blocks(&mut self, count: usize) {
        self.generations = Generations::new(count);
    }

    /// Empties the prefix cache. No generation may be running or waiting.
    pub fn forget_prefixes(&mut self) {
        self.generations.forget_prefixes();
    }

    /// While interviews are open, most speech slots are kept for them.
    pub fn set_open_interviews(&mut self, count: usize) {
        self.speech.has_interviews = count > 0;
    }

    /// Adds a speech job, which is encoded once and then decoded until it is removed.
    pub fn add_speech(&mut self, job: JobId, priority: Priority, window_s: usize) {
        self.speech.add(job, priority, window_s);
    }

    /// Adds a job that finishes in one step, such as a crop or a text of so many tokens.
    pub fn add_item(&mut self, job: JobId, priority: Priority, work: Work, units: usize) {
        self.batches.add(job, priority, work, units);
    }

    /// The prompt and all that follows it must fit the pool. Job ids must increase in order of arrival.
    pub fn add_generation(&mut self, job: JobId, priority: Priority, salt: Salt, prompt: Vec<u32>) {
        self.generations.add(job, Generation::new(priority, salt, prompt));
    }

    /// Says who owns the blocks of a generation that was just added. Otherwise they are [`EVERYONE`]'s.
    pub fn set_owner(&mut self, job: JobId, owner: Owner) {
        self.generations.set_owner(job, owner);
    }

    /// Says that a generation that was just added runs on a LoRA adapter, which makes its tokens cost more.
    pub fn charge_adapter(&mut self, job: JobId) {
        self.generations.charge_adapter(job);
    }

    /// Once the job is removed, its cached blocks are evicted last. That lasts until the lease's next job, or its end.
    pub fn lease_blocks(&mut self, job: JobId, lease: LeaseId) {
        self.generations.lease_blocks(job, lease);
    }

    pub fn end_lease(&mut self, lease: LeaseId) {
        self.generations.end_lease(lease);
    }

    /// Appends tokens to a generation, which makes it runnable again if all its tokens were computed. `drafts` are
    /// consecutive runs of tokens, each of which is a draft token and any tokens that a grammar then forces.
    pub fn extend(&mut self, job: JobId, tokens: &[u32], drafts: Vec<Vec<u32>>) {
        self.generations.extend(job, tokens, drafts);
    }

    /// Keeps a generation that has tokens to compute out of the steps, or lets it in again.
    pub fn hold(&mut self, job: JobId, is_held: bool) {
        self.generations.hold(job, is_held);
    }

    /// Accepts the first `count` runs of draft tokens that a step computed. Call it after the step is committed.
    pub fn accept_drafts(&mut self, job: JobId, count: usize) {
        self.generations.accept_drafts(job, count);
    }

    /// A running generation. It is `None` while the generation waits for KV blocks.
    pub fn generation(&self, job: JobId) -> Option<&Generation> {
        self.generations.get(job)
    }

    /// A generation keeps the priority that it was added with.
    pub fn set_priority(&mut self, job: JobId, priority: Priority) {
        self.speech.set_priority(job, priority);
        self.batches.set_priority(job, priority);
        self.generations.set_priority(job, priority);
    }

    /// Frees whatever the job holds, whether it is done or cancelled.
    pub fn remove(&mut self, job: JobId) {
        self.speech.remove(job);
        self.batches.remove(job);
        self.generations.remove(job);
    }

    pub fn kv_blocks(&self) -> usize {
        self.generations.blocks()
    }

    /// Blocks that running generations hold.
    pub fn kv_blocks_used(&self) -> usize {
        self.generations.blocks_used()
    }

    /// Rises whenever blocks are lost that a lease was keeping.
    pub fn lost_leased_blocks(&self) -> u64 {
        self.generations.lost_leased_blocks()
    }

    /// The number of preemptions so far, in each of which a generation gave up its KV blocks.
    pub fn preemptions(&self) -> u64 {
        self.generations.preemptions
    }

    /// Whether any work of the priority `Awaited` or `Live` is ready to run.
    pub fn has_live_work(&self) -> bool {
        self.speech
            .ready()
            .chain(self.batches.ready().map(|(priority, _)| priority))
            .chain(self.generations.ready())
            .any(|priority| priority <= Priority::Live)
    }

    /// Decides whether live frames should wait for a batch until the next call, and returns the milliseconds left to
    /// wait. They wait only on a device where batching saves much: on a CPU, a crop costs as much in a batch as alone.
    pub fn hold_frames(&mut self, waited_ms: impl FnOnce(JobId) -> f64) -> Option<f64> {
        let crop_ms = |count: usize| self.costs.of(Work::Crops, Load::units(count)) / count as f64;
        let batches_pay = crop_ms(FRAME_BATCH) < 0.7 * crop_ms(1) && crop_ms(1) < FRAME_WAIT_MS / 10.0;
        let queue = self.batches.crops(Priority::Frame).filter(|&(_, count)| batches_pay && count < FRAME_BATCH);
        let left_ms = queue.map(|(oldest, _)| FRAME_WAIT_MS - waited_ms(oldest)).filter(|&left_ms| left_ms >= 1.0);
        self.holds_frames = left_ms.is_some();
        left_ms
    }

    pub fn plan(&mut self) -> Option<Step> {
        self.generations.allocate();
        let lanes = self.speech.ready().map(|priority| Lane(priority, Work::Encode));
        let items = self.batches.ready().filter(|&(priority, _)| !(self.holds_frames && priority == Priority::Frame));
        let lanes = lanes.chain(items.map(|(priority, work)| Lane(priority, work)));
        let lanes = lanes.chain(self.generations.ready().map(|priority| Lane(priority, Work::Llm)));
        let lane @ Lane(priority, work) = self.shares.pick(&lanes.collect::<Vec<_>>())?;
        let mut budget = self.costs.budget(work);
        let batch = match work {
            Work::Encode | Work::Decode => self.speech.take(priority, &mut budget),
            Work::Llm => Batch::Llm(self.generations.take(priority, self.speech.is_burst(), &mut budget)),
            _ => Batch::Items(work, self.batches.take(priority, work, &mut budget)),
        };
        Some(Step { batch, load: budget.load, lane })
    }

    /// Records that the step ran and took `milliseconds`. If a step fails, remove its jobs instead.
    pub fn commit(&mut self, step: &Step, milliseconds: f64) {
        self.shares.charge(step.lane, milliseconds);
        if step.load.units > 0.0 {
            self.costs.observe(step.work(), step.load, milliseconds);
        }
        if let Batch::Llm(batch) = &step.batch {
            for chunk in &batch.chunks {
                self.generations.advance(chunk);
            }
        }
    }
}
