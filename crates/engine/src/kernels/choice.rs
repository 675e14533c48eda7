//! From a trial's verdicts to the kernels that serve.

use super::Verdict;
use anyhow::{Result, bail};
use std::fmt;
use vivad_config::Role;
use vivad_ops::KernelPath;

/// A right path is turned down only if a simpler one is this many times as fast. A trial is short and runs at the
/// card's boost clock, so a smaller difference says little about a card that sits at its power cap.
const CLEAR_LOSS: f64 = 1.2;

/// The kernels of each part of one model.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelChoice {
    pub parts: Vec<PartChoice>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PartChoice {
    pub name: &'static str,
    pub path: KernelPath,
    /// Why no faster path was tried.
    limit: Option<&'static str>,
    /// Why each faster path that was tried does not serve.
    turned_down: Vec<String>,
}

impl KernelChoice {
    pub fn paths(&self) -> Vec<KernelPath> {
        self.parts.iter().map(|part| part.path).collect()
    }

    /// Whether a trial turned a faster path down.
    pub fn is_fallback(&self) -> bool {
        self.parts.iter().any(|part| !part.turned_down.is_empty())
    }

    pub(crate) fn warning(&self, role: Role) -> Option<String> {
        self.is_fallback().then(|| format!("the {role} model fell back to slower kernels, which are {self}"))
    }
}

impl PartChoice {
    /// Takes the first path that is right and not clearly slower than a later one. The error says what is wrong with
    /// each.
    pub(super) fn new(name: &'static str, verdicts: &[Verdict], limit: Option<&'static str>) -> Result<Self> {
        let mut turned_down = Vec::new();
        for (index, verdict) in verdicts.iter().enumerate() {
            match objection(verdict, &verdicts[index + 1..]) {
                Some(objection) => turned_down.push(format!("{} {objection}", subject_of(verdict.path))),
                None => return Ok(Self { name, path: verdict.path, limit, turned_down }),
            }
        }
        bail!("{}. `vivad doctor --device cuda` checks each kernel by itself", turned_down.join("; "))
    }
}

fn objection(verdict: &Verdict, simpler: &[Verdict]) -> Option<String> {
    match &verdict.error {
        Err(why) => Some(format!("failed its trial ({why})")),
        Ok(error) if !verdict.is_right() => {
            Some(format!("gave wrong results, {error:.1e} off the CPU's where {:.1e} is allowed", verdict.tolerance))
        }
        Ok(_) => {
            let rivals = simpler.iter().filter(|other| other.is_right());
            let (rival, ratio) =
                rivals.map(|other| (other, time_ratio(verdict, other))).find(|(_, ratio)| *ratio > CLEAR_LOSS)?;
            Some(format!("took {ratio:.2} times as long as {}", subject_of(rival.path)))
        }
    }
}

/// The geometric mean over the workloads. It is 1 if they were not timed.
fn time_ratio(own: &Verdict, other: &Verdict) -> f64 {
    let logs: f64 = own.seconds.iter().zip(&other.seconds).map(|(own, other)| (own / other).ln()).sum();
    (logs / own.seconds.len().max(1) as f64).exp()
}

fn subject_of(path: KernelPath) -> &'static str {
    match path {
        KernelPath::Plain => "the plain path",
        KernelPath::Fused => "the fused path",
        KernelPath::FusedGraphs => "the path with graphs",
    }
}

impl fmt::Display for PartChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let reasons: Vec<_> = self.limit.into_iter().chain(self.turned_down.iter().map(String::as_str)).collect();
        match &reasons[..] {
            [] => write!(formatter, "{}", self.path),
            _ => write!(formatter, "{}: {}", self.path, reasons.join("; ")),
        }
    }
}

impl fmt::Display for KernelChoice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let [only] = &self.parts[..] {
            return only.fmt(formatter);
        }
        let parts: Vec<_> = self.parts.iter().map(|part| format!("{} ({part})", part.name)).collect();
        formatter.write_str(&parts.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use KernelPath::{Fused, FusedGraphs, Plain};

    /// Each path's error, of which 0.01 is allowed, and its time.
    fn choose(trials: [(f64, f64); 3]) -> Result<PartChoice> {
        let verdict = |(path, (error, time))| Verdict { path, error: Ok(error), tolerance: 0.01, seconds: vec![time] };
        PartChoice::new("LLM", &Vec::from_iter([FusedGraphs, Fused, Plain].into_iter().zip(trials).map(verdict)), None)
    }

    #[test]
    fn only_a_clear_loss_in_speed_turns_a_right_path_down() {
        let path = |times: [f64; 3]| choose(times.map(|time| (0.001, time))).unwrap().path;
        assert_eq!(path([1.15, 1.0, 1.0]), FusedGraphs);
        assert_eq!(path([1.3, 1.0, 1.0]), Fused);
        assert_eq!(path([1.3, 1.3, 1.0]), Plain);
        // Graphs may win where the same kernels lose without them.
        assert_eq!(path([0.9, 2.0, 1.0]), FusedGraphs);
    }

    #[test]
    fn a_wrong_path_never_serves_and_never_beats_a_right_one() {
        assert_eq!(choose([(0.001, 9.0), (0.001, 9.0), (0.1, 1.0)]).unwrap().path, FusedGraphs);
        let fallback = KernelChoice { parts: vec![choose([(0.2, 1.0), (0.001, 1.0), (0.001, 1.0)]).unwrap()] };
        assert!(fallback.is_fallback());
        assert_eq!(
            fallback.to_string(),
            "fused: the path with graphs gave wrong results, 2.0e-1 off the CPU's where 1.0e-2 is allowed"
        );
        let refusal = choose([(0.2, 1.0); 3]).unwrap_err().to_string();
        assert_eq!(refusal.matches("gave wrong results").count(), 3, "{refusal}");
    }
}
