//! How many interviews may be open.
//!
//! A GPU takes as many as meet the latency goal, which the simulation finds from the costs measured on that card. So
//! slower kernels, a card that has throttled and long prompts lower the count. A CPU seldom meets the goal even for one interview,
//! and takes as many as it keeps up with.

use crate::{
    InterviewOptions,
    demand::{Demand, OpenInterviews, Permit},
};
use parking_lot::Mutex;
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use vivad_config::{Config, Window};
use vivad_runtime::{Error, Plan, Result, Runtime, prepare};
use vivad_scheduler::{
    Costs, policy,
    simulation::{Capacity, Scenario, turns::Prompts},
};

/// The simulation takes no more interviews than this, and beyond it only what the device keeps up with counts.
pub const MAX_SIMULATED_INTERVIEWS: usize = 512;
const RECHECK_PERIOD: Duration = Duration::from_secs(5);
/// The simulation runs again once the device is faster or slower by this share, or the prompts have changed by this
/// many tokens.
const COST_DRIFT: f64 = 0.05;
const PROMPT_DRIFT: usize = 1000;

/// The simulation of `server.max_interviews` interviews on this config.
pub fn scenario(config: &Config, plan: &Plan, costs: Costs) -> Scenario {
    Scenario {
        context: plan.context,
        shortest_window_s: config.speech.as_ref().map_or(Window::Full, |speech| speech.window).shortest_s(),
        frames_a_second: if config.vision.is_some() { 1.0 } else { 0.0 },
        finds_faces: config.faces.is_some(),
        ..Scenario::new(costs, plan.kv_blocks(), config.server.max_interviews.min(MAX_SIMULATED_INTERVIEWS))
    }
}

/// The prompts that admission assumes at first. A config that lists no adapter may be given some by a reload.
pub fn assumed_prompts(config: &Config) -> Prompts {
    match &config.llm {
        Some(llm) if llm.adapter_slots == 0 => Prompts { adapters: 0, ..Prompts::USUAL },
        Some(llm) if !llm.adapters.is_empty() => Prompts { adapters: llm.adapters.len(), ..Prompts::USUAL },
        _ => Prompts::USUAL,
    }
}

pub struct Admission {
    pub(crate) runtime: Arc<Runtime>,
    open: OpenInterviews,
    /// `None` on a CPU, and until every model has been timed.
    simulated_capacity: Mutex<Option<Capacity>>,
    /// A running average of the tokens in the prompts of live replies.
    live_prompt_tokens: AtomicUsize,
}

impl Admission {
    pub fn new(runtime: Arc<Runtime>) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            open: OpenInterviews::default(),
            simulated_capacity: Mutex::default(),
            live_prompt_tokens: AtomicUsize::new(0),
        })
    }

    fn costs(&self) -> Costs {
        self.runtime.scheduler().costs
    }

    /// Admits an interview if the device has time for it beside the open ones. The first is always admitted.
    pub(crate) fn admit(&self, options: &InterviewOptions) -> Result<Permit> {
        let configured = self.runtime.config.server.max_interviews;
        let capacity = self.capacity();
        let permit = Permit::new(options, self.runtime.config.llm.is_some());
        let fits = |Demand { interviews, speech, replies }| {
            interviews <= configured && (interviews == 1 || capacity.share(speech, replies) <= 1.0 + 1e-6)
        };
        let Err(Demand { interviews: open, replies, .. }) = self.open.try_add(&permit, fits) else {
            permit.count_as_open(self.runtime.interviews.token());
            return Ok(permit);
        };
        let message = if open >= configured {
            format!("{open} interviews are open, and `server.max_interviews` is {configured}")
        } else {
            let work = if replies > 0.0 { "speech and replies" } else { "speech" };
            format!("{open} interviews are open, and this device has time for the {work} of no more")
        };
        Err(Error::Exhausted { message, retry: Duration::from_secs(5) })
    }

    pub(crate) fn has_time_for_provisional(&self) -> bool {
        let Demand { interviews, replies, .. } = self.open.demand();
        policy::has_time_for_provisional(&self.costs(), interviews, replies / interviews.max(1) as f64)
    }

    /// The most interviews that are admitted now, if all of them ask for replies where there is an LLM.
    pub fn interview_capacity(&self) -> usize {
        let replying = if self.runtime.config.llm.is_some() { 1.0 } else { 0.0 };
        self.capacity().interviews(replying).min(self.runtime.config.server.max_interviews)
    }

    fn capacity(&self) -> Capacity {
        let simulated = *self.simulated_capacity.lock();
        simulated.unwrap_or_else(|| Capacity::keeping_up(&self.costs()))
    }

    /// Takes note of the length of a live reply's prompt.
    pub(crate) fn observe_prompt(&self, tokens: usize) {
        let average = |before: usize| Some(if before == 0 { tokens } else { (7 * before + tokens) / 8 });
        self.live_prompt_tokens.try_update(Relaxed, Relaxed, average).ok();
    }

    /// The config's prompts, lengthened by as much as recent live replies' have been longer than the scenario's.
    fn prompts(&self) -> Prompts {
        let usual = assumed_prompts(&self.runtime.config);
        let longer = self.live_prompt_tokens.load(Relaxed).saturating_sub(usual.average_tokens());
        Prompts { shared_tokens: usual.shared_tokens + longer, ..usual }
    }

    /// On a GPU, simulates the present costs to find the capacity.
    pub async fn simulate_capacity(&self) -> Result<()> {
        let (Some(plan), Some(_), Some(_)) =
            (self.runtime.plan.get(), &self.runtime.config.speech, self.runtime.device.card())
        else {
            return Ok(());
        };
        let scenario = Scenario {
            kv_blocks: self.runtime.scheduler().kv_blocks,
            ..scenario(&self.runtime.config, plan, self.costs())
        };
        let prompts = self.prompts();
        let capacity = prepare(move || Ok(Capacity::meeting_goals(scenario, prompts))).await?;
        *self.simulated_capacity.lock() = Some(capacity);
        Ok(())
    }

    /// Keeps the capacity in step with the costs and the prompts. It never returns.
    pub async fn follow_costs(&self) {
        let now = || (self.costs().interview_load(1.0), self.prompts().shared_tokens);
        let (mut simulated_load, mut simulated_tokens) = now();
        loop {
            tokio::time::sleep(RECHECK_PERIOD).await;
            let (load, tokens) = now();
            let has_drifted =
                (load / simulated_load - 1.0).abs() > COST_DRIFT || tokens.abs_diff(simulated_tokens) > PROMPT_DRIFT;
            if has_drifted && self.simulate_capacity().await.is_ok() {
                (simulated_load, simulated_tokens) = (load, tokens);
            }
        }
    }
}
