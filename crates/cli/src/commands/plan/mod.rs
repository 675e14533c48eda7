//! `vivad plan`

mod capacity;

use crate::{options::Source, terminal::Output};
use anyhow::Result;
use bytesize::ByteSize;
use capacity::{Alternative, Case, Measured, Simulated};
use serde::Serialize;
use std::path::PathBuf;
use vivad_engine::{
    Plan, Role, predict_plan,
    simulation::{
        GOAL_MS, Report,
        turns::{FIRST_TOKEN_GOAL_MS, Prompts, REPLY_RATE_GOAL},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Simulate with the step costs in this output of `vivad bench --json`
    #[arg(long, value_name = "FILE")]
    costs: Option<PathBuf>,
    #[command(flatten)]
    traffic: Traffic,
}

#[derive(clap::Args)]
struct Traffic {
    /// Tokens of the prompt that interviews share, such as a system prompt and tools [default: 1500]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=1_000_000))]
    prompt_tokens: Option<u32>,
    /// Adapters that the interviews are spread over [default: those of the config, or 3]
    #[arg(long, value_name = "N")]
    adapters: Option<u8>,
    /// Frames a second that each interview sends
    #[arg(long, value_name = "RATE", default_value_t = 1.0, value_parser = frame_rate)]
    frame_rate: f64,
}

fn frame_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.0..=30.0).contains(rate)).ok_or("it takes a number from 0 to 30")
}

#[derive(Serialize)]
struct Planned {
    #[serde(flatten)]
    plan: Plan,
    simulation: Option<Simulated>,
}

pub async fn run(Arguments { source, costs, traffic }: Arguments, output: Output) -> Result<()> {
    let config = source.config()?;
    let planned = tokio::task::spawn_blocking(move || -> Result<_> {
        let plan = predict_plan(&config)?;
        let measured = costs.as_deref().map(Measured::read).transpose()?;
        Ok(Planned { simulation: capacity::simulate(config, &plan, measured, &traffic), plan })
    })
    .await??;
    output.report(&planned, || memory(&planned.plan) + &capacity(planned.simulation.as_ref()))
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
    let Some(Simulated {
        costs,
        prompts,
        frames_a_second,
        speech,
        turns,
        hands_free_turns,
        heavy_turns,
        cards,
        changes,
    }) = simulated
    else {
        return "\nTo see how many interviews this can hold, pass `--costs` the output of `vivad bench --json`.".into();
    };
    let Case { most_interviews, configured } = speech;
    let mut text = format!(
        "\nSimulated with step costs {costs}, at a frame rate of {frames_a_second}.\n\n\
         Without replies, beside 4 generations:\n\
         {}{} interviews wait {:.0} ms for a transcript (p95 {:.0} ms), and leave {:.0} LLM tokens/s.\n\
         Up to {most_interviews} keep p95 within {GOAL_MS} ms.",
        refused(configured),
        configured.admitted,
        configured.wait_p50_ms,
        configured.wait_p95_ms,
        configured.llm_tokens_per_second
    );
    if configured.face_cores > 0.0 {
        text += &format!("\nFinding their faces keeps {:.1} of the host's cores busy.", configured.face_cores);
    }
    if let Some(turns) = turns {
        text += &describe(*prompts, turns);
    }
    for Alternative { name, most_interviews } in cards {
        text += &format!("\n  {most_interviews:>3} on a T4 that runs {name}");
    }
    for Alternative { name, most_interviews } in changes {
        text += &format!("\n  {most_interviews:>3} with {name}");
    }
    if let Some(Case { most_interviews, configured: Report { admitted, turns: Some(turns), unanswered: 0, .. } }) =
        hands_free_turns
    {
        text += &format!(
            "\n\nThe same with no button, counted from the last word:\n{admitted} interviews: {turns}.\n\
             Up to {most_interviews} keep the first token's p95 within {} ms, and 95% of replies at {REPLY_RATE_GOAL} tokens/s.",
            turns.goal_ms()
        );
    }
    if let Some(heavy) = heavy_turns.as_ref().filter(|_| *prompts != Prompts::HEAVY) {
        text += &describe(Prompts::HEAVY, heavy);
    }
    text
}

fn refused(Report { admitted, refused, .. }: &Report) -> String {
    match refused {
        0 => String::new(),
        _ => format!("Admission refuses {refused} of the {} in `server.max_interviews`.\n", admitted + refused),
    }
}

fn describe(Prompts { shared_tokens, adapters }: Prompts, Case { most_interviews, configured }: &Case) -> String {
    let model = match adapters {
        0 => "the base model".into(),
        1 => "one adapter".into(),
        _ => format!("each of {adapters} adapters"),
    };
    let title = format!("\n\nWith a reply to every answer, after a prompt of {shared_tokens} tokens on {model}:\n");
    let Some(turns) = &configured.turns else { return title + "One such conversation is longer than a call may be." };
    // A reply that the simulation never finishes has a rate of zero, and its waits only measure the simulation's length.
    let waits = if turns.rate_p5 == 0.0 || configured.unanswered > 0 {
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
        "{title}{refused}{waits}\nUp to {most_interviews} keep the first token's p95 within {FIRST_TOKEN_GOAL_MS} ms, \
         and 95% of replies at {REPLY_RATE_GOAL} tokens/s."
    )
}
