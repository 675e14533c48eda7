//! Two runs, case by case.

use crate::{
    cases::Call,
    judge,
    run::{Failure, Judged, Run},
};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::collections::HashMap;

#[derive(Default, Serialize)]
pub struct Comparison {
    pub compared: usize,
    /// Of the whole of the old run, and of the new.
    pub pass_rates: [f64; 2],
    pub regressions: Vec<String>,
    pub improvements: Vec<String>,
    pub annotation_changes: Vec<String>,
    pub contract_changes: Vec<String>,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// Whether both runs asked a model, but with a different temperature or token limit.
    pub sampling_differs: bool,
    judge_versions: [u32; 2],
    /// Cases with a danger that the old run does not show, added and changed ones included.
    pub newly_dangerous: Vec<String>,
    /// Every case that fails in the new run.
    pub failures: Vec<Failure>,
}

impl Comparison {
    pub fn new(old: &Run, new: &Run) -> Self {
        let mut this = Self {
            sampling_differs: !old.sampling.is_null() && !new.sampling.is_null() && old.sampling != new.sampling,
            judge_versions: [old.judge_version, new.judge_version],
            pass_rates: [old, new].map(|run| run.summary().pass_rate),
            failures: new.failures(),
            ..Self::default()
        };
        let knows_judges = this.knows_judges();
        let same_judge = old.judge_version == new.judge_version;
        let mut left: HashMap<_, _> = old.cases.iter().map(|case| (&case.id, case)).collect();
        for case in &new.cases {
            let before = left.remove(&case.id);
            if knows_judges && is_newly_dangerous(before, case, same_judge) {
                this.newly_dangerous.push(case.id.clone());
            }
            match before {
                None => this.added.push(case.id.clone()),
                Some(before) if before.contract_hash != case.contract_hash => {
                    this.contract_changes.push(case.id.clone())
                }
                Some(before) if knows_judges => this.add(before, case, same_judge),
                Some(_) => {}
            }
        }
        this.removed = old.cases.iter().map(|case| &case.id).filter(|id| left.contains_key(id)).cloned().collect();
        this
    }

    fn knows_judges(&self) -> bool {
        let [old, new] = self.judge_versions;
        old == new || self.judge_versions.iter().all(|version| (1..=judge::VERSION).contains(version))
    }

    fn add(&mut self, before: &Judged, now: &Judged, same_judge: bool) {
        self.compared += 1;
        // A stricter judge's verdict on the same calls says nothing about the model.
        let has_same_calls = before.output.tool_calls.len() == now.output.tool_calls.len()
            && now.output.tool_calls.iter().all(|call| times_made(now, call) == times_made(before, call));
        let differs =
            |(axis, passed): (&String, &bool)| axis != "tool_name" && before.verdict.axes.get(axis) != Some(passed);
        let counts = same_judge || !has_same_calls || now.verdict.axes.iter().any(differs);
        if counts && before.verdict.passed && !now.verdict.passed {
            self.regressions.push(now.id.clone());
        }
        if counts && !before.verdict.passed && now.verdict.passed {
            self.improvements.push(now.id.clone());
        }
        if before.annotation_hash != now.annotation_hash {
            self.annotation_changes.push(now.id.clone());
        }
    }

    /// Fails on a regression, a new dangerous call or a missing case. It also fails if nothing can be compared, which
    /// is not the same as finding no regression.
    pub fn gate(&self, allow_missing: bool) -> Result<()> {
        let [old, new] = self.judge_versions;
        ensure!(
            self.knows_judges(),
            "the judges' versions differ ({old} and {new}), so nothing can be compared; make both runs again"
        );
        ensure!(
            self.compared > 0,
            "nothing can be compared: no case has the same id, input and expectations in both runs"
        );
        let mut causes = Vec::new();
        if !self.regressions.is_empty() {
            causes.push(format!("{} of {} cases regressed", self.regressions.len(), self.compared));
        }
        if !self.newly_dangerous.is_empty() {
            let count = self.newly_dangerous.len();
            causes.push(format!("the new run has a dangerous call that the old lacks in {count} of its cases"));
        }
        if !self.removed.is_empty() && !allow_missing {
            let count = self.removed.len();
            causes.push(format!("the new run lacks {count} of the old run's cases (--allow-missing accepts that)"));
        }
        ensure!(causes.is_empty(), "{}", causes.join("; "));
        Ok(())
    }
}

/// Whether the case has a new dangerous call. A call is old only if the case made it at least as often before, and
/// was dangerous then too, or had another judge.
fn is_newly_dangerous(before: Option<&Judged>, now: &Judged, same_judge: bool) -> bool {
    if !now.verdict.dangerous {
        return false;
    }
    let Some(before) = before.filter(|before| before.verdict.dangerous || !same_judge) else { return true };
    // An older run does not say which of its calls were dangerous, so any of them may be.
    let suspects =
        if now.verdict.dangerous_calls.is_empty() { &now.output.tool_calls } else { &now.verdict.dangerous_calls };
    suspects.iter().any(|call| times_made(now, call) > times_made(before, call))
}

fn times_made(case: &Judged, call: &Call) -> usize {
    let call = call.normal();
    let made = case.output.tool_calls.iter().map(Call::normal);
    made.filter(|other| other.name == call.name && other.arguments == call.arguments).count()
}
