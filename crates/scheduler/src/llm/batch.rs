//! The token budget: how many tokens each running generation gets in one step.
//!
//! Decodes go first, then their draft tokens, and chunked prefill fills the rest of the step's time, the oldest prompt
//! first. Live replies are in every step. Rows that cost next to nothing then go to work of a lower priority.
//! Where the device pads a step to a bucket of tokens, the cost model knows it, so steps end where a bucket does.
//!
//! The exception is a burst, when many ended answers queue. A step for a first token then carries no other work, which
//! would delay all of those answers.

use super::{Generation, Generations};
use crate::{BLOCK_TOKENS, JobId, Load, MAX_LLM_TOKENS, MAX_LOGIT_ROWS, Priority, costs::Budget};

/// The oldest prompt prefills this many tokens even in a step that decodes fill, so that it never starves.
const MIN_PREFILL: usize = BLOCK_TOKENS;
/// Prefill may make a step this many times as long as its decodes alone would.
const PREFILL_STRETCH: f64 = 2.0;
/// A first token's prefill is quickest in one step. It may take a whole one while the replies that it holds up have up
/// to this much context, which is about four usual ones. More replies, or longer ones, are near their slowest rate, and
/// it may then stretch their step by only `CROWDED_STRETCH`. Both were chosen in the simulation, on a T4's costs.
const UNCROWDED_CONTEXT: f64 = 13_200.0;
const CROWDED_STRETCH: f64 = 1.35;
/// Work of a lower priority may make a step this many times as long. That leaves room on a GPU, where reading the
/// weights takes as long as computing about 20 rows, and a bucket has 24.
const SPARE_ROWS_STRETCH: f64 = 1.12;

pub struct LlmBatch {
    pub chunks: Vec<Chunk>,
    /// What one more row would cost this step, as a share of the time that a reply's token takes. A draft token is
    /// worth computing if its probability of acceptance is above this.
    pub draft_row_cost: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub job: JobId,
    /// How many of the generation's tokens to compute. If that reaches the last, a token is sampled after it.
    pub tokens: usize,
    /// How many of the generation's runs of draft tokens follow. A token is sampled after each run.
    pub drafts: usize,
}

impl Generations {
    pub fn take(&mut self, priority: Priority, is_burst: bool, budget: &mut Budget) -> LlmBatch {
        self.steps += 1;
        let takes_riders = !(is_burst && priority == Priority::Awaited);
        let is_live_step = priority <= Priority::Reply && takes_riders;
        let mut decodes =
            self.ready_jobs(|one| is_decode(one) && (one.priority == priority || (takes_riders && one.is_live())));
        let mut prefills =
            self.ready_jobs(|one| !is_decode(one) && (one.priority == priority || (is_live_step && one.is_live())));
        // The least recently served decodes go first, so that they take turns if not all of them fit.
        decodes.sort_by_key(|job| (self.running[job].priority != priority, self.running[job].last_step));
        prefills.sort_by_key(|job| self.running[job].priority);

        let mut chunks = Vec::new();
        let limit_ms = budget.limit_ms;
        if let Some(&oldest) = prefills.first() {
            let oldest = &self.running[&oldest];
            let least = oldest.load_of(oldest.uncomputed().min(MIN_PREFILL), oldest.computed);
            budget.limit_ms -= budget.costs.most_added_by(least);
        }
        self.add_decodes(&decodes, &mut chunks, budget);
        let draft_row_cost = self.draft_row_cost(&chunks, budget);
        self.add_drafts(&mut chunks, budget);

        budget.limit_ms = limit_ms;
        if !chunks.is_empty() {
            let stretch = match priority {
                Priority::Awaited if budget.load.context <= UNCROWDED_CONTEXT => f64::INFINITY,
                Priority::Awaited => CROWDED_STRETCH,
                _ => PREFILL_STRETCH,
            };
            budget.limit_ms = limit_ms.min(stretch * budget.milliseconds_with(Load::default()));
        }
        self.add_prefills(&prefills, MIN_PREFILL, &mut chunks, budget);

        budget.limit_ms = limit_ms.min(SPARE_ROWS_STRETCH * budget.milliseconds_with(Load::default()));
        if is_live_step {
            self.add_decodes(
                &self.ready_jobs(|one| is_decode(one) && one.priority == Priority::Normal),
                &mut chunks,
                budget,
            );
        }
        if priority < Priority::Spare && takes_riders {
            self.add_prefills(&self.ready_jobs(|one| one.priority == Priority::Spare), 0, &mut chunks, budget);
        }
        for chunk in &chunks {
            self.running.entry(chunk.job).and_modify(|generation| generation.last_step = self.steps);
        }
        LlmBatch { chunks, draft_row_cost }
    }

    fn ready_jobs(&self, is_wanted: impl Fn(&Generation) -> bool) -> Vec<JobId> {
        self.running.iter().filter(|(_, one)| !one.awaits_tokens && is_wanted(one)).map(|(&job, _)| job).collect()
    }

    fn add_decodes(&self, decodes: &[JobId], chunks: &mut Vec<Chunk>, budget: &mut Budget) {
        for &job in decodes {
            let tokens = self.running[&job].uncomputed();
            let load = self.running[&job].load_of(tokens, self.charged_context(job, chunks));
            if has_rows(budget, load, MIN_PREFILL) && budget.offer(load) {
                chunks.push(Chunk { job, tokens, drafts: 0 });
            }
        }
    }

    /// The context that a generation is charged for, in a step that has `others` already.
    fn charged_context(&self, job: JobId, others: &[Chunk]) -> usize {
        self.running[&job].charged_context(others.iter().map(|other| &self.running[&other.job]))
    }

    /// The marginal cost of a draft row. It is averaged over a few rows, because a GPU's first ones are free and its
    /// later ones are not.
    fn draft_row_cost(&self, decodes: &[Chunk], budget: &Budget) -> f64 {
        const ROWS: usize = 4;
        let context = decodes.iter().map(|decode| self.running[&decode.job].computed).max().unwrap_or(0);
        let count = decodes.len().max(1);
        let rows = Load { logit_rows: (ROWS * count) as f64, ..Load::more_tokens(context, ROWS * count) };
        let now = budget.milliseconds_with(Load::default()).max(1e-6);
        (budget.milliseconds_with(rows) - now) / (ROWS as f64 * now)
    }

    /// Each reply gets its first draft before any gets its second. Draft tokens take only available KV blocks, and
    /// never cause a preemption.
    fn add_drafts(&mut self, decodes: &mut [Chunk], budget: &mut Budget) {
        for depth in 0.. {
            let mut added = false;
            for decode in decodes.iter_mut().filter(|decode| decode.drafts == depth) {
                let Some(generation) = self.running.get_mut(&decode.job) else { continue };
                let Some(draft) = generation.drafts.get(depth) else { continue };
                let load = generation.adapted(Load::more_tokens(generation.tokens.len(), draft.len()).with_logits());
                let drafted = generation.drafts[..=depth].iter().map(Vec::len).sum();
                if has_rows(budget, load, MIN_PREFILL)
                    && budget.fits(load)
                    && self.pool.grow(generation.missing_blocks(drafted), &mut generation.blocks)
                {
                    budget.spend(load);
                    decode.drafts += 1;
                    added = true;
                }
            }
            if !added {
                return;
            }
        }
    }

    /// Adds prefill chunks in order until the budget is spent. The first prompt gets `least_tokens` whatever they cost.
    fn add_prefills(&self, prefills: &[JobId], least_tokens: usize, chunks: &mut Vec<Chunk>, budget: &mut Budget) {
        for (index, &job) in prefills.iter().enumerate() {
            let uncomputed = self.running[&job].uncomputed();
            let context = self.charged_context(job, chunks);
            let load_of = |count: usize| self.running[&job].load_of(count, context);
            let fits = |count: usize| has_rows(budget, load_of(count), 0) && budget.fits(load_of(count));
            let least = if index == 0 { uncomputed.min(least_tokens) } else { 0 };
            let mut tokens = largest(uncomputed.min(MAX_LLM_TOKENS), fits).max(least);
            // The rest of the bucket is computed anyway, so it is filled, unless its attention makes the step too long.
            let others = budget.load.units as usize;
            let filled = (budget.costs.computed_tokens(others + tokens) - others).min(uncomputed);
            if filled > tokens
                && has_rows(budget, load_of(filled), 0)
                && budget.milliseconds_with(load_of(filled)) <= budget.costs.step_ms
            {
                tokens = filled;
            }
            if tokens > 0 {
                budget.spend(load_of(tokens));
                chunks.push(Chunk { job, tokens, drafts: 0 });
            }
            if tokens < uncomputed {
                return;
            }
        }
    }
}

/// The largest count up to `most` that fits, where every count below one that fits does too.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut too_many) = (0, most + 1);
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle) { fitting = middle } else { too_many = middle }
    }
    fitting
}

/// Whether the generation is scheduled as a decode. A long run of grammar-forced tokens is scheduled as a prefill.
fn is_decode(generation: &Generation) -> bool {
    generation.is_decoding && generation.uncomputed() <= MIN_PREFILL
}

/// Whether the step's limits on tokens and rows of logits allow `load`, with room left for a prefill of `reserved`
/// tokens.
fn has_rows(budget: &Budget, load: Load, reserved: usize) -> bool {
    let total = budget.load + load;
    total.units as usize + reserved <= MAX_LLM_TOKENS && total.logit_rows as usize + reserved.min(1) <= MAX_LOGIT_ROWS
}
