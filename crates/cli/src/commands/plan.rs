//! `vivad plan`

use crate::terminal::Output;
use anyhow::{Context, Result};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use vivad_engine::{
    Config, Costs, Plan, Profile, Role,
    config::Window,
    read_text,
    simulation::{
        GOAL_MS, Report, Scenario,
        turns::{FIRST_TOKEN_GOAL_MS, Prompts, REPLY_RATE_GOAL},
    },
};

const MAX_INTERVIEWS: usize = 512;

#[derive(Serialize)]
struct Planned {
    #[serde(flatten)]
    plan: Plan,
    simulation: Option<Simulated>,
}

#[derive(Serialize)]
struct Simulated {
    costs: String,
    /// The most interviews whose waits meet the goal.
    most_interviews: usize,
    configured: Report,
    /// This and `heavy_turns` are `None` without an LLM.
    turns: Option<Turns>,
    heavy_turns: Option<Turns>,
}

/// A simulation in which every answer gets a reply.
#[derive(Serialize)]
struct Turns {
    most_interviews: usize,
    configured: Report,
}

#[derive(Deserialize)]
struct Bench {
    device: String,
    costs: Costs,
}

pub async fn run(config: Config, costs: Option<PathBuf>, output: Output) -> Result<()> {
    let planned = tokio::task::spawn_blocking(move || -> Result<_> {
        let plan = Plan::predict(&config)?;
        let costs = match costs {
            Some(path) => {
                let bench: Bench = serde_json::from_str(&read_text(&path)?).with_context(|| {
                    format!("{} is not the output of a `vivad bench --json` that served", path.display())
                })?;
                Some((format!("measured on {}", bench.device), bench.costs))
            }
            // The T4 estimates hold only for the t4 profile's own models.
            None => (plan.device == "cuda" && has_t4_models(&config))
                .then(|| ("estimated for a T4".to_owned(), t4_estimate(&plan))),
        };
        let simulation = costs.zip(config.speech.as_ref()).map(|((origin, costs), speech)| {
            let interviews = config.server.max_interviews.min(MAX_INTERVIEWS);
            let scenario = Scenario {
                context: plan.context,
                fitted: speech.window == Window::Fitted,
                ..Scenario::new(costs, plan.kv_blocks(), interviews)
            };
            let turns = |prompts| {
                let scenario = config.llm.as_ref().map(|_| scenario.with_turns(prompts))?;
                Some(Turns { most_interviews: scenario.most_interviews(MAX_INTERVIEWS), configured: scenario.run() })
            };
            Simulated {
                turns: turns(Prompts::Usual),
                heavy_turns: turns(Prompts::Heavy),
                costs: origin,
                most_interviews: scenario.most_interviews(MAX_INTERVIEWS),
                configured: scenario.run(),
            }
        });
        Ok(Planned { plan, simulation })
    })
    .await??;
    output.report(&planned, || memory(&planned.plan) + &capacity(planned.simulation.as_ref()))
}

/// The T4 estimate with this plan's KV cache size for each token. The built-in figure assumes an int8 KV cache.
fn t4_estimate(plan: &Plan) -> Costs {
    let mut costs = Costs::T4_ESTIMATE;
    costs.decode.pair_ms = plan.kv_token_bytes().unwrap_or(0) as f64 / Costs::T4_KV_BYTES_A_MS;
    costs
}

fn has_t4_models(config: &Config) -> bool {
    let t4 = Profile::T4.config();
    // The owner is ignored, because conversions of one model differ only in that part of the name.
    let name = |config: &Config, role| Some(config.location(role)?.model.rsplit('/').next()?.to_owned());
    [Role::Speech, Role::Llm].into_iter().all(|role| name(config, role).is_none_or(|own| Some(own) == name(&t4, role)))
}

fn memory(plan: &Plan) -> String {
    let line = |role: &str, name: &str, bytes| format!("{role:<10} {name:<14} {:>10}\n", ByteSize(bytes).to_string());
    let mut text: String =
        plan.parts.iter().map(|part| line(part.role.map_or("", Role::name), part.name, part.bytes)).collect();
    text += &format!(
        "{} of a budget of {} on {}\n",
        line("", "total", plan.total_bytes).trim_end(),
        ByteSize(plan.budget_bytes),
        plan.device
    );
    if plan.kv_tokens > 0 {
        text += &format!("\nThe KV cache holds {} tokens, and one call may use {}.\n", plan.kv_tokens, plan.context);
        text += &format!(
            "Each adapter caches a prompt by itself: {} prompts of 5,000 tokens fit, or {} of 14,500.\n",
            plan.kv_tokens / 5000,
            plan.kv_tokens / 14_500
        );
    }
    if !plan.estimated.is_empty() {
        let roles: Vec<_> = plan.estimated.iter().map(|role| role.name()).collect();
        text += &format!("Not downloaded, so estimated from the profile's known sizes: {}.\n", roles.join(", "));
    }
    text
}

fn capacity(simulated: Option<&Simulated>) -> String {
    let Some(Simulated { costs, most_interviews, configured, turns, heavy_turns }) = simulated else {
        return "\nTo see how many interviews this can hold, pass `--costs` the output of `vivad bench --json`.".into();
    };
    let cases = [
        (turns, "With a reply to every answer"),
        (heavy_turns, "The same after a prompt of 14,500 tokens, on three adapters"),
    ];
    let cases =
        cases.into_iter().filter_map(|(turns, title)| Some(format!("\n\n{title}:\n{}", describe(turns.as_ref()?))));
    format!(
        "\nSimulated beside 4 generations, with step costs {costs}:\n\
         {}{} interviews wait {:.0} ms for a transcript (p95 {:.0} ms), and leave {:.0} LLM tokens/s.\n\
         Up to {most_interviews} keep p95 within {GOAL_MS} ms.",
        refused(configured),
        configured.admitted,
        configured.wait_p50_ms,
        configured.wait_p95_ms,
        configured.llm_tokens_per_second
    ) + &cases.collect::<String>()
}

fn refused(Report { admitted, refused, .. }: &Report) -> String {
    match refused {
        0 => String::new(),
        _ => format!("Admission refuses {refused} of the {} in `server.max_interviews`.\n", admitted + refused),
    }
}

fn describe(Turns { most_interviews, configured }: &Turns) -> String {
    let Some(turns) = &configured.turns else { return "One such conversation is longer than a call may be.".into() };
    // A reply that the simulation never finishes has a rate of zero, and its waits only measure the simulation's length.
    let waits = if turns.rate_p5 == 0.0 {
        format!("{} interviews are too many: the replies fall ever further behind.", configured.admitted)
    } else {
        format!(
            "{} interviews: transcript p50 {:.0} ms, p95 {:.0} ms; {turns}.\n\
             The device has time for {} of {} drafts of speech.",
            configured.admitted,
            configured.wait_p50_ms,
            configured.wait_p95_ms,
            configured.speech_drafts,
            configured.speech_drafts_due
        )
    };
    let refused = refused(configured);
    format!(
        "{refused}{waits}\nUp to {most_interviews} keep the first token's p95 within {FIRST_TOKEN_GOAL_MS} ms, and 95% of replies at {REPLY_RATE_GOAL} tokens/s."
    )
}
