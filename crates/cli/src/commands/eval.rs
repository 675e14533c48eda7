//! `vivad eval`

use crate::{
    connection::{self, Server},
    terminal::Output,
};
use anyhow::{Result, ensure};
use clap::{Args, Subcommand, value_parser};
use indicatif::{ProgressBar, ProgressFinish};
use std::path::PathBuf;
use vivad_eval::{Answers, Comparison, Failure, Run, Sampling, Summary, read_cases};

#[derive(Subcommand)]
pub enum Command {
    /// Get an answer to each case, judge it, and store the run
    Run(Box<Arguments>),
    /// Compare two runs; exit 1 on a regression, a new dangerous call or a missing case, or if nothing can be compared
    Compare {
        old: PathBuf,
        new: PathBuf,
        /// Accept a new run that lacks cases of the old
        #[arg(long)]
        allow_missing: bool,
    },
}

#[derive(Args)]
pub struct Arguments {
    /// Cases, as JSON Lines or CSV
    cases: PathBuf,
    /// Where to store the run
    #[arg(short, long = "output", value_name = "RUN")]
    output: PathBuf,
    #[command(flatten)]
    server: Server,
    /// An adapter's name, or "" for the base model [default: the server's]
    #[arg(long, value_name = "NAME")]
    adapter: Option<String>,
    /// Ask an OpenAI-compatible API instead. Its key is read from VIVAD_EVAL_API_KEY
    #[arg(long, requires = "model", group = "other", conflicts_with_all = ["address", "adapter"])]
    url: Option<String>,
    /// The model's name at that URL
    #[arg(long, requires = "url", conflicts_with_all = ["address", "adapter", "outputs", "gold"])]
    model: Option<String>,
    /// Judge these saved outputs instead
    #[arg(long, value_name = "FILE", group = "other", conflicts_with_all = ["address", "adapter"])]
    outputs: Option<PathBuf>,
    /// Judge the expected answers themselves, which shows the best score that the cases allow
    #[arg(long, group = "other", conflicts_with_all = ["address", "adapter"])]
    gold: bool,
    /// Cases at once
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u8).range(1..))]
    concurrency: u8,
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    max_tokens: u32,
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
}

pub async fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Run(arguments) => judge(*arguments, output).await,
        Command::Compare { old, new, allow_missing } => {
            let comparison = Comparison::new(&Run::read(&old)?, &Run::read(&new)?);
            output.report(&comparison, || changes(&comparison))?;
            comparison.gate(allow_missing)
        }
    }
}

async fn judge(arguments: Arguments, output: Output) -> Result<()> {
    let Arguments { cases, output: path, server, adapter, url, model, outputs, gold, max_tokens, temperature, .. } =
        arguments;
    let is_run =
        |input: &PathBuf| path.canonicalize().is_ok_and(|run| input.canonicalize().is_ok_and(|input| input == run));
    ensure!(!outputs.iter().chain([&cases]).any(is_run), "the run would overwrite {}", path.display());
    let cases = read_cases(&cases)?;
    let sampling = Sampling { temperature, max_tokens };
    let answers = match (url.zip(model), outputs) {
        (Some((url, model)), _) => {
            let key = connection::key("VIVAD_EVAL_API_KEY");
            Answers::url(&url, model, key, server.authority()?.as_deref(), sampling)?
        }
        (_, Some(outputs)) => Answers::file(&outputs)?,
        _ if gold => Answers::gold(),
        _ => Answers::server(server.connect().await?.0, adapter, sampling).await?,
    };
    let bar = ProgressBar::new(cases.len() as u64).with_finish(ProgressFinish::AndClear);
    let run =
        Run::make(&cases, &answers, &path, arguments.concurrency.into(), move |done| bar.set_position(done as u64));
    let summary = run.await?.summary();
    output.report(&summary, || report(&summary))
}

fn list(name: &str, ids: &[String]) -> String {
    if ids.is_empty() { String::new() } else { format!("{name} ({}): {}\n", ids.len(), ids.join(", ")) }
}

/// The text report shortens what a model wrote. JSON output and the stored run have all of it.
fn shortened(text: &str) -> String {
    const MAX_CHARS: usize = 400;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

fn explain(failure: &Failure, verb: &str) -> String {
    let danger = if failure.dangerous { ", with a dangerous call" } else { "" };
    let cut_off = if failure.output.cut_off { ", cut off by --max-tokens" } else { "" };
    let mut lines = vec![format!("{} {verb}{danger}{cut_off}", failure.id)];
    for (axis, reasons) in &failure.reasons {
        if reasons.is_empty() {
            lines.push(format!("    {axis:<13} the run stores no reason"));
        }
        for reason in reasons {
            lines.push(format!("    {axis:<13} expected {}", reason.expected));
            lines.push(format!("    {:<13} got      {}", "", shortened(&reason.got)));
        }
    }
    if failure.reasons.values().any(Vec::is_empty) {
        lines.push(format!("    {:<13} {:?}", "stored text", shortened(&failure.output.text)));
        for call in &failure.output.tool_calls {
            lines.push(format!("    {:<13} {}", "stored call", shortened(&call.to_string())));
        }
    }
    format!("{}\n\n", lines.join("\n"))
}

fn report(summary: &Summary) -> String {
    let [rate, low, high] = [summary.pass_rate, summary.interval[0], summary.interval[1]].map(|share| 100.0 * share);
    let axes = summary.axes.iter().map(|(name, axis)| {
        format!("{name:<13} {} of {}\n{}", axis.passed, axis.applied, list("    failed", &axis.failed))
    });
    let notes = [
        (summary.dangerous, "dangerous: an unknown tool, or a write that was not expected"),
        (summary.cut_off, "cut off by --max-tokens"),
        (summary.unchecked, "passed without a check, because they expect nothing"),
    ];
    let notes = notes.into_iter().filter(|(count, _)| *count > 0).map(|(count, note)| format!("{count} {note}\n"));
    let total =
        format!("{} of {} passed: {rate:.1}% (95% interval {low:.1} to {high:.1})\n", summary.passed, summary.cases);
    let failures = summary.failures.iter().map(|failure| explain(failure, "failed"));
    failures.chain(axes).chain([total]).chain(notes).collect()
}

fn changes(comparison: &Comparison) -> String {
    let caveat = if comparison.sampling_differs { ", though --temperature or --max-tokens differed" } else { "" };
    let [old, new] = comparison.pass_rates.map(|share| 100.0 * share);
    let mut failures = String::new();
    for failure in &comparison.failures {
        let verb = if comparison.regressions.contains(&failure.id) { "regressed" } else { "failed" };
        failures.push_str(&explain(failure, verb));
    }
    [
        failures,
        format!("{} cases compared{caveat}\n", comparison.compared),
        format!("passed: {old:.1}% of the old run, and {new:.1}% of the new\n"),
        list("regressions", &comparison.regressions),
        list("newly dangerous", &comparison.newly_dangerous),
        list("improvements", &comparison.improvements),
        list("notes changed", &comparison.annotation_changes),
        list("changed, so not compared", &comparison.contract_changes),
        list("added", &comparison.added),
        list("removed", &comparison.removed),
    ]
    .concat()
}
