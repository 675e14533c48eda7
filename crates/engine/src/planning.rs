//! What is settled before any weight is read: the device, the models' files and the memory plan.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::task::spawn_blocking;
use vivad_config::{Config, DeviceKind, Precision, Profile, Role, Shapes};
use vivad_interview::INTERVIEW_BYTES;
use vivad_ops::{Device, Target};
use vivad_roles::{FaceDetector, ModelSpec, SavedAdapter};
use vivad_runtime::Plan;
use vivad_store::Progress;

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
        FaceDetector::open(&config, progress.clone())?;
        config.llm.iter().flat_map(|llm| &llm.adapters).try_for_each(|(name, source)| {
            SavedAdapter::read(source, config.folder(), Some(progress.clone()))
                .map(drop)
                .with_context(|| format!("adapter `{name}`"))
        })
    })
    .await??;
    Ok(specs)
}

/// Needs no GPU, reads no weight and downloads nothing. This blocks.
pub fn predict_plan(config: &Config) -> Result<Plan> {
    let device = open_device(config.device.kind).ok();
    let read = |role| {
        ModelSpec::read(role, config, None).or_else(|error| {
            // A profile's model that has not been downloaded is planned from its known shapes.
            let names = |own: &Config| {
                own.table(role)
                    .map(|table| (table.location.model.to_owned(), table.engine, table.file.map(str::to_owned)))
            };
            let profile =
                [Profile::T4, Profile::Small].into_iter().find(|profile| names(&profile.config()) == names(config));
            ModelSpec::read(
                role,
                &Config { synthetic: Some(Shapes::Of(profile.ok_or(error)?)), ..config.clone() },
                None,
            )
        })
    };
    let mut specs = config.roles().map(read).collect::<Result<Vec<_>>>()?;
    expect_kernels(config, &mut specs, device.as_ref())?;
    plan(config, &specs, device.as_ref())
}

/// On a GPU, gives each spec the kernels that it takes if none fails its trial.
pub(crate) fn expect_kernels(config: &Config, specs: &mut [ModelSpec], device: Option<&Device>) -> Result<()> {
    if Plan::target(config, device) == Target::Cuda {
        for spec in specs {
            ensure!(
                config.table(spec.role).is_none_or(|table| table.precision != Precision::F32),
                "`{}.precision` is `f32`, which only a CPU has; on a GPU, `auto` is f16",
                spec.role
            );
            let fastest: Vec<_> = spec.parts(config.device.kernels)?.iter().map(|part| part.paths[0]).collect();
            spec.set_kernels(&fastest);
        }
    }
    Ok(())
}

pub(crate) fn plan(config: &Config, specs: &[ModelSpec], device: Option<&Device>) -> Result<Plan> {
    let mut footprints = Vec::new();
    for spec in specs {
        let mut footprint = spec.footprint(config, Plan::target(config, device))?;
        if spec.role == Role::Speech {
            footprint.host_parts.push(("interviews", config.server.max_interviews.min(1 << 20) * INTERVIEW_BYTES));
        }
        footprints.push((spec.role, footprint));
    }
    Plan::new(config, &footprints, device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beside_a_gpu_open_calls_get_what_the_hosts_budget_leaves() {
        let mut config = Config { synthetic: Some(Shapes::Tiny), ..Profile::T4.config() };
        config.llm = None;
        let specs: Vec<_> = config.roles().map(|role| ModelSpec::read(role, &config, None).unwrap()).collect();
        let mut room = |mebibytes: u64| {
            config.device.host_memory_budget = Some(vivad_config::Size(mebibytes << 20));
            plan(&config, &specs, None).map(|plan| plan.call_bytes >> 20)
        };
        assert!(room(100).unwrap_err().to_string().contains("raise it to 3015MiB"));
        assert_eq!([3015, 4015].map(|budget| room(budget).unwrap()), [384, 1384]);
    }
}
