//! Pairs the expected tool calls with those that a model made.

use crate::cases::Call;
use std::collections::HashSet;

pub struct Pairing<'a> {
    /// An expected call, and a call to the same tool that lacks its arguments.
    pub mismatched: Vec<(&'a Call, &'a Call)>,
    /// Expected calls for which no call to their tool is left.
    pub missing: Vec<&'a Call>,
    /// Calls that are paired with no expected one.
    pub extra: Vec<&'a Call>,
}

impl<'a> Pairing<'a> {
    /// Pairs as many as it can by their arguments, and then the rest by name.
    pub fn new(expected: &'a [Call], calls: &'a [Call]) -> Self {
        let mut owners: Vec<Option<&'a Call>> = vec![None; calls.len()];
        let mut unpaired = Vec::new();
        for wanted in expected {
            let is_paired = wanted.has_arguments() && pair(wanted, calls, &mut owners, &mut HashSet::new());
            if !is_paired {
                unpaired.push(wanted);
            }
        }
        let free = calls.iter().zip(&owners).filter(|(_, owner)| owner.is_none());
        let mut extra: Vec<&'a Call> = free.map(|(call, _)| call).collect();
        let mut mismatched = Vec::new();
        let mut missing = Vec::new();
        for wanted in unpaired {
            let Some(index) = extra.iter().position(|call| call.name == wanted.name) else {
                missing.push(wanted);
                continue;
            };
            let call = extra.remove(index);
            if wanted.has_arguments() {
                mismatched.push((wanted, call));
            }
        }
        Self { mismatched, missing, extra }
    }
}

/// One augmenting path of a bipartite matching: an earlier pairing gives way where it has another choice.
fn pair<'a>(wanted: &'a Call, calls: &[Call], owners: &mut [Option<&'a Call>], tried: &mut HashSet<usize>) -> bool {
    for (index, call) in calls.iter().enumerate() {
        if !fits(wanted, call) || !tried.insert(index) {
            continue;
        }
        let owner = owners[index];
        if owner.is_none_or(|owner| pair(owner, calls, owners, tried)) {
            owners[index] = Some(wanted);
            return true;
        }
    }
    false
}

fn fits(wanted: &Call, call: &Call) -> bool {
    let mut arguments = wanted.arguments.as_object().into_iter().flatten();
    call.name == wanted.name && arguments.all(|(key, value)| call.arguments.get(key) == Some(value))
}
