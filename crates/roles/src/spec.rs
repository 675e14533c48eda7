//! A role's model together with its files.

use crate::{Loaded, Part, Setup, definition, model::Model};
use anyhow::{Context, Result};
use std::any::Any;
use vivad_config::{Config, Kernels, Role};
use vivad_ops::{KernelPath, Target};
use vivad_runtime::{Footprint, Provenance};
use vivad_store::{Files, Progress, ensure_built};

pub struct ModelSpec {
    pub role: Role,
    pub files: Files,
    model: Box<dyn Model>,
}

impl ModelSpec {
    /// With `progress`, missing files are downloaded. This blocks.
    pub fn read(role: Role, config: &Config, progress: Option<Progress>) -> Result<Self> {
        let read = || {
            let table = config.table(role).unwrap_or_default();
            ensure_built(table.engine)?;
            let files = match config.synthetic {
                Some(shapes) => Files::seeded(format!("synthetic {role}"), (definition(role).seeded)(shapes)),
                None => Files::open(config.location(role).context("it is not configured")?, config.folder(), progress)?,
            };
            anyhow::Ok(Self { role, model: (definition(role).read)(&files, table, config)?, files })
        };
        read().with_context(|| format!("[{role}]"))
    }

    /// The model, if it is of this type.
    pub fn model<T: Any>(&self) -> Option<&T> {
        (&*self.model as &dyn Any).downcast_ref()
    }

    pub fn provenance(&self, target: Target) -> Provenance {
        Provenance {
            model: self.files.name.clone(),
            revision: self.files.revision().into(),
            ..self.model.provenance(target)
        }
    }

    /// The weights are counted as the model's kernels hold them.
    pub fn footprint(&self, config: &Config, target: Target) -> Result<Footprint> {
        let footprint = self.model.footprint(config, target).with_context(|| self.cannot_load())?;
        Ok(Footprint { is_estimated: self.files.is_seeded(), ..footprint })
    }

    /// Its parts, in the order of [`Self::set_kernels`].
    pub fn parts(&self, allowed: Kernels) -> Result<Vec<Part>> {
        let mut parts = self.model.parts()?;
        for part in &mut parts {
            if allowed == Kernels::Plain {
                part.limit = Some("`device.kernels` says so");
            }
            if part.limit.is_some() {
                part.paths = vec![KernelPath::Plain];
            }
        }
        Ok(parts)
    }

    pub fn set_kernels(&mut self, paths: &[KernelPath]) {
        if !paths.is_empty() {
            self.model.set_kernels(paths);
        }
    }

    /// This blocks.
    pub fn load(&self, setup: Setup) -> Result<Loaded> {
        let provenance = self.provenance(setup.inbox.runtime.device.target());
        self.model.load(&self.files, provenance, setup).with_context(|| self.cannot_load())
    }

    fn cannot_load(&self) -> String {
        format!("[{}]: cannot load {}", self.role, self.files.name)
    }
}
