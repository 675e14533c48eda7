//! Two runs, case by case.

use crate::run::{Judged, Run};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::collections::HashMap;

#[derive(Default, Serialize)]
pub struct Comparison {
    pub compared: usize,
    pub regressions: Vec<String>,
    pub improvements: Vec<String>,
    pub annotation_changes: Vec<String>,
    pub contract_changes: Vec<String>,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// Both runs asked a model, with another temperature or limit of tokens.
    pub sampling_differs: bool,
    judge_versions: [u32; 2],
}

impl Comparison {
    pub fn new(old: &Run, new: &Run) -> Self {
        let mut this = Self { judge_versions: [old.judge_version, new.judge_version], ..Self::default() };
        this.sampling_differs = !old.sampling.is_null() && !new.sampling.is_null() && old.sampling != new.sampling;
        let mut left: HashMap<_, _> = old.cases.iter().map(|case| (&case.id, case)).collect();
        for case in &new.cases {
            match left.remove(&case.id) {
                None => this.added.push(case.id.clone()),
                Some(before) if before.contract_hash != case.contract_hash => {
                    this.contract_changes.push(case.id.clone())
                }
                Some(before) if old.judge_version == new.judge_version => this.add(before, case),
                Some(_) => {}
            }
        }
        this.removed = old.cases.iter().map(|case| &case.id).filter(|id| left.contains_key(id)).cloned().collect();
        this
    }

    fn add(&mut self, before: &Judged, now: &Judged) {
        self.compared += 1;
        for (list, belongs) in [
            (&mut self.regressions, before.verdict.passed && !now.verdict.passed),
            (&mut self.improvements, !before.verdict.passed && now.verdict.passed),
            (&mut self.annotation_changes, before.annotation_hash != now.annotation_hash),
        ] {
            list.extend(belongs.then(|| now.id.clone()));
        }
    }

    /// Having nothing to go by is not the same as finding no regression.
    pub fn gate(&self) -> Result<()> {
        let [old, new] = self.judge_versions;
        ensure!(
            old == new,
            "the judges' versions differ ({old} and {new}), so nothing can be compared; make both runs again"
        );
        ensure!(
            self.compared > 0,
            "nothing can be compared: no case has the same id, input and expectations in both runs"
        );
        ensure!(self.regressions.is_empty(), "{} of {} cases regressed", self.regressions.len(), self.compared);
        Ok(())
    }
}
