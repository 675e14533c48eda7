//! What a benchmark run is compared with: a file of limits, and a saved run.

use super::Figure;
use anyhow::{Context, Result};
use serde::Deserialize;
use std::{collections::HashMap, path::Path};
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

#[derive(Deserialize)]
pub struct Saved {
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

    pub fn value(&self, name: &str) -> Option<f64> {
        self.figures.iter().find(|figure| figure.name == name).map(|figure| figure.value)
    }
}
