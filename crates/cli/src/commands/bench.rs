//! `vivad bench`, which `cargo bench` runs too.

use crate::{
    live::{self, SAMPLE_AUDIO, SAMPLE_IMAGE, Script},
    local::Local,
    options::profiles,
    terminal::{self, Output},
};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use clap::ValueEnum;
use serde::Serialize;
use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};
use tokio::task::block_in_place;
use vivad_checks::bench::{self, Figure, Limits, Measured, Saved};
use vivad_engine::{
    Config, Costs, KernelChoice, ModelSpec, Profile, Provenance, Role, Shapes, choose_kernels,
    config::DeviceKind,
    open_device,
    simulation::{
        LISTENING_S, Scenario, TURNS,
        turns::{Prompts, TurnReport},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, default_value = "small", value_parser = profiles())]
    profile: Profile,
    /// Measure this config's models instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "synthetic"])]
    config: Option<PathBuf>,
    /// Use seeded weights of the profile's shapes, so that nothing is downloaded
    #[arg(long)]
    synthetic: bool,
    /// auto, cpu or cuda
    #[arg(long, default_value = "auto", value_parser = vivad_engine::config::choice::<DeviceKind>)]
    device: DeviceKind,
    /// Measure only these [default: all but shapes and kernels; on a CPU, not live, step or bandwidth either]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Exit 1 if a figure is past its limit in this file
    #[arg(long, value_name = "FILE", overrides_with = "limits")]
    limits: Option<PathBuf>,
    /// Compare with this output of `vivad bench --json`
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Interviews in the live measurement
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=512))]
    interviews: u16,
    /// Answers of 30 s in each of them
    #[arg(long, default_value_t = TURNS as u16, value_parser = clap::value_parser!(u16).range(1..=1000))]
    answers: u16,
    /// Generations beside them and their replies
    #[arg(long, default_value_t = 0)]
    generations: u8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The two figures that users watch
    Latency,
    /// The work that the peers are timed on
    Shapes,
    Speech,
    Vision,
    Embedding,
    Llm,
    Adapters,
    Generation,
    /// Replies with draft tokens and without
    Drafting,
    Prefix,
    Live,
    /// Launches, allocations and bytes in each model's step on a GPU
    Step,
    /// The bytes a second that a GPU reads from its memory
    Bandwidth,
    /// Registers and spills for a T4, from ptxas
    Kernels,
}

#[derive(Default, Serialize)]
struct Report {
    device: String,
    profile: &'static str,
    synthetic: bool,
    /// The kernel path of each role. Empty on a CPU.
    kernels: BTreeMap<&'static str, String>,
    /// What each role was measured on.
    models: BTreeMap<String, Measured>,
    figures: Vec<Figure>,
    #[serde(flatten)]
    served: Option<Served>,
}

#[derive(Serialize)]
struct Served {
    start_s: f64,
    budget_bytes: u64,
    planned_bytes: u64,
    peak_bytes: u64,
    costs: Costs,
    live: Option<live::Report>,
    simulated_p95_ms: Option<f64>,
    simulated_turns: Option<TurnReport>,
    #[serde(skip)]
    kernels: Vec<(Role, KernelChoice)>,
}

impl Arguments {
    fn config(&self, on_cpu: bool) -> Result<(&'static str, Config)> {
        let (name, mut config) = match &self.config {
            Some(path) => ("config", Config::read(path)?),
            None => (if self.profile == Profile::T4 { "t4" } else { "small" }, self.profile.config()),
        };
        config.device.kind = self.device;
        config.synthetic = self.synthetic.then_some(Shapes::Of(self.profile));
        config.server.max_interviews = self.interviews.into();
        if on_cpu && self.config.is_none() {
            // A CPU holds the KV cache in f32, so the profile's GPU memory budget does not apply.
            config.device.memory_budget = None;
            config.llm.iter_mut().for_each(|llm| llm.context = std::num::NonZero::new(8192));
        }
        Ok((name, config))
    }

    fn wants(&self, part: Part, config: &Config, on_cpu: bool) -> bool {
        let possible = match part {
            Part::Adapters | Part::Generation | Part::Prefix => config.llm.is_some(),
            // Seeded weights never copy from the prompt, so no draft token would be accepted.
            Part::Drafting => config.llm.is_some() && !self.synthetic,
            Part::Step | Part::Bandwidth => !on_cpu,
            Part::Live => config.speech.is_some() && !on_cpu,
            Part::Shapes | Part::Kernels => false,
            _ => true,
        };
        self.only.contains(&part) || (self.only.is_empty() && possible)
    }
}

pub async fn run(arguments: Arguments, output: Output) -> Result<()> {
    let device = open_device(arguments.device)?;
    let on_cpu = device.card().is_none();
    let (profile, config) = arguments.config(on_cpu)?;
    let wanted = |part| arguments.wants(part, &config, on_cpu);
    let mut report = Report { device: device.name(), profile, synthetic: arguments.synthetic, ..Report::default() };
    let limits = arguments.limits.as_deref().map(|path| Limits::read(path, &report.device, profile)).transpose()?;
    let saved = arguments.compare.as_deref().map(Saved::read).transpose()?;
    output.show(&format!("{}, {} weights\n", report.device, if arguments.synthetic { "seeded" } else { "real" }))?;
    let own_part = |role: Role| <Part as clap::ValueEnum>::from_str(role.name(), false).is_ok_and(wanted);
    let mut choices = BTreeMap::new();
    for role in config.roles() {
        let other_parts: &[Part] = match role {
            Role::Speech | Role::Vision => &[Part::Latency],
            Role::Llm => &[Part::Adapters, Part::Generation, Part::Drafting, Part::Prefix],
            _ => &[],
        };
        // A card's first start also runs the trials, which must not count in the start that is timed.
        if own_part(role) || [Part::Shapes, Part::Live].iter().chain(other_parts).copied().any(wanted) {
            let mut spec = block_in_place(|| ModelSpec::read(role, &config, Some(terminal::download_progress())))?;
            choices.extend(choose_kernels(&mut spec, &config, &device).await?.map(|choice| (role, choice)));
            let Provenance { model, precision, engine, .. } = spec.provenance(device.target());
            output.show(&format!("{role}: {model} ({precision}, {engine})\n"))?;
            report.models.insert(role.to_string(), Measured { model, precision });
        }
    }
    if let Some(saved) = &saved {
        saved.check_alike(profile, arguments.synthetic, &report.models)?;
        output.show(&format!("the saved run is from {}\n", saved.device))?;
    }
    let mut add = |figures: Vec<Figure>| {
        for mut figure in figures {
            limits.iter().for_each(|limits| limits.mark(&mut figure));
            figure.saved = saved.as_ref().and_then(|saved| saved.value(&figure.name));
            output.show(&line(&figure, saved.as_ref().is_some_and(Saved::has_known_models)))?;
            report.figures.push(figure);
        }
        Ok(())
    };
    // Serving comes first, while the device holds nothing else.
    let serves = [Part::Generation, Part::Drafting, Part::Prefix, Part::Live].into_iter().any(wanted);
    let served = if serves { Some(serve(&config, &arguments, wanted, &mut add).await?) } else { None };
    let spec = |role| {
        let mut spec = ModelSpec::read(role, &config, Some(terminal::download_progress()))?;
        spec.set_kernels(&choices.get(&role).map(|choice| choice.paths()).unwrap_or_default());
        anyhow::Ok(spec)
    };
    for role in config.roles() {
        if wanted(Part::Latency) {
            add(block_in_place(|| bench::latency(&spec(role)?, &device))?)?;
        }
        if own_part(role) {
            add(block_in_place(|| bench::forward_passes(&spec(role)?, &device))?)?;
        }
        if wanted(Part::Shapes) {
            add(block_in_place(|| bench::shapes(&spec(role)?, &device))?)?;
        }
    }
    if wanted(Part::Adapters) {
        add(block_in_place(|| bench::adapters(&spec(Role::Llm)?, &device))?)?;
    }
    if wanted(Part::Step) {
        add(block_in_place(|| bench::step_counts(&device))?)?;
    }
    if wanted(Part::Bandwidth) {
        add(vec![block_in_place(|| bench::bandwidth(&device))?])?;
    }
    if wanted(Part::Kernels) {
        add(bench::kernel_resources(
            vivad_checks::PTX.context("`--only kernels` needs a build with `--features cuda`")?,
        )?)?;
    }
    choices.extend(served.iter().flat_map(|served| served.kernels.clone()));
    for (role, choice) in choices {
        output.show(&format!("the {role} kernels are {choice}\n"))?;
        report.kernels.insert(role.name(), choice.to_string());
    }
    report.served = served;
    output.report(&report, || report.served.as_ref().map(summary).unwrap_or_default())?;
    let past: Vec<_> =
        report.figures.iter().filter(|figure| figure.is_past_limit()).map(|figure| &figure.name).collect();
    ensure!(past.is_empty(), "these are past their limits: {past:?}");
    let alone: Vec<_> =
        report.figures.iter().filter(|figure| figure.lacks_baseline()).map(|figure| &figure.name).collect();
    ensure!(alone.is_empty(), "the baseline of these could not run: {alone:?}");
    Ok(())
}

async fn serve(
    config: &Config,
    arguments: &Arguments,
    wanted: impl Fn(Part) -> bool,
    add: &mut impl FnMut(Vec<Figure>) -> Result<()>,
) -> Result<Served> {
    vivad_engine::pull(config, &terminal::download_progress()).await?;
    let start = Instant::now();
    let Local { engine, client, .. } = &Local::start(config.clone()).await?;
    let start_s = start.elapsed().as_secs_f64();
    let mut peak_bytes = 0;
    let measuring = async {
        if wanted(Part::Generation) {
            add(bench::generation(engine).await?)?;
        }
        if wanted(Part::Drafting) {
            add(bench::drafting(engine).await?)?;
        }
        if wanted(Part::Prefix) {
            add(vec![bench::prefix(engine).await?])?;
        }
        if !wanted(Part::Live) {
            return anyhow::Ok(None);
        }
        let answer =
            live::to_pcm(Bytes::from_static(SAMPLE_AUDIO))?.iter().cycle().take(30 * 32_000).copied().collect();
        let listening = config.llm.as_ref().map(|_| Duration::from_secs_f64(LISTENING_S));
        let image = Some(Bytes::from_static(SAMPLE_IMAGE));
        let script = Script {
            pcm: answer,
            image,
            language: "ko".into(),
            answers: arguments.answers.into(),
            listening,
            is_hands_free: false,
        };
        script.load(client, arguments.interviews.into(), arguments.generations.into(), drop).await.map(Some)
    };
    let watching = async {
        loop {
            peak_bytes = peak_bytes.max(engine.status().used_bytes);
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let live = tokio::select! { live = measuring => live?, never = watching => never };
    let costs = engine.costs();
    let (budget_bytes, planned_bytes, blocks) =
        engine.plan().map_or((0, 0, 0), |plan| (plan.budget_bytes, plan.total_bytes, plan.kv_blocks()));
    let scenario = Scenario {
        generations: arguments.generations.into(),
        turns: config.llm.as_ref().map(|_| Prompts::USUAL),
        seconds: 300.0,
        ..Scenario::new(costs, blocks, arguments.interviews.into())
    };
    let simulated = live.as_ref().map(|_| scenario.run());
    Ok(Served {
        start_s,
        budget_bytes,
        planned_bytes,
        peak_bytes,
        costs,
        live,
        simulated_p95_ms: simulated.as_ref().map(|report| report.wait_p95_ms),
        simulated_turns: simulated.and_then(|report| report.turns),
        kernels: engine.status().roles.into_iter().filter_map(|one| Some((one.role, one.kernels?))).collect(),
    })
}

fn line(figure: &Figure, is_comparable: bool) -> String {
    let Figure { name, unit, value, against, baseline, speedup, limit, goal, saved, spread, real_time_factor } = figure;
    let decimals = |value: f64| if value.fract() == 0.0 { 0 } else { (2 - value.log10().floor() as i32).clamp(0, 6) };
    let number = |value: f64| format!("{value:.*}", decimals(value) as usize);
    let beside = baseline
        .zip(*speedup)
        .map(|(baseline, speedup)| format!("{against:>13}: {:>7}  {speedup:>6.2}x", number(baseline)));
    let notes = [
        beside,
        real_time_factor.map(|factor| format!("real-time factor {}", number(factor))),
        spread
            .as_ref()
            .map(|own| format!("best of {}, median {}, worst {}", own.runs, number(own.median), number(own.worst))),
        limit.map(|limit| {
            format!("{} {}", if figure.is_past_limit() { "PAST its limit of" } else { "limit" }, number(limit))
        }),
        goal.map(|goal| format!("goal {}", number(goal))),
        saved.map(|saved| match is_comparable {
            true => format!("{:.2}x the speed of the saved run", figure.speed_against(saved)),
            false => format!("{} in the saved run, which does not name its models", number(saved)),
        }),
    ];
    format!(
        "{name:<34} {:>7} {unit:<16} {}\n",
        number(*value),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; ")
    )
}

fn summary(served: &Served) -> String {
    let [peak, planned, budget] = [served.peak_bytes, served.planned_bytes, served.budget_bytes].map(ByteSize);
    let live = served.live.as_ref().zip(served.simulated_p95_ms);
    let live = live.map(|(live, simulated)| {
        let turns = served.simulated_turns.as_ref().map(|turns| format!("; {turns}")).unwrap_or_default();
        format!("{}the simulation, on these costs, predicts a p95 of {simulated:.0} ms{turns}", live.summary())
    });
    format!(
        "all ready in {:.1} s; memory peaked at {peak}, of {planned} planned and a budget of {budget}\n{}",
        served.start_s,
        live.unwrap_or_default()
    )
}
