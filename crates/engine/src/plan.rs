//! Where the memory budget goes. It is settled before anything loads, and nothing grows past it.

use crate::{
    Architecture, BODY_COPIES, Config, ModelSpec, Profile, Role, Shapes,
    config::{DeviceKind, ModelEngine, Precision},
    interview::INTERVIEW_BYTES,
    vision::DECODING_BYTES_A_MEGAPIXEL,
};
use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use vivad_ops::{Device, KernelPath, Target};
use vivad_scheduler::{BLOCK_TOKENS, KvDemand, SPEECH_SLOTS, plan_kv};

/// The CUDA context, cuBLAS and the kernels. An estimate.
pub(crate) const CUDA_RUNTIME_BYTES: u64 = 450 << 20;
/// The program, its tokenizers, and inputs that have been prepared for the next steps.
const CPU_RUNTIME_BYTES: u64 = 900 << 20;
const KV_CACHE: &str = "KV cache";
const OPEN_CALLS: &str = "open calls";
/// What a plan for a GPU assumes where there is neither a GPU nor a configured budget.
const T4_BUDGET: u64 = 14 << 30;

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
    pub(crate) call_bytes: u64,
}

impl Plan {
    /// Needs no GPU, reads no weight and downloads nothing. This blocks.
    pub fn predict(config: &Config) -> Result<Self> {
        let device = crate::open_device(config.device.kind).ok();
        let read = |role| {
            ModelSpec::read(role, config, None).or_else(|error| {
                let same = |own: &Config| {
                    let theirs = own.runner(role);
                    let ours = config.runner(role);
                    own.location(role).map(|at| at.model) == config.location(role).map(|at| at.model)
                        && (theirs.engine, theirs.file) == (ours.engine, ours.file)
                };
                let profile =
                    [Profile::T4, Profile::Small].into_iter().find(|profile| same(&profile.config())).ok_or(error)?;
                ModelSpec::read(role, &Config { synthetic: Some(Shapes::Of(profile)), ..config.clone() }, None)
            })
        };
        let mut specs = config.roles().map(read).collect::<Result<Vec<_>>>()?;
        expect_kernels(config, &mut specs, device.as_ref())?;
        Self::new(config, &specs, device.as_ref())
    }

    /// Each spec's weights are counted as its kernels hold them.
    pub(crate) fn new(config: &Config, specs: &[ModelSpec], device: Option<&Device>) -> Result<Self> {
        let target = target(config, device);
        let budget = budget(config, target, device)?;
        let mut parts = Vec::new();
        let mut demand = None;
        let mut workspace = 0;
        for spec in specs {
            let mut add = |name, bytes: usize| parts.push(Part { role: Some(spec.role), name, bytes: bytes as u64 });
            add("weights", spec.weight_bytes(target)?);
            match spec.engine() {
                ModelEngine::Candle => workspace = workspace.max(spec.workspace_bytes(target)),
                _ => add("own workspace", spec.workspace_bytes(target)),
            }
            match (&spec.architecture, &config.llm) {
                (Architecture::Speech(model), _) => add("slots", SPEECH_SLOTS * model.slot_bytes(target)),
                (Architecture::Llm(model), Some(llm)) => {
                    let options = &spec.llm_options;
                    add(
                        "adapter slots",
                        llm.adapter_slots
                            .saturating_mul(model.adapter_bytes(llm.max_adapter_rank.min(1 << 20), target))
                            .min(1 << 60),
                    );
                    let configured_context = llm.context.map(usize::from);
                    if let Some(context) = configured_context.filter(|&context| context > model.context) {
                        bail!("`llm.context` is {context}, but the model takes at most {} tokens", model.context);
                    }
                    // The KV pool is smaller on a CPU, because a host has other uses for its memory and a GPU does not.
                    let most_contexts = if target == Target::Cpu { 8 } else { 64 };
                    let token_bytes = model.kv_token_bytes(options.kv_type, target) as u64;
                    if options.kernels != KernelPath::Plain {
                        add("step buffers", model.step_shape(options).device_bytes());
                    }
                    demand =
                        Some(KvDemand { token_bytes, model_context: model.context, configured_context, most_contexts });
                }
                _ => {}
            }
        }
        parts.push(Part { role: None, name: "workspace", bytes: workspace as u64 });
        match target {
            Target::Cpu => parts.extend(host_parts(config)),
            Target::Cuda => parts.push(Part { role: None, name: "runtime", bytes: CUDA_RUNTIME_BYTES }),
        }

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
        parts.extend(demand.map(|_| Part { role: Some(Role::Llm), name: KV_CACHE, bytes: kv.bytes }));
        parts.sort_by_key(|part| (part.role.is_none(), part.role));
        let spare_host_bytes =
            if target == Target::Cpu { budget - fixed - kv.bytes } else { spare_host_bytes(config)? };
        Ok(Self {
            call_bytes: open_calls_bytes(config) + spare_host_bytes,
            device: if target == Target::Cpu { "cpu" } else { "cuda" },
            budget_bytes: budget,
            total_bytes: fixed + kv.bytes,
            parts,
            kv_tokens: kv.blocks * BLOCK_TOKENS,
            context: kv.context,
            estimated: specs.iter().filter(|spec| spec.files.is_synthetic()).map(|spec| spec.role).collect(),
        })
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

fn target(config: &Config, device: Option<&Device>) -> Target {
    device.map_or(if config.device.kind == DeviceKind::Cuda { Target::Cuda } else { Target::Cpu }, Device::target)
}

/// On a GPU, gives each spec the kernels that it takes if none fails its trial.
pub(crate) fn expect_kernels(config: &Config, specs: &mut [ModelSpec], device: Option<&Device>) -> Result<()> {
    if target(config, device) == Target::Cuda {
        for spec in specs {
            ensure!(
                spec.precision != Precision::F32,
                "`{}.precision` is `f32`, which only a CPU has; on a GPU, `auto` is f16",
                spec.role
            );
            spec.expect_kernels(config.device.kernels)?;
        }
    }
    Ok(())
}

/// The least host memory for open calls: the largest body, and what any call may hold beside its body. Open calls also
/// get whatever the plan leaves over.
fn open_calls_bytes(config: &Config) -> u64 {
    BODY_COPIES * config.limits.request_size.0.min(1 << 50) + (192 << 20)
}

/// The parts of the plan that are in host memory, whatever the device.
fn host_parts(config: &Config) -> Vec<Part> {
    let interviews = (config.server.max_interviews.min(1 << 20) * INTERVIEW_BYTES) as u64;
    let image_decoding = (config.limits.image_megapixels.min(1e9) * DECODING_BYTES_A_MEGAPIXEL) as u64;
    let parts = [
        Part { role: Some(Role::Speech), name: "interviews", bytes: interviews },
        Part { role: Some(Role::Vision), name: "image decoding", bytes: image_decoding },
        Part { role: None, name: "runtime", bytes: CPU_RUNTIME_BYTES },
        Part { role: None, name: OPEN_CALLS, bytes: open_calls_bytes(config) },
    ];
    parts.into_iter().filter(|part| part.role.is_none_or(|role| config.location(role).is_some())).collect()
}

/// On a GPU, the host memory that is left after [`host_parts`].
fn spare_host_bytes(config: &Config) -> Result<u64> {
    let needed: u64 = host_parts(config).iter().map(|part| part.bytes).sum();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beside_a_gpu_open_calls_get_what_the_hosts_budget_leaves() {
        let mut config = Config { synthetic: Some(Shapes::Tiny), ..Profile::T4.config() };
        config.llm = None;
        let mut room = |mebibytes: u64| {
            config.device.host_memory_budget = Some(crate::config::Size(mebibytes << 20));
            Plan::new(&config, &[], None).map(|plan| plan.call_bytes >> 20)
        };
        assert!(room(100).unwrap_err().to_string().contains("raise it to 3015MiB"));
        assert_eq!([3015, 4015].map(|budget| room(budget).unwrap()), [384, 1384]);
    }
}
