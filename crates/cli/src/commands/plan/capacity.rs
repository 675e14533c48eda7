//! How many interviews a config holds, by simulation, and what would hold more.

use super::Traffic;
use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use std::path::Path;
use vivad_engine::{
    Config, Costs, MAX_SIMULATED_INTERVIEWS, Plan, Profile, Role, T4, T4Settings, assumed_prompts,
    config::{Kernels, KvCache, Precision, Window},
    predict_plan, read_text, scenario,
    simulation::{Capacity, Report, Scenario, turns::Prompts},
};

#[derive(Serialize)]
pub struct Simulated {
    pub costs: String,
    pub prompts: Prompts,
    pub frames_a_second: f64,
    /// Interviews without replies.
    #[serde(flatten)]
    pub speech: Case,
    /// This and the next two are `None` without an LLM.
    pub turns: Option<Case>,
    pub hands_free_turns: Option<Case>,
    pub heavy_turns: Option<Case>,
    /// The count for `turns` on a T4 that runs hotter or cooler. It is empty for measured costs.
    pub cards: Vec<Alternative>,
    /// The changes that would each raise that count, the best first.
    pub changes: Vec<Alternative>,
}

#[derive(Serialize)]
pub struct Case {
    /// The most interviews whose waits meet the goal.
    pub most_interviews: usize,
    /// A run of `server.max_interviews` interviews, as far as admission lets them in.
    pub configured: Report,
}

#[derive(Serialize)]
pub struct Alternative {
    pub name: String,
    pub most_interviews: usize,
}

#[derive(Clone, Deserialize)]
pub struct Measured {
    device: String,
    costs: Costs,
}

impl Measured {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&read_text(path)?)
            .with_context(|| format!("{} is not the output of a `vivad bench --json` that served", path.display()))
    }
}

/// All that a simulation is made from.
#[derive(Clone)]
struct Setup {
    config: Config,
    plan: Plan,
    measured: Option<Measured>,
    card: T4,
    prompts: Prompts,
    frames_a_second: f64,
}

/// `None` where there is no speech, or nothing is known of the costs.
pub fn simulate(config: Config, plan: &Plan, measured: Option<Measured>, traffic: &Traffic) -> Option<Simulated> {
    if config.speech.is_none() || (measured.is_none() && !has_t4_estimates(&config, plan)) {
        return None;
    }
    let usual = assumed_prompts(&config);
    let prompts = Prompts {
        shared_tokens: traffic.prompt_tokens.map_or(usual.shared_tokens, |tokens| tokens as usize),
        adapters: traffic.adapters.map_or(usual.adapters, usize::from),
    };
    let frames_a_second = if config.vision.is_some() { traffic.frame_rate } else { 0.0 };
    let setup = Setup { config, plan: plan.clone(), measured, card: T4::TYPICAL, prompts, frames_a_second };
    let with_llm = |prompts| setup.config.llm.as_ref().map(|_| setup.case(setup.scenario().with_turns(prompts)));
    let hands_free = || setup.config.llm.as_ref().map(|_| setup.case(setup.scenario().hands_free(prompts)));
    let ((turns, hands_free_turns), (speech, heavy_turns)) = rayon::join(
        || rayon::join(|| with_llm(prompts), hands_free),
        || rayon::join(|| setup.case(setup.scenario()), || with_llm(Prompts::HEAVY)),
    );
    let most = turns.as_ref().map(|turns| turns.most_interviews);
    Some(Simulated {
        costs: match &setup.measured {
            Some(measured) => format!("measured on {}", measured.device),
            None => "estimated for a T4".into(),
        },
        cards: if most.is_some() && setup.measured.is_none() { setup.other_cards() } else { Vec::new() },
        changes: most.map(|most| setup.better_changes(most)).unwrap_or_default(),
        prompts,
        frames_a_second,
        speech,
        turns,
        hands_free_turns,
        heavy_turns,
    })
}

/// The estimates hold only for the t4 profile's own models, on the fused kernels.
fn has_t4_estimates(config: &Config, plan: &Plan) -> bool {
    let t4 = Profile::T4.config();
    // The owner is ignored, because conversions of one model differ only in that part of the name.
    let name = |config: &Config, role| Some(config.location(role)?.model.rsplit('/').next()?.to_owned());
    let is_same = |role| name(config, role).is_none_or(|own| Some(own) == name(&t4, role));
    plan.device == "cuda" && config.device.kernels != Kernels::Plain && is_same(Role::Speech) && is_same(Role::Llm)
}

impl Setup {
    fn scenario(&self) -> Scenario {
        let costs = match &self.measured {
            Some(measured) => measured.costs,
            None => self.card.costs(T4Settings {
                speech_is_w8a8: self.config.speech.as_ref().is_some_and(|own| own.precision.is_eight_bit()),
                vision_is_w8a8: self.config.vision.as_ref().is_some_and(|own| own.precision.is_eight_bit()),
                kv_token_bytes: self.plan.kv_token_bytes().unwrap_or(0),
            }),
        };
        Scenario { frames_a_second: self.frames_a_second, ..scenario(&self.config, &self.plan, costs) }
    }

    fn turns(&self) -> Scenario {
        self.scenario().with_turns(self.prompts)
    }

    fn case(&self, scenario: Scenario) -> Case {
        let most_interviews = scenario.most_interviews(MAX_SIMULATED_INTERVIEWS);
        let is_gpu = self.measured.as_ref().is_none_or(|measured| measured.device.starts_with("cuda"));
        let max_interviews = match scenario.turns {
            Some(_) if is_gpu && most_interviews > 0 => most_interviews,
            None if is_gpu => Capacity::without_replies(scenario) as usize,
            _ => Capacity::keeping_up(&scenario.costs).interviews(scenario.replying()),
        };
        Case { most_interviews, configured: Scenario { max_interviews: max_interviews.max(1), ..scenario }.run() }
    }

    fn other_cards(&self) -> Vec<Alternative> {
        let on = |card: T4| Alternative {
            name: format!("{} ({} MHz, {} GB/s)", card.name, card.clock_mhz, card.gigabytes_a_second),
            most_interviews: Self { card, ..self.clone() }.turns().most_interviews(MAX_SIMULATED_INTERVIEWS),
        };
        [T4::HOT, T4::COOL].into_par_iter().map(on).collect()
    }

    fn better_changes(&self, most: usize) -> Vec<Alternative> {
        let tried = self.changes().into_par_iter().map(|(name, setup)| Alternative {
            name,
            most_interviews: setup.turns().most_interviews_above(most, MAX_SIMULATED_INTERVIEWS),
        });
        let mut better: Vec<_> = tried.filter(|change| change.most_interviews > most).collect();
        better.sort_by_key(|change| std::cmp::Reverse(change.most_interviews));
        better
    }

    /// Each change that could be made to the config or to the traffic, with its result.
    fn changes(&self) -> Vec<(String, Self)> {
        let mut changes = Vec::new();
        let mut set = |name: &str, change: fn(&mut Config) -> Option<()>| {
            let mut config = self.config.clone();
            if change(&mut config).is_some()
                && config != self.config
                && let Ok(plan) = predict_plan(&config)
            {
                changes.push((name.to_owned(), Self { config, plan, ..self.clone() }));
            }
        };
        set("`speech.window = \"reduced\"`", |config| {
            config
                .speech
                .as_mut()
                .filter(|speech| speech.window == Window::Full)
                .map(|speech| speech.window = Window::Reduced)
        });
        set("`speech.window = \"fitted\"`, which makes more errors", |config| {
            config.speech.as_mut().map(|speech| speech.window = Window::Fitted)
        });
        set("`llm.kv_cache = \"int8\"`", |config| config.llm.as_mut().map(|llm| llm.kv_cache = KvCache::Int8));
        // Measured costs say nothing of another precision.
        if self.measured.is_none() {
            set("`speech.precision = \"int8\"`", |config| {
                config.speech.as_mut().map(|speech| speech.precision = Precision::Int8)
            });
            set("`vision.precision = \"int8\"`", |config| {
                config.vision.as_mut().map(|vision| vision.precision = Precision::Int8)
            });
        }
        let Self { prompts, frames_a_second, .. } = *self;
        if frames_a_second > 0.0 {
            let frames_a_second = frames_a_second / 2.0;
            changes.push((format!("a frame rate of {frames_a_second}"), Self { frames_a_second, ..self.clone() }));
        }
        if prompts.adapters > 1 {
            let prompts = Prompts { adapters: 1, ..prompts };
            changes.push(("all interviews on one adapter".into(), Self { prompts, ..self.clone() }));
        }
        if prompts.shared_tokens > Prompts::USUAL.shared_tokens {
            let prompts = Prompts { shared_tokens: prompts.shared_tokens / 2, ..prompts };
            changes.push((format!("a prompt of {} tokens", prompts.shared_tokens), Self { prompts, ..self.clone() }));
        }
        changes
    }
}
