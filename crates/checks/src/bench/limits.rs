//! What a benchmark run is compared with: a file of limits, and a saved run.

use super::Figure;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};
use vivad_engine::read_text;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    device: Vec<Limits>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    name: String,
    profile: String,
    figures: HashMap<String, Limit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Limit {
    limit: f64,
    goal: Option<f64>,
}

impl Limits {
    /// Reads the first table for this profile whose name is part of the device's name. It is an error if there is none,
    /// because nothing would be checked.
    pub fn read(path: &Path, device: &str, profile: &str) -> Result<Self> {
        let file: File =
            toml::from_str(&read_text(path)?).with_context(|| format!("{} is not a file of limits", path.display()))?;
        let fits = |own: &Self| own.profile == profile && device.to_lowercase().contains(&own.name.to_lowercase());
        file.device.into_iter().find(fits).with_context(|| {
            format!("{} has no limits for profile `{profile}` on {device}; add a table, or run `vivad bench` without limits", path.display())
        })
    }

    pub fn mark(&self, figure: &mut Figure) {
        if let Some(own) = self.figures.get(&figure.name) {
            figure.limit = Some(own.limit);
            figure.goal = own.goal;
        }
    }
}

#[derive(Deserialize, PartialEq, Serialize)]
pub struct Measured {
    pub model: String,
    pub precision: String,
}

#[derive(Deserialize)]
pub struct Saved {
    pub device: String,
    profile: String,
    synthetic: bool,
    /// By role. A run of 0.1.0 names only its profile.
    models: Option<BTreeMap<String, Measured>>,
    figures: Vec<SavedFigure>,
}

#[derive(Deserialize)]
struct SavedFigure {
    name: String,
    value: f64,
}

impl Saved {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&read_text(path)?)
            .with_context(|| format!("{} is not the output of `vivad bench --json`", path.display()))
    }

    /// Refuses a run of other models, whose ratio would say nothing about this build or this machine.
    pub fn check_alike(&self, profile: &str, synthetic: bool, models: &BTreeMap<String, Measured>) -> Result<()> {
        const ADVICE: &str = "so the two are not compared";
        ensure!(self.synthetic == synthetic, "only one of the runs has seeded weights, {ADVICE}");
        ensure!(
            self.profile == profile || (self.models.is_some() && !synthetic),
            "the saved run has the profile `{}` and this one `{profile}`, {ADVICE}",
            self.profile
        );
        for (role, saved) in self.models.iter().flatten() {
            let own = models.get(role).unwrap_or(saved);
            ensure!(
                own == saved,
                "the saved run's {role} is {} in {}, and this one's {} in {}, {ADVICE}",
                saved.model,
                saved.precision,
                own.model,
                own.precision
            );
        }
        Ok(())
    }

    /// A run that 0.1.0 made from a config file does not say, so no ratio to it can be given.
    pub fn has_known_models(&self) -> bool {
        self.models.is_some() || self.profile != "config"
    }

    pub fn value(&self, name: &str) -> Option<f64> {
        self.figures.iter().find(|figure| figure.name == name).map(|figure| figure.value)
    }
}
