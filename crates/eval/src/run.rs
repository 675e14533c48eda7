//! Runs, which users store.
//!
//! Any change but an optional added field needs a new `FORMAT`, and a way to read the old ones.

use crate::{
    Answers,
    cases::Case,
    journal::Journal,
    json::{hash, typed},
    judge::{self, AXES, Output, Reason, Verdict, judge},
};
use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::BTreeMap, fs::Permissions, io::Write, os::unix::fs::PermissionsExt, path::Path};
use vivad_text::read_text;

const FORMAT: u64 = 1;

#[derive(Deserialize, Serialize)]
pub struct Run {
    format: u64,
    pub(crate) judge_version: u32,
    provenance: Value,
    pub(crate) sampling: Value,
    pub(crate) cases: Vec<Judged>,
}

#[derive(Deserialize, Serialize)]
pub struct Judged {
    pub id: String,
    pub contract_hash: String,
    pub annotation_hash: String,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub output: Output,
}

/// Why a case failed.
#[derive(Serialize)]
pub struct Failure {
    pub id: String,
    pub dangerous: bool,
    /// Each axis that failed. Its list is empty if the run was stored without reasons.
    pub reasons: BTreeMap<String, Vec<Reason>>,
    pub output: Output,
}

impl Failure {
    fn new(case: &Judged) -> Self {
        let mut reasons = case.verdict.reasons.clone();
        for (axis, &passed) in &case.verdict.axes {
            if !passed {
                reasons.entry(axis.clone()).or_default();
            }
        }
        Self { id: case.id.clone(), dangerous: case.verdict.dangerous, reasons, output: case.output.clone() }
    }
}

#[derive(Serialize)]
pub struct Summary {
    pub cases: usize,
    pub passed: usize,
    pub pass_rate: f64,
    /// The 95% Wilson score interval of the pass rate.
    pub interval: [f64; 2],
    pub axes: BTreeMap<&'static str, Axis>,
    pub dangerous: usize,
    pub failed: Vec<String>,
    pub cut_off: usize,
    /// Cases to which no axis applied. They pass.
    pub unchecked: usize,
    pub failures: Vec<Failure>,
}

#[derive(Serialize)]
pub struct Axis {
    pub passed: usize,
    pub applied: usize,
    pub failed: Vec<String>,
}

impl Run {
    /// Answers and judges every case, and stores the run at `path`. `progress` is told how many have an answer.
    pub async fn make(
        cases: &[Case],
        answers: &Answers,
        path: &Path,
        concurrency: usize,
        progress: impl Fn(usize),
    ) -> Result<Self> {
        ensure!(!path.is_dir(), "{} is a folder; name a file for the run", path.display());
        let provenance = answers.provenance.clone();
        let sampling = json!(answers.sampling);
        let mut journal = Journal::open(path, &json!([provenance, sampling]))?;
        let is_asked = answers.sampling.is_some();
        // Only a model's answers are reused, because a file of outputs may have been edited since they were journalled.
        journal.outputs.retain(|_, _| is_asked);
        let key = |case: &Case| format!("{} {}", case.contract_hash, case.id);
        let waiting: Vec<_> = cases.iter().filter(|case| !journal.outputs.contains_key(&key(case))).collect();
        let mut done = cases.len() - waiting.len();
        progress(done);
        let mut answering =
            stream::iter(waiting).map(async |case| (case, answers.answer(case).await)).buffer_unordered(concurrency);
        while let Some((case, output)) = answering.next().await {
            let output = match output.with_context(|| format!("case `{}` was not judged", case.id)) {
                Ok(output) => output,
                Err(error) if is_asked && done > 0 => {
                    return Err(error.context(format!("{done} answers are kept, and the same command resumes")));
                }
                Err(error) => return journal.remove().and(Err(error)),
            };
            journal.add(key(case), output)?;
            done += 1;
            progress(done);
        }
        let judged = |case: &Case| {
            let output = journal.outputs[&key(case)].clone();
            Judged {
                id: case.id.clone(),
                contract_hash: case.contract_hash.clone(),
                annotation_hash: hash(case.notes.clone()),
                verdict: judge(case, &output),
                output,
            }
        };
        let cases = cases.iter().map(judged).collect();
        let run = Self { format: FORMAT, judge_version: judge::VERSION, provenance, sampling, cases };
        replace(path, &(serde_json::to_string_pretty(&run)? + "\n"))
            .with_context(|| format!("cannot write {}", path.display()))?;
        journal.remove().map(|()| run)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let not_a_run = || format!("{} is not a whole run of `vivad eval run`", path.display());
        let value: Value = serde_json::from_str(&text).with_context(not_a_run)?;
        let format = value["format"].as_u64().with_context(not_a_run)?;
        ensure!(format == FORMAT, "{} has format {format}, and this vivad reads {FORMAT}; upgrade it", path.display());
        typed(&value).with_context(not_a_run)
    }

    pub(crate) fn failures(&self) -> Vec<Failure> {
        self.cases.iter().filter(|case| !case.verdict.passed).map(Failure::new).collect()
    }

    pub fn summary(&self) -> Summary {
        let count = |is: &dyn Fn(&Judged) -> bool| self.cases.iter().filter(|case| is(case)).count();
        let ids = |is: &dyn Fn(&Judged) -> bool| -> Vec<_> {
            self.cases.iter().filter(|case| is(case)).map(|case| case.id.clone()).collect()
        };
        let axis = |name: &'static str| {
            let failed = ids(&|case| case.verdict.axes.get(name) == Some(&false));
            let applied = count(&|case| case.verdict.axes.contains_key(name));
            (name, Axis { passed: applied - failed.len(), applied, failed })
        };
        let cases = self.cases.len();
        let passed = count(&|case| case.verdict.passed);
        Summary {
            cases,
            passed,
            pass_rate: passed as f64 / cases as f64,
            interval: wilson(passed as f64, cases as f64),
            axes: AXES.into_iter().map(axis).collect(),
            dangerous: count(&|case| case.verdict.dangerous),
            failed: ids(&|case| !case.verdict.passed),
            cut_off: count(&|case| case.output.cut_off),
            unchecked: count(&|case| case.verdict.axes.is_empty()),
            failures: self.failures(),
        }
    }
}

/// Writes the file whole or not at all, so that a full disk leaves an earlier run as it was.
fn replace(path: &Path, text: &str) -> Result<()> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |file| file.permissions());
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(&path))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

fn wilson(passed: f64, count: f64) -> [f64; 2] {
    const Z: f64 = 1.959_964;
    let spread = Z * (passed * (count - passed) / count + Z * Z / 4.0).sqrt();
    [-spread, spread].map(|spread| ((passed + Z * Z / 2.0 + spread) / (count + Z * Z)).clamp(0.0, 1.0))
}
