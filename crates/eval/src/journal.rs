//! The answers of a run that has not finished, beside where it will be stored.

use crate::judge::Output;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
};

/// The first line identifies the answering model and its sampling. Each other line is a case's key with its output.
pub struct Journal {
    file: File,
    path: PathBuf,
    pub outputs: HashMap<String, Output>,
}

impl Journal {
    /// Opens the run's journal. One that was written for a different `answerer` is emptied.
    pub fn open(run: &Path, answerer: &Value) -> Result<Self> {
        let path = run.with_added_extension("partial");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let mut file = file.with_context(|| format!("cannot write {}", run.display()))?;
        let mut bytes = Vec::new();
        file.try_lock().with_context(|| format!("another run is writing {}", run.display()))?;
        file.read_to_end(&mut bytes)?;
        let mut lines = bytes.split(|&byte| byte == b'\n');
        let header = answerer.to_string();
        let mut outputs = HashMap::new();
        if lines.next() == Some(header.as_bytes()) {
            // A line that an interruption cut short is skipped.
            outputs.extend(lines.filter_map(|line| serde_json::from_slice::<(String, Output)>(line).ok()));
        } else {
            file.set_len(0)?;
            file.write_all(header.as_bytes())?;
        }
        Ok(Self { file, path, outputs })
    }

    pub fn add(&mut self, key: String, output: Output) -> Result<()> {
        self.file.write_all(format!("\n{}", json!([key, output])).as_bytes())?;
        self.outputs.insert(key, output);
        Ok(())
    }

    pub fn remove(self) -> Result<()> {
        Ok(fs::remove_file(self.path)?)
    }
}
