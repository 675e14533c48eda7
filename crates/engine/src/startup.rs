//! From a config to models that are ready.

use crate::{
    Architecture, Blueprint, Config, Engine, Plan, Progress, Provenance, Role,
    config::DeviceKind,
    device::{Inbox, Model},
    embedding::Embedder,
    engine::Placed,
    llm::{Llm, Saved},
    speech::{Speech, Tokens},
    vision::Vision,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use std::{sync::Arc, time::Instant};
use tokio::{sync::Barrier, task::spawn_blocking};
use vivad_media::LogMel;
use vivad_ops::{Device, Target};

pub fn open_device(kind: DeviceKind) -> Result<Device> {
    match kind {
        DeviceKind::Cpu => Ok(Device::cpu()),
        DeviceKind::Cuda => Device::cuda().map_err(|cause| {
            anyhow::anyhow!("no GPU can be used: {cause}\nOn a CPU, try `--profile small`, or set the device to `cpu`.")
        }),
        DeviceKind::Auto => Ok(Device::cuda().unwrap_or_else(|_| Device::cpu())),
    }
}

/// Downloads whatever the config names and the cache lacks.
pub async fn pull(config: &Config, progress: &Progress) -> Result<Vec<Blueprint>> {
    let blueprints = try_join_all(config.roles().map(|role| {
        let (config, progress) = (config.clone(), progress.clone());
        async move { spawn_blocking(move || Blueprint::read(role, &config, Some(progress))).await? }
    }))
    .await?;
    let (config, progress) = (config.clone(), progress.clone());
    spawn_blocking(move || {
        config.llm.iter().flat_map(|llm| &llm.adapters).try_for_each(|(name, source)| {
            Saved::read(source, config.folder(), Some(progress.clone()))
                .map(drop)
                .with_context(|| format!("adapter `{name}`"))
        })
    })
    .await??;
    Ok(blueprints)
}

/// The part of a role that prepares its requests.
enum Front {
    Speech(Arc<Speech>),
    Vision(Arc<Vision>),
    Embedding(Arc<Embedder>),
    Llm(Arc<Llm>),
}

impl Engine {
    /// Downloads, plans the memory, and loads the models side by side. Each role serves as soon as it is ready.
    pub async fn load(self: &Arc<Self>) -> Result<()> {
        let (start, blueprints) = (Instant::now(), pull(&self.config, &self.progress).await?);
        let this = self.clone();
        let (plan, blueprints) =
            spawn_blocking(move || (Plan::new(&this.config, &blueprints, Some(&this.device)), blueprints)).await?;
        let plan = plan?;
        plan.room_bytes().into_iter().for_each(|bytes| self.room.bound(bytes));
        let inbox = Inbox::start(self.device.clone(), plan.kv_blocks(), self.shared.clone())?;
        let provenances: Vec<(Role, Provenance)> =
            blueprints.iter().map(|one| (one.role, one.provenance(self.device.target()))).collect();
        let context = self.placed.get_or_init(|| Placed { plan, provenances }).plan.context;

        // On a CPU, loading one model would spoil the timing of another's steps.
        let loaded = &Barrier::new(if self.device.target() == Target::Cpu { blueprints.len() } else { 1 });
        try_join_all(blueprints.into_iter().map(|blueprint| {
            let (this, inbox, role) = (self.clone(), inbox.clone(), blueprint.role);
            async move {
                let own = inbox.clone();
                let (front, model) = spawn_blocking(move || this.build(&blueprint, context, own)).await??;
                loaded.wait().await;
                inbox.install(model).await.with_context(|| format!("[{role}]: the model cannot run"))?;
                match front {
                    Front::Speech(front) => drop(self.speech.set(front)),
                    Front::Vision(front) => drop(self.vision.set(front)),
                    Front::Embedding(front) => drop(self.embedding.set(front)),
                    Front::Llm(front) => drop(self.llm.set(front)),
                };
                self.ready.send_modify(|ready| ready.push(role));
                tracing::info!("{role} is ready after {:.1} s", start.elapsed().as_secs_f32());
                anyhow::Ok(())
            }
        }))
        .await?;
        Ok(())
    }

    fn build(&self, blueprint: &Blueprint, context: usize, inbox: Inbox) -> Result<(Front, Model)> {
        let (files, config, provenance) = (&blueprint.files, &self.config, blueprint.provenance(self.device.target()));
        let front = || -> Result<Front> {
            Ok(match &blueprint.architecture {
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
                    let llm = Llm::new(blueprint, model, config, context, &self.device, inbox)?;
                    llm.adapters.apply(|| Ok(config.clone()), &self.progress)?;
                    Front::Llm(llm.into())
                }
            })
        };
        let front = front().with_context(|| format!("[{}]: {}", blueprint.role, files.name))?;
        let model = blueprint.load(&self.device)?;
        if matches!(&model, Model::Vision(model) if !model.gives_vectors()) {
            tracing::warn!("{} gives no hidden state, so features have probabilities and an empty vector", files.name);
        }
        Ok((front, model))
    }
}
