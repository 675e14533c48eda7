//! Drives the real scheduler with a virtual clock and a table of step costs.

mod capacity;
mod host;
mod run;
mod traffic;
pub mod turns;

pub use capacity::Capacity;
pub use host::Host;

use crate::{Costs, FULL_WINDOW_S};
use run::Run;
use serde::Serialize;
use turns::{Prompts, TurnReport};

/// The wait from the end of an answer to its transcript that 95% of answers should stay within.
pub const GOAL_MS: f64 = 600.0;

/// An interview has this many answers, and listens to the reply to each for this long.
pub const TURNS: usize = 6;
pub const LISTENING_S: f64 = 10.0;

/// The scheduler's constants were chosen on seeds 1 to 3, so plans use another.
const PLANNING_SEED: u64 = 101;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub costs: Costs,
    pub host: Host,
    pub kv_blocks: usize,
    /// The most tokens that one call may use.
    pub context: usize,
    /// Speech gets the shortest window that fits it, down to this many seconds.
    pub shortest_window_s: usize,
    pub frames_a_second: f64,
    /// Whether the host finds the face in each frame.
    pub finds_faces: bool,
    pub interviews: usize,
    pub max_interviews: usize,
    /// The number of concurrent generations. As soon as one ends, another begins.
    pub generations: usize,
    /// If set, each answer gets a reply, with prompts of this kind.
    pub turns: Option<Prompts>,
    /// The turns have no button.
    pub is_hands_free: bool,
    /// All answers end at the same moments.
    pub in_step: bool,
    pub seconds: f64,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub admitted: usize,
    pub refused: usize,
    pub answers: usize,
    /// Answers that ended and never got their transcript.
    pub unanswered: usize,
    pub wait_p50_ms: f64,
    pub wait_p95_ms: f64,
    pub wait_p99_ms: f64,
    pub frames: usize,
    pub frames_dropped: usize,
    /// The number of ViT steps that processed `frames`.
    pub frame_batches: usize,
    /// The host's cores that finding faces keeps busy, on average.
    pub face_cores: f64,
    pub llm_tokens_per_second: f64,
    pub llm_tokens: ComputedTokens,
    pub replies: usize,
    pub longest_step_ms: f64,
    /// The draft transcripts that were due, and below, those that the device had time to finish.
    pub speech_drafts_due: usize,
    pub speech_drafts: usize,
    /// `None` without turns, or if the cache cannot hold one conversation.
    pub turns: Option<TurnReport>,
}

/// The tokens that the LLM's steps computed.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ComputedTokens {
    pub all: usize,
    /// Those that only filled a step up to its bucket.
    pub padding: usize,
    /// The part of the padding that was in steps of the smallest bucket, where reading the weights hides it.
    pub hidden_padding: usize,
}

impl ComputedTokens {
    fn count(&mut self, tokens: usize, costs: &Costs) {
        let computed = costs.computed_tokens(tokens);
        self.all += computed;
        self.padding += computed - tokens;
        if computed == costs.computed_tokens(1) {
            self.hidden_padding += computed - tokens;
        }
    }
}

impl Scenario {
    pub fn new(costs: Costs, kv_blocks: usize, interviews: usize) -> Self {
        let max_interviews = interviews;
        Self {
            costs,
            host: Host::MEASURED,
            kv_blocks,
            context: usize::MAX,
            shortest_window_s: FULL_WINDOW_S,
            frames_a_second: 1.0,
            finds_faces: false,
            interviews,
            max_interviews,
            generations: 4,
            turns: None,
            is_hands_free: false,
            in_step: false,
            seconds: 1200.0,
            seed: PLANNING_SEED,
        }
    }

    /// The turn scenario, in which the LLM has no other work.
    pub fn with_turns(self, prompts: Prompts) -> Self {
        Self { turns: Some(prompts), generations: 0, ..self }
    }

    pub fn hands_free(self, prompts: Prompts) -> Self {
        Self { is_hands_free: true, ..self.with_turns(prompts) }
    }

    /// The share of the interviews that ask for replies.
    pub fn replying(&self) -> f64 {
        self.turns.map_or(0.0, |_| 1.0)
    }

    pub fn run(self) -> Report {
        Run::play(self)
    }

    /// Whether this many interviews meet the latency goal: that of [`TurnReport::meets_the_goal`] with turns, and
    /// [`GOAL_MS`] without. They may lose 1% of their frames at most.
    pub fn holds(self, interviews: usize) -> bool {
        // Many interviews make enough turns in less time.
        let seconds = self.seconds.min((48_000.0 / interviews as f64).max(200.0));
        let report = Self { interviews, max_interviews: interviews, seconds, ..self }.run();
        (report.unanswered == 0 && 100 * report.frames_dropped <= report.frames)
            && match self.turns {
                Some(_) => report.turns.is_some_and(|turns| turns.meets_the_goal()),
                None => report.wait_p95_ms <= GOAL_MS,
            }
    }

    /// The most interviews, up to `most`, that the scenario [holds](Self::holds).
    pub fn most_interviews(self, most: usize) -> usize {
        // The estimate of what the device keeps up with is rough, but twice as many never fit.
        let most = most.min((2.0 * self.costs.interviews_kept_up_with(self.replying())) as usize + 1);
        if self.holds(most) { most } else { Vec::from_iter(1..most).partition_point(|&count| self.holds(count)) }
    }

    /// The same, for a scenario that is known to hold `least`. It is quick where few more fit.
    pub fn most_interviews_above(self, least: usize, most: usize) -> usize {
        let mut held = least;
        let mut stride = 1;
        while held + stride <= most && self.holds(held + stride) {
            held += stride;
            stride *= 2;
        }
        held + Vec::from_iter(held + 1..(held + stride).min(most + 1)).partition_point(|&count| self.holds(count))
    }
}

/// The nearest-rank percentile of sorted values.
pub fn percentile(sorted: &[f64], share: f64) -> f64 {
    sorted.get(((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied().unwrap_or(0.0)
}
