//! The server's state at one moment, and the gauges that show it to Prometheus.

use crate::KernelChoice;
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use vivad_config::Role;
use vivad_ops::Device;
use vivad_roles::AdapterInfo;
use vivad_runtime::{CUDA_RUNTIME_BYTES, Provenance};

pub struct Status {
    pub device: String,
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub roles: Vec<RoleStatus>,
    pub faces: Option<Provenance>,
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

impl Status {
    pub(crate) fn register(self, registry: &mut Registry, interview_capacity: Option<usize>) {
        if self.roles.iter().any(|one| one.role == Role::Llm) {
            let help = "0 while the config's adapters are not those being served";
            registry.register("last_reload_successful", help, ConstGauge::new(i64::from(self.reload_error.is_none())));
        }
        for (name, help, value) in [
            ("open_interviews", "Live interviews", self.open_interviews as u64),
            ("memory_used_bytes", "The device's memory in use", self.used_bytes),
            ("memory_budget_bytes", "The memory budget", self.budget_bytes),
            ("kv_tokens_used", "KV cache held by running generations", self.kv_tokens_used as u64),
            ("kv_tokens_capacity", "The size of the KV cache", self.kv_tokens_total as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let by_role = |value: fn(&RoleStatus) -> i64| {
            gauges(self.roles.iter().map(|one| (vec![("role", one.role.to_string())], value(one))))
        };
        registry.register("queued", "Jobs that wait for their first step", by_role(|one| one.queued as i64));
        registry.register("ready", "1 once the role's model is loaded", by_role(|one| one.ready.into()));
        registry.register("healthy", "0 while the role keeps failing", by_role(|one| (!one.failing).into()));
        let is_fallback = |one: &RoleStatus| one.kernels.as_ref().is_some_and(KernelChoice::is_fallback).into();
        registry.register(
            "kernel_fallback",
            "1 if a trial turned the role's fastest kernels down",
            by_role(is_fallback),
        );
        if let Some(capacity) = interview_capacity {
            let capacity = ConstGauge::new(capacity as i64);
            registry.register("interview_capacity", "The most interviews that admission lets in", capacity);
        }
        let adapters = self
            .adapters
            .into_iter()
            .map(|one| (vec![("name", one.name), ("digest", one.digest), ("default", one.is_default.to_string())], 1));
        registry.register("adapter", "The adapters being served", gauges(adapters));
    }
}

type Labels = Vec<(&'static str, String)>;

fn gauges(values: impl Iterator<Item = (Labels, i64)>) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    family
}

/// On a GPU, the memory allocated since the CUDA context was created, plus an estimate for the context itself. On a
/// CPU, the process's resident size.
pub(crate) fn used_bytes(device: &Device, gpu_free_at_start: u64) -> u64 {
    if let Some((free, total)) = device.gpu_memory() {
        return gpu_free_at_start.saturating_sub(free) + CUDA_RUNTIME_BYTES.min(total - gpu_free_at_start);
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
