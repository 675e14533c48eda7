//! The calls that a server makes.

use crate::{
    AdapterInfo, AudioFormat, Config, Costs, Crop, Done, Embedded, Error, Extracted, GenerateRequest, Generation,
    KernelChoice, MemoryBudget, Overflow, Plan, Priority, Progress, Provenance, Result, Role, SpeechOptions,
    Transcript,
    device::{Inbox, Roles, Shared},
    embedding::Embedder,
    interview::REPLY_BYTES,
    llm::{Llm, Treatment},
    plan::CUDA_RUNTIME_BYTES,
    simulation::Capacity,
    speech::Speech,
    vision::Vision,
};
use bytes::Bytes;
use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::Ordering::Relaxed},
    thread::JoinHandle,
    time::Duration,
};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;
use vivad_ops::Device;
use vivad_scheduler::BLOCK_TOKENS;

pub struct Engine {
    pub config: Config,
    pub(crate) device: Device,
    pub(crate) progress: Progress,
    pub(crate) shared: Arc<Shared>,
    pub(crate) device_thread: Mutex<Option<(Inbox, JoinHandle<()>)>>,
    pub(crate) placed: OnceLock<Placed>,
    /// `None` on a CPU, and until every model has been timed.
    pub(crate) simulated_capacity: Mutex<Option<Capacity>>,
    pub(crate) speech: OnceLock<Arc<Speech>>,
    pub(crate) vision: OnceLock<Arc<Vision>>,
    pub(crate) embedding: OnceLock<Arc<Embedder>>,
    pub(crate) llm: OnceLock<Arc<Llm>>,
    /// Why the last reload failed, if it did.
    pub(crate) reload_error: Mutex<Option<String>>,
    /// Names the keys of the config file that have changed, and that only a restart applies.
    pub(crate) restart_warning: Mutex<Option<String>>,
    /// Once cancelled, new calls are refused and interviews end their answers.
    pub stopping: CancellationToken,
    /// Once cancelled, health is off, so that a proxy sends no more. Calls are served until `stopping`.
    pub draining: CancellationToken,
    pub host_memory: MemoryBudget,
    permits: [Arc<Semaphore>; 4],
    gpu_free_at_start: u64,
}

pub(crate) struct Placed {
    pub plan: Plan,
    pub provenances: Vec<(Role, Provenance)>,
    pub kernels: Vec<(Role, KernelChoice)>,
}

pub struct Status {
    pub device: String,
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub roles: Vec<RoleStatus>,
    pub adapters: Vec<AdapterInfo>,
    pub open_interviews: usize,
    pub kv_tokens_used: usize,
    pub kv_tokens_total: usize,
    pub reload_error: Option<String>,
    pub warnings: Vec<String>,
}

pub struct RoleStatus {
    pub role: Role,
    pub provenance: Provenance,
    pub kernels: Option<KernelChoice>,
    pub ready: bool,
    pub failing: bool,
    pub bytes: u64,
    pub queued: usize,
    pub batches: u64,
    pub items: u64,
}

impl Engine {
    /// Opens the device. A role's calls are refused until [`Self::load`] has loaded its model.
    pub fn new(config: Config, progress: Progress) -> anyhow::Result<Arc<Self>> {
        let device = crate::open_device(config.device.kind)?;
        let stopping = CancellationToken::new();
        Ok(Arc::new(Self {
            permits: Role::ALL.map(|_| Arc::new(Semaphore::new(config.limits.open_calls.min(Semaphore::MAX_PERMITS)))),
            gpu_free_at_start: device.gpu_memory().map_or(0, |(free, _)| free),
            host_memory: MemoryBudget::new(config.server.max_interviews.min(1 << 20) * REPLY_BYTES),
            config,
            device,
            progress,
            shared: Arc::default(),
            device_thread: Mutex::default(),
            placed: OnceLock::new(),
            simulated_capacity: Mutex::default(),
            speech: OnceLock::new(),
            vision: OnceLock::new(),
            embedding: OnceLock::new(),
            llm: OnceLock::new(),
            reload_error: Mutex::default(),
            restart_warning: Mutex::default(),
            draining: stopping.child_token(),
            stopping,
        }))
    }

    pub fn readiness(&self) -> watch::Receiver<Roles> {
        self.shared.health.roles.subscribe()
    }

    /// Whether new calls should be sent here, to one role or to all.
    pub fn is_serving(&self, role: Option<Role>) -> bool {
        let mut roles = self.config.roles().filter(|&own| role.is_none_or(|role| role == own));
        let Roles { loaded, failing } = &*self.shared.health.roles.borrow();
        roles.all(|role| loaded.contains(&role) && !failing.contains(&role))
            && !(self.draining.is_cancelled() || self.fault().is_cancelled())
    }

    /// Cancelled if the device fails. Only a new process can use it again.
    pub fn fault(&self) -> &CancellationToken {
        &self.shared.fault
    }

    pub fn plan(&self) -> Option<&Plan> {
        self.placed.get().map(|placed| &placed.plan)
    }

    /// The step costs, as calibrated at start-up and corrected after each step.
    pub fn costs(&self) -> Costs {
        *self.shared.costs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn front<'a, T>(&self, role: Role, front: &'a OnceLock<Arc<T>>) -> Result<&'a Arc<T>> {
        let Some(location) = self.config.location(role) else {
            return Err(Error::Precondition(format!("this server has no {role} model; add [{role}] to its config")));
        };
        Span::current().record("model", location.model);
        if self.stopping.is_cancelled() {
            return Err(Error::stopping());
        }
        front.get().ok_or_else(|| Error::Unavailable(format!("the {role} model is still loading")))
    }

    pub(crate) fn permit(&self, role: Role) -> Result<OwnedSemaphorePermit> {
        self.permits[role as usize].clone().try_acquire_owned().map_err(|_| Error::Exhausted {
            message: format!("the {role} queue is full: `limits.open_calls` is {}", self.config.limits.open_calls),
            retry: Duration::from_secs(1),
        })
    }

    pub async fn transcribe(
        &self,
        audio: Bytes,
        format: AudioFormat,
        options: &SpeechOptions,
    ) -> Result<Done<Transcript>> {
        self.upload(audio, format, options).await?.run(None).await
    }

    pub fn check_speech_options(&self, options: &SpeechOptions) -> Result<()> {
        self.front(Role::Speech, &self.speech)?.settings(options).map(drop)
    }

    pub fn has_word_times(&self) -> bool {
        self.speech.get().is_some_and(|speech| speech.has_word_times())
    }

    pub async fn extract(&self, crops: Vec<Crop>) -> Result<Done<Extracted>> {
        let vision = self.front(Role::Vision, &self.vision)?;
        let _permit = self.permit(Role::Vision)?;
        let _reservation = self.host_memory.reserve(vision.result_bytes(crops.len()))?;
        vision.extract(crops).await
    }

    /// The number of values in a vector.
    pub fn embedding_size(&self) -> Result<usize> {
        Ok(self.front(Role::Embedding, &self.embedding)?.hidden_size)
    }

    pub async fn embed(
        &self,
        texts: Vec<String>,
        normalize: bool,
        overflow: Overflow,
        priority: Priority,
    ) -> Result<Embedded> {
        let embedder = self.front(Role::Embedding, &self.embedding)?;
        let _permit = self.permit(Role::Embedding)?;
        let done = embedder.embed(texts, normalize, overflow, priority, self.host_memory.empty_reservation()).await?;
        Span::current().record("prompt_tokens", done.value.iter().map(|one| one.tokens).sum::<usize>());
        Ok(done)
    }

    /// Accepts a generation. An invalid request fails here, before any token is generated.
    pub async fn generate(&self, request: GenerateRequest) -> Result<Generation> {
        let llm = self.front(Role::Llm, &self.llm)?.clone();
        let treatment = Treatment { priority: request.priority(), lease: None };
        let reserved = self.host_memory.reserve(request.reserved_bytes(&self.config.limits))?;
        llm.accept(request, treatment, self.shared.clone(), (Some(self.permit(Role::Llm)?), reserved)).await
    }

    /// Accepts a reply in an interview, which has reserved its own memory.
    pub(crate) async fn accept_reply(&self, request: GenerateRequest, treatment: Treatment) -> Result<Generation> {
        let llm = self.front(Role::Llm, &self.llm)?.clone();
        // Live replies take no permit: admission already bounds them, and other calls must not crowd them out.
        let permit = if treatment.priority == Priority::Awaited { None } else { Some(self.permit(Role::Llm)?) };
        llm.accept(request, treatment, self.shared.clone(), (permit, self.host_memory.empty_reservation())).await
    }

    /// Counts the tokens of the request's prompt, which may be several times as long as the context.
    pub async fn count_tokens(&self, request: GenerateRequest) -> Result<usize> {
        let llm = self.front(Role::Llm, &self.llm)?.clone();
        let _permits =
            (self.permit(Role::Llm)?, self.host_memory.reserve(request.reserved_bytes(&self.config.limits))?);
        llm.count_tokens(request).await
    }

    pub fn adapters(&self) -> Result<Vec<AdapterInfo>> {
        Ok(self.front(Role::Llm, &self.llm)?.adapters.list())
    }

    pub fn status(&self) -> Status {
        let roles = self.shared.health.roles.borrow().clone();
        let role = |role: Role| {
            let counts = &self.shared.counts[role as usize];
            let placed = self.placed.get().and_then(|placed| placed.provenances.iter().find(|one| one.0 == role));
            let kernels = self.placed.get().and_then(|placed| placed.kernels.iter().find(|one| one.0 == role));
            let configured = || Provenance {
                model: self.config.location(role).map_or("", |at| at.model).into(),
                ..Provenance::default()
            };
            RoleStatus {
                role,
                provenance: placed.map_or_else(configured, |one| one.1.clone()),
                kernels: kernels.map(|one| one.1.clone()),
                ready: roles.loaded.contains(&role),
                failing: roles.failing.contains(&role),
                bytes: self.plan().map_or(0, |plan| plan.bytes_of(role)),
                queued: counts.queued.load(Relaxed),
                batches: counts.batches.load(Relaxed),
                items: counts.items.load(Relaxed),
            }
        };
        Status {
            device: self.device.name(),
            budget_bytes: self.plan().map_or(0, |plan| plan.budget_bytes),
            used_bytes: self.used_bytes(),
            roles: self.config.roles().map(role).collect(),
            adapters: self.llm.get().map(|llm| llm.adapters.list()).unwrap_or_default(),
            open_interviews: self.shared.interviews.demand().interviews,
            kv_tokens_used: self.shared.kv_blocks_used.load(Relaxed) * BLOCK_TOKENS,
            kv_tokens_total: match self.shared.kv_blocks.load(Relaxed) {
                0 => self.plan().map_or(0, |plan| plan.kv_tokens),
                blocks => blocks * BLOCK_TOKENS,
            },
            reload_error: self.reload_error(),
            warnings: self.warnings(),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let choices = self.placed.get().into_iter().flat_map(|placed| &placed.kernels);
        let fallbacks = choices.filter_map(|(role, choice)| choice.warning(*role));
        fallbacks.chain(self.restart_warning.lock().unwrap_or_else(PoisonError::into_inner).clone()).collect()
    }

    /// On a GPU, the memory allocated since the CUDA context was created, plus an estimate for the context itself. On a
    /// CPU, the process's resident size.
    pub(crate) fn used_bytes(&self) -> u64 {
        if let Some((free, total)) = self.device.gpu_memory() {
            return self.gpu_free_at_start.saturating_sub(free)
                + CUDA_RUNTIME_BYTES.min(total - self.gpu_free_at_start);
        }
        let mut system = System::new();
        let pid = Pid::from_u32(std::process::id());
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[pid]),
            false,
            ProcessRefreshKind::nothing().with_memory(),
        );
        system.process(pid).map_or(0, |process| process.memory())
    }
}
