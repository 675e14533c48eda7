//! From a config to models that are ready.

use crate::{
    Architecture, Config, Engine, GenerateRequest, ModelSpec, Plan, Progress, choose_kernels,
    config::DeviceKind,
    device::{Inbox, KvBudget, Model, watchdog},
    embedding::Embedder,
    engine::Placed,
    llm::{Llm, Saved, Set, read_prompts},
    plan::expect_kernels,
    speech::Speech,
    vision::Vision,
    whisper::Tokens,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use std::{
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};
use tokio::task::spawn_blocking;
use vivad_media::LogMel;
use vivad_ops::{BLOCK_TOKENS, Device, Target};

pub fn open_device(kind: DeviceKind) -> Result<Device> {
    match kind {
        DeviceKind::Cpu => Ok(Device::cpu()),
        DeviceKind::Cuda => Device::cuda().map_err(|cause| {
            anyhow::anyhow!("no GPU can be used: {cause}\nOn a CPU, try `--profile small`, or set the device to `cpu`.")
        }),
        DeviceKind::Auto => Ok(Device::cuda().unwrap_or_else(|cause| {
            if vivad_ops::PTX.is_some() {
                tracing::warn!("running on the CPU, because no GPU can be used: {cause}");
            }
            Device::cpu()
        })),
    }
}

/// Downloads whatever the config names and the cache lacks.
pub async fn pull(config: &Config, progress: &Progress) -> Result<Vec<ModelSpec>> {
    let specs = try_join_all(config.roles().map(|role| {
        let config = config.clone();
        let progress = progress.clone();
        async move { spawn_blocking(move || ModelSpec::read(role, &config, Some(progress))).await? }
    }))
    .await?;
    let config = config.clone();
    let progress = progress.clone();
    spawn_blocking(move || {
        config.llm.iter().flat_map(|llm| &llm.adapters).try_for_each(|(name, source)| {
            Saved::read(source, config.folder(), Some(progress.clone()))
                .map(drop)
                .with_context(|| format!("adapter `{name}`"))
        })
    })
    .await??;
    Ok(specs)
}

/// The part of a role that prepares its requests.
enum Front {
    Speech(Arc<Speech>),
    Vision(Arc<Vision>),
    Embedding(Arc<Embedder>),
    Llm { llm: Arc<Llm>, set: Set, prompts: Vec<GenerateRequest> },
}

impl Engine {
    /// Downloads, plans the memory, and loads the models side by side. Each role serves once its steps have been timed.
    pub async fn load(self: &Arc<Self>) -> Result<()> {
        let start = Instant::now();
        let mut specs = pull(&self.config, &self.progress).await?;
        expect_kernels(&self.config, &mut specs, Some(&self.device))?;
        // The first plan refuses a config that cannot fit before any trial runs. The second counts the chosen kernels.
        let (plan, mut specs) = self.plan_memory(specs).await?;
        let mut kernels = Vec::new();
        for spec in &mut specs {
            if let Some(choice) = choose_kernels(spec, &self.config, &self.device).await? {
                match choice.warning(spec.role) {
                    Some(warning) => tracing::warn!("{warning}"),
                    None => tracing::info!("the {} kernels are {choice}", spec.role),
                }
                kernels.push((spec.role, choice));
            }
        }
        let (plan, specs) = if kernels.is_empty() { (plan, specs) } else { self.plan_memory(specs).await? };
        self.host_memory.set_limit(plan.call_bytes);
        let provenances = specs.iter().map(|one| (one.role, one.provenance(self.device.target()))).collect();
        let plan = &self.placed.get_or_init(|| Placed { plan, provenances, kernels }).plan;
        let (inbox, thread) = Inbox::start(self.device.clone(), self.shared.clone())?;
        *self.device_thread.lock().unwrap_or_else(PoisonError::into_inner) = Some((inbox.clone(), thread));

        // All load before any is timed, because loading one would spoil the timing of another's steps.
        let built = try_join_all(specs.into_iter().map(|spec| {
            let this = self.clone();
            let inbox = inbox.clone();
            let context = plan.context;
            async move { spawn_blocking(move || Ok((spec.role, this.build(&spec, context, inbox)?))).await? }
        }));
        let built: Result<Vec<_>> = built.await;
        let built = built?;
        self.device.trim_memory()?;
        // The LLM comes last, so its KV cache gets the memory that the other models' largest steps have left.
        let last = self.config.roles().last();
        for (role, (front, model)) in built {
            let kv = if let Front::Llm { llm, .. } = &front { self.kv_budget(plan, llm) } else { KvBudget::default() };
            inbox.install(model, kv).await.with_context(|| format!("[{role}]: the model cannot run"))?;
            match front {
                Front::Speech(front) => drop(self.speech.set(front)),
                Front::Vision(front) => drop(self.vision.set(front)),
                Front::Embedding(front) => drop(self.embedding.set(front)),
                Front::Llm { llm, set, prompts } => {
                    *llm.kept_prompts.lock().await = llm.cache_prompts(prompts, &set).await?;
                    drop(self.llm.set(llm));
                }
            };
            if Some(role) == last {
                self.simulate_capacity().await?;
            }
            self.shared.health.roles.send_modify(|roles| roles.loaded.push(role));
            tracing::info!("{role} is ready after {:.1} s", start.elapsed().as_secs_f32());
        }
        Ok(())
    }

    async fn plan_memory(self: &Arc<Self>, specs: Vec<ModelSpec>) -> Result<(Plan, Vec<ModelSpec>)> {
        let this = self.clone();
        spawn_blocking(move || Ok((Plan::new(&this.config, &specs, Some(&this.device))?, specs))).await?
    }

    /// Runs the watchdog, once the models are loaded. It reports a hung step as a device fault, and triggers the
    /// self-checks of failing roles. Meanwhile admission follows the costs, and the config's prompts are kept cached.
    pub async fn watch_device(&self) {
        let inbox =
            self.device_thread.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(|(inbox, _)| inbox.clone());
        if let Some(inbox) = inbox {
            tokio::select! {
                () = watchdog(&self.shared, &inbox, Duration::from_secs(1)) => {}
                () = self.follow_costs() => {}
                () = self.keep_prompts() => {}
            }
        }
    }

    fn kv_budget(&self, plan: &Plan, llm: &Llm) -> KvBudget {
        /// Memory kept free for the driver's own growth, and for steps that fragment the memory pool differently than
        /// the largest step did.
        const MARGIN_BYTES: u64 = 128 << 20;
        let free = self.device.gpu_memory().map_or(0, |(free, _)| free);
        let outside_budget = (free + self.used_bytes()).saturating_sub(plan.budget_bytes);
        KvBudget {
            planned_blocks: plan.kv_blocks(),
            least_blocks: plan.context.div_ceil(BLOCK_TOKENS),
            keep_free_bytes: outside_budget + llm.adapters.unused_bytes() + MARGIN_BYTES,
        }
    }

    /// Ends the device thread after its step, and frees the models. A process that exits while that thread is inside
    /// the driver can crash or hang. On a GPU this blocks for up to 10 s. It does not wait for a CPU's step, which can
    /// take long.
    pub fn stop_device(&self) {
        const TIMEOUT: Duration = Duration::from_secs(10);
        let Some((inbox, thread)) = self.device_thread.lock().unwrap_or_else(PoisonError::into_inner).take() else {
            return;
        };
        self.shared.stop.cancel();
        inbox.wake();
        let start = Instant::now();
        while self.device.target() == Target::Cuda && !thread.is_finished() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(2));
        }
        if thread.is_finished() {
            thread.join().ok();
        }
    }

    fn build(&self, spec: &ModelSpec, context: usize, inbox: Inbox) -> Result<(Front, Model)> {
        let files = &spec.files;
        let config = &self.config;
        let provenance = spec.provenance(self.device.target());
        let front = || -> Result<Front> {
            Ok(match &spec.architecture {
                Architecture::Speech(model) => {
                    let mel = LogMel::new(model.num_mel_bins);
                    Front::Speech(
                        Speech::new(Tokens::read(files, model)?, Some(mel), config, provenance, inbox)?.into(),
                    )
                }
                Architecture::Ggml(header) => {
                    Front::Speech(Speech::new(Tokens::of_ggml(header)?, None, config, provenance, inbox)?.into())
                }
                Architecture::Vision(model) => {
                    Front::Vision(Vision::new(files, model, config, provenance, inbox)?.into())
                }
                Architecture::Embedding(model, _) => {
                    Front::Embedding(Embedder::new(files, model, config, provenance, inbox)?.into())
                }
                Architecture::Llm(model) => {
                    let llm = Llm::new(spec, model, config, context, &self.device, inbox)?;
                    let set = llm.adapters.load_set(config, &self.progress)?;
                    llm.adapters.serve(set.clone());
                    Front::Llm { llm: llm.into(), set, prompts: read_prompts(config)? }
                }
            })
        };
        let front = front().with_context(|| format!("[{}]: {}", spec.role, files.name))?;
        let model = spec.load(&self.device)?;
        if matches!(&model, Model::Vision(model) if !model.gives_vectors()) {
            tracing::warn!("{} gives no hidden state, so features have probabilities and an empty vector", files.name);
        }
        Ok((front, model))
    }
}
