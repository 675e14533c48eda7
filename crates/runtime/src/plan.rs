//! Where the memory budget goes. It is settled before anything loads, and nothing grows past it.

use crate::BODY_COPIES;
use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde::Serialize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use vivad_config::{Config, DeviceKind, Role};
use vivad_ops::{Device, Target};
use vivad_scheduler::{BLOCK_TOKENS, KvDemand, plan_kv};

/// The CUDA context, cuBLAS and the kernels. An estimate.
pub const CUDA_RUNTIME_BYTES: u64 = 450 << 20;
/// The program, its tokenizers, and inputs that have been prepared for the next steps.
const CPU_RUNTIME_BYTES: u64 = 900 << 20;
const KV_CACHE: &str = "KV cache";
/// What a plan for a GPU assumes where there is neither a GPU nor a configured budget.
const T4_BUDGET: u64 = 14 << 30;

/// The memory that one role needs.
#[derive(Default)]
pub struct Footprint {
    /// What it keeps on the device, by name.
    pub parts: Vec<(&'static str, usize)>,
    /// The activations of its largest step, in the workspace that candle's models share.
    pub shared_workspace: usize,
    /// What it keeps in host memory, whatever the device.
    pub host_parts: Vec<(&'static str, usize)>,
    pub kv: Option<KvDemand>,
    /// Whether the sizes come from a profile's known shapes, and not from the model's files.
    pub is_estimated: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub role: Option<Role>,
    pub name: &'static str,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub device: &'static str,
    pub budget_bytes: u64,
    pub total_bytes: u64,
    pub parts: Vec<Part>,
    pub kv_tokens: usize,
    pub context: usize,
    /// Roles whose files have not been downloaded, so that their sizes come from their profile's known shapes.
    pub estimated: Vec<Role>,
    /// The host memory that open calls may hold together.
    #[serde(skip)]
    pub call_bytes: u64,
}

impl Plan {
    pub fn new(config: &Config, roles: &[(Role, Footprint)], device: Option<&Device>) -> Result<Self> {
        let target = Self::target(config, device);
        let budget = budget(config, target, device)?;
        let mut parts = Vec::new();
        let mut host_parts = Vec::new();
        for (role, footprint) in roles {
            let part = |&(name, bytes): &(&'static str, usize)| Part { role: Some(*role), name, bytes: bytes as u64 };
            parts.extend(footprint.parts.iter().map(part));
            host_parts.extend(footprint.host_parts.iter().map(part));
        }
        host_parts.push(Part { role: None, name: "runtime", bytes: CPU_RUNTIME_BYTES });
        host_parts.push(Part { role: None, name: "open calls", bytes: open_calls_bytes(config) });
        let host_bytes = host_parts.iter().map(|part| part.bytes).sum();
        let workspace = roles.iter().map(|(_, footprint)| footprint.shared_workspace).max().unwrap_or(0);
        parts.push(Part { role: None, name: "workspace", bytes: workspace as u64 });
        match target {
            Target::Cpu => parts.extend(host_parts),
            Target::Cuda => parts.push(Part { role: None, name: "runtime", bytes: CUDA_RUNTIME_BYTES }),
        }

        let (kv_role, demand) = roles.iter().find_map(|(role, footprint)| Some((*role, footprint.kv?))).unzip();
        let fixed = parts.iter().map(|part| part.bytes).sum();
        let kv = match plan_kv(budget, fixed, demand) {
            Ok(kv) => kv,
            Err(shortfall) => bail!(
                "the models need {}, and the memory budget is {}; raise `device.memory_budget` to {}MiB, or {}",
                ByteSize(shortfall.needed),
                ByteSize(budget),
                shortfall.needed.div_ceil(1 << 20),
                shortfall.fitting_context.map_or("choose smaller or fewer models".into(), |context| format!(
                    "set `llm.context = {context}`"
                )),
            ),
        };
        parts.extend(kv_role.map(|role| Part { role: Some(role), name: KV_CACHE, bytes: kv.bytes }));
        parts.sort_by_key(|part| (part.role.is_none(), part.role));
        let spare_host_bytes =
            if target == Target::Cpu { budget - fixed - kv.bytes } else { spare_host_bytes(config, host_bytes)? };
        Ok(Self {
            call_bytes: open_calls_bytes(config) + spare_host_bytes,
            device: if target == Target::Cpu { "cpu" } else { "cuda" },
            budget_bytes: budget,
            total_bytes: fixed + kv.bytes,
            parts,
            kv_tokens: kv.blocks * BLOCK_TOKENS,
            context: kv.context,
            estimated: roles.iter().filter(|(_, footprint)| footprint.is_estimated).map(|(role, _)| *role).collect(),
        })
    }

    /// What the plan is for. Without a device, the config says.
    pub fn target(config: &Config, device: Option<&Device>) -> Target {
        device.map_or(if config.device.kind == DeviceKind::Cuda { Target::Cuda } else { Target::Cpu }, Device::target)
    }

    /// The KV cache's bytes for one token. `None` without an LLM.
    pub fn kv_token_bytes(&self) -> Option<u64> {
        self.parts.iter().find(|part| part.name == KV_CACHE)?.bytes.checked_div(self.kv_tokens as u64)
    }

    pub fn kv_blocks(&self) -> usize {
        self.kv_tokens / BLOCK_TOKENS
    }

    pub fn bytes_of(&self, role: Role) -> u64 {
        self.parts.iter().filter(|part| part.role == Some(role)).map(|part| part.bytes).sum()
    }
}

/// The least host memory for open calls: the largest body, and what any call may hold beside its body. Open calls also
/// get whatever the plan leaves over.
fn open_calls_bytes(config: &Config) -> u64 {
    BODY_COPIES * config.limits.request_size.0.min(1 << 50) + (192 << 20)
}

/// On a GPU, the host memory that is left beside what is `needed`.
fn spare_host_bytes(config: &Config, needed: u64) -> Result<u64> {
    match config.device.host_memory_budget {
        Some(budget) if budget.0 < needed => {
            bail!("`device.host_memory_budget` is {}; raise it to {}MiB", ByteSize(budget.0), needed.div_ceil(1 << 20))
        }
        budget => Ok(budget.map_or_else(available_host_bytes, |budget| budget.0).saturating_sub(needed)),
    }
}

fn available_host_bytes() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    system.available_memory().min(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory))
}

fn budget(config: &Config, target: Target, device: Option<&Device>) -> Result<u64> {
    let configured = config.device.memory_budget.map(|size| size.0);
    if target == Target::Cpu {
        return Ok(configured.unwrap_or_else(available_host_bytes));
    }
    // The CUDA context already exists, so its memory is missing from the driver's free figure.
    let free = device.and_then(Device::gpu_memory).map(|(free, _)| free);
    match (configured, free) {
        (Some(budget), Some(free)) if budget > free + CUDA_RUNTIME_BYTES => {
            bail!("`device.memory_budget` is {}, but the GPU has only {} free", ByteSize(budget), ByteSize(free))
        }
        _ => Ok(configured.or(free).unwrap_or(T4_BUDGET)),
    }
}
