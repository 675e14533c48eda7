//! What each role provides, for each engine that can run it.

use crate::{Front, Part};
use anyhow::Result;
use std::{any::Any, sync::Arc};
use vivad_config::{Config, ModelEngine, ModelTable, Shapes};
use vivad_ops::{KernelPath, Target};
use vivad_runtime::{BuildRunner, Footprint, Inbox, Provenance};
use vivad_store::{Files, Progress, Seeded};

pub struct RoleDefinition {
    /// Chooses the model for the table's engine. Nothing else branches on the engine.
    pub read: fn(&Files, ModelTable, &Config) -> Result<Box<dyn Model>>,
    pub seeded: fn(Shapes) -> Seeded,
}

/// A model as its files describe it, before any weight is read.
pub trait Model: Any + Send + Sync {
    /// Its precision and engine. The caller adds its name.
    fn provenance(&self, target: Target) -> Provenance;

    fn footprint(&self, config: &Config, target: Target) -> Result<Footprint>;

    /// The parts whose GPU kernels a trial chooses.
    fn parts(&self) -> Result<Vec<Part>> {
        Ok(Vec::new())
    }

    /// Sets the path of each of its parts. Until then all are plain.
    fn set_kernels(&mut self, _paths: &[KernelPath]) {}

    /// Reads the weights. This blocks.
    fn load(&self, files: &Files, provenance: Provenance, setup: Setup) -> Result<Loaded>;
}

pub struct Setup {
    pub inbox: Inbox,
    pub progress: Progress,
    /// The GPU's memory that lies outside the budget.
    pub outside_budget_bytes: u64,
}

pub struct Loaded {
    pub front: Arc<dyn Front>,
    pub runner: BuildRunner,
}

pub fn provenance(engine: ModelEngine, precision: impl Into<String>) -> Provenance {
    Provenance { engine: engine.into(), precision: precision.into(), ..Provenance::default() }
}
