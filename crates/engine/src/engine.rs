//! Starts the models, and hands out the fronts that serve them.

use crate::{
    KernelChoice, RoleStatus, Status, choose_kernels,
    planning::{expect_kernels, open_device, plan, pull},
    reload::Reloader,
    status::used_bytes,
};
use anyhow::Context;
use futures::future::try_join_all;
use prometheus_client::registry::Registry;
use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};
use tokio::{sync::watch, task::spawn_blocking};
use tokio_util::sync::CancellationToken;
use vivad_config::{Config, Role};
use vivad_interview::{Admission, Interview, InterviewOptions, REPLY_BYTES};
use vivad_roles::{Front, Fronts, Llm, ModelSpec, Setup, Speech, Vision};
use vivad_runtime::{DeviceThread, MemoryBudget, Plan, Provenance, Readiness, Result, Runtime};
use vivad_scheduler::{BLOCK_TOKENS, Costs};
use vivad_store::Progress;

pub struct Engine {
    pub config: Arc<Config>,
    /// Once cancelled, new calls are refused and interviews end their answers.
    pub stopping: CancellationToken,
    /// Once cancelled, health is off, so that a proxy sends no more. Calls are served until `stopping`.
    pub draining: CancellationToken,
    pub host_memory: MemoryBudget,
    pub reloader: Reloader,
    runtime: Arc<Runtime>,
    thread: DeviceThread,
    fronts: Arc<Fronts>,
    admission: Arc<Admission>,
    progress: Progress,
    /// Each role's weights and kernels, once those have been chosen.
    placed: OnceLock<BTreeMap<Role, (Provenance, Option<KernelChoice>)>>,
    gpu_free_at_start: u64,
}

impl Engine {
    /// Opens the device. A role's calls are refused until [`Self::load`] has loaded its model.
    pub fn new(config: Config, progress: Progress) -> anyhow::Result<Arc<Self>> {
        let device = open_device(config.device.kind)?;
        let host_memory = MemoryBudget::new(config.server.max_interviews.min(1 << 20) * REPLY_BYTES);
        let runtime = Runtime::new(config, device, host_memory.clone());
        let fronts = Fronts::new(runtime.clone());
        Ok(Arc::new(Self {
            config: runtime.config.clone(),
            stopping: runtime.stopping.clone(),
            draining: runtime.stopping.child_token(),
            host_memory,
            reloader: Reloader::new(runtime.config.clone(), fronts.clone()),
            thread: DeviceThread::start(runtime.clone())?,
            fronts,
            admission: Admission::new(runtime.clone()),
            progress,
            placed: OnceLock::new(),
            gpu_free_at_start: runtime.device.gpu_memory().map_or(0, |(free, _)| free),
            runtime,
        }))
    }

    /// Downloads, plans the memory, and loads the models side by side. Each role serves once its steps have been timed.
    pub async fn load(&self) -> anyhow::Result<()> {
        let start = Instant::now();
        let (plan, specs) = self.place(pull(&self.config, &self.progress).await?).await?;
        self.host_memory.set_limit(plan.call_bytes);
        let free = self.runtime.device.gpu_memory().map_or(0, |(free, _)| free);
        let outside_budget_bytes = (free + self.used_bytes()).saturating_sub(plan.budget_bytes);
        self.runtime.plan.get_or_init(|| plan);

        // All load before any is timed, because loading one would spoil the timing of another's steps.
        let loading = specs.into_iter().map(|spec| {
            let setup =
                Setup { inbox: self.thread.inbox(spec.role), progress: self.progress.clone(), outside_budget_bytes };
            async move { spawn_blocking(move || anyhow::Ok((spec.role, spec.load(setup)?))).await? }
        });
        let all = try_join_all(loading).await?;
        self.runtime.device.trim_memory()?;
        // The LLM comes last, so its KV cache gets the memory that the other models' largest steps have left.
        let last = self.config.roles().last();
        for (role, loaded) in all {
            self.thread
                .install(role, loaded.runner)
                .await
                .with_context(|| format!("[{role}]: the model cannot run"))?;
            loaded.front.start().await?;
            self.fronts.serve(role, loaded.front);
            if Some(role) == last {
                self.admission.simulate_capacity().await?;
            }
            self.runtime.health.roles.send_modify(|roles| roles.loaded.push(role));
            tracing::info!("{role} is ready after {:.1} s", start.elapsed().as_secs_f32());
        }
        Ok(())
    }

    /// Chooses the kernels, and plans the memory for them.
    async fn place(&self, mut specs: Vec<ModelSpec>) -> anyhow::Result<(Plan, Vec<ModelSpec>)> {
        let device = &self.runtime.device;
        let planned = |specs: Vec<ModelSpec>| {
            let runtime = self.runtime.clone();
            spawn_blocking(move || anyhow::Ok((plan(&runtime.config, &specs, Some(&runtime.device))?, specs)))
        };
        expect_kernels(&self.config, &mut specs, Some(device))?;
        // The first plan refuses a config that cannot fit before any trial runs.
        let (first, mut specs) = planned(specs).await??;
        let mut placed = BTreeMap::new();
        for spec in &mut specs {
            let choice = choose_kernels(spec, &self.config, device).await?;
            if let Some(choice) = &choice {
                match choice.warning(spec.role) {
                    Some(warning) => tracing::warn!("{warning}"),
                    None => tracing::info!("the {} kernels are {choice}", spec.role),
                }
            }
            placed.insert(spec.role, (spec.provenance(device.target()), choice));
        }
        self.placed.get_or_init(|| placed);
        if device.card().is_some() { planned(specs).await? } else { Ok((first, specs)) }
    }

    /// Returns only if a step hangs. Meanwhile failing roles check themselves, admission follows the costs, and the
    /// config's prompts are kept cached. The models must be loaded.
    pub async fn watch_device(&self) {
        let keep_prompts = async {
            match self.fronts.loaded::<Llm>() {
                Some(llm) => llm.keep_prompts().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.thread.watchdog(Duration::from_secs(1)) => {}
            () = self.admission.follow_costs() => {}
            () = keep_prompts => {}
        }
    }

    /// See [`DeviceThread::stop`].
    pub fn stop_device(&self) {
        self.thread.stop();
    }

    /// The front that takes a role's calls, or why there is none.
    pub fn front<T: Front>(&self) -> Result<Arc<T>> {
        self.fronts.get()
    }

    pub fn interview(&self, options: InterviewOptions) -> Result<Interview> {
        Interview::open(self.fronts.clone(), self.admission.clone(), options)
    }

    pub fn readiness(&self) -> watch::Receiver<Readiness> {
        self.runtime.health.roles.subscribe()
    }

    /// Whether new calls should be sent here, to one role or to all.
    pub fn is_serving(&self, role: Option<Role>) -> bool {
        let mut roles = self.config.roles().filter(|&own| role.is_none_or(|role| role == own));
        let Readiness { loaded, failing } = &*self.runtime.health.roles.borrow();
        roles.all(|role| loaded.contains(&role) && !failing.contains(&role))
            && !(self.draining.is_cancelled() || self.fault().is_cancelled())
    }

    /// Cancelled if the device fails. Only a new process can use it again.
    pub fn fault(&self) -> &CancellationToken {
        &self.runtime.fault
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.runtime.plan.get()
    }

    /// The step costs, as calibrated at start-up and corrected after each step.
    pub fn costs(&self) -> Costs {
        self.runtime.scheduler().costs
    }

    pub fn status(&self) -> Status {
        let readiness = self.runtime.health.roles.borrow().clone();
        let scheduler = self.runtime.scheduler();
        let role = |role: Role| {
            let counts = &self.runtime.counts[role as usize];
            let (provenance, kernels) =
                self.placed.get().and_then(|placed| placed.get(&role)).cloned().unwrap_or_else(|| {
                    (
                        Provenance {
                            model: self.config.location(role).unwrap_or_default().model.into(),
                            ..Provenance::default()
                        },
                        None,
                    )
                });
            RoleStatus {
                role,
                provenance,
                kernels,
                ready: readiness.loaded.contains(&role),
                failing: readiness.failing.contains(&role),
                bytes: self.plan().map_or(0, |plan| plan.bytes_of(role)),
                queued: counts.queued.load(Relaxed),
                batches: counts.batches.load(Relaxed),
                items: counts.items.load(Relaxed),
            }
        };
        let roles: Vec<_> = self.config.roles().map(role).collect();
        let fallbacks = roles.iter().filter_map(|one| one.kernels.as_ref()?.warning(one.role));
        Status {
            device: self.runtime.device.name(),
            budget_bytes: self.plan().map_or(0, |plan| plan.budget_bytes),
            used_bytes: self.used_bytes(),
            faces: self.fronts.loaded::<Vision>().and_then(|vision| vision.faces_provenance().cloned()),
            adapters: self.fronts.loaded::<Llm>().map(|llm| llm.adapters()).unwrap_or_default(),
            open_interviews: self.runtime.interviews.len(),
            kv_tokens_used: scheduler.kv_blocks_used * BLOCK_TOKENS,
            kv_tokens_total: match scheduler.kv_blocks {
                0 => self.plan().map_or(0, |plan| plan.kv_tokens),
                blocks => blocks * BLOCK_TOKENS,
            },
            reload_error: self.reloader.error(),
            warnings: fallbacks.chain(self.reloader.restart_warning()).collect(),
            roles,
        }
    }

    /// Builds the registry for one scrape, with the gauges' current values.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("vivad");
        let status = self.status();
        self.runtime.metrics.register(&mut registry, &self.config, status.adapters.iter().map(|one| one.name.as_str()));
        status.register(&mut registry, self.fronts.loaded::<Speech>().map(|_| self.admission.interview_capacity()));
        registry
    }

    fn used_bytes(&self) -> u64 {
        used_bytes(&self.runtime.device, self.gpu_free_at_start)
    }
}
