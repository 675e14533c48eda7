//! How many interviews a device may admit.

use super::{Scenario, turns::Prompts};
use crate::Costs;

/// The most interviews, if none asks for replies and if all do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    without_replies: f64,
    with_replies: f64,
}

impl Capacity {
    /// As many as the device keeps up with, however long they wait.
    pub fn keeping_up(costs: &Costs) -> Self {
        Self { without_replies: costs.interviews_kept_up_with(0.0), with_replies: costs.interviews_kept_up_with(1.0) }
    }

    /// As many of the scenario's interviews as meet their latency goal. Where not even one does, refusing the others
    /// would gain nothing, and the device takes as many as it keeps up with.
    pub fn meeting_goals(scenario: Scenario, prompts: Prompts) -> Self {
        Self { without_replies: Self::without_replies(scenario), with_replies: admitted(scenario.with_turns(prompts)) }
    }

    /// The part of [`Self::meeting_goals`] for interviews that ask for no reply.
    pub fn without_replies(scenario: Scenario) -> f64 {
        admitted(Scenario { turns: None, generations: 0, ..scenario })
    }

    /// The share of the device that so many interviews' speech and replies take.
    pub fn share(&self, speech: f64, replies: f64) -> f64 {
        (speech - replies) / self.without_replies + replies / self.with_replies
    }

    /// The most interviews if the share `replying` of them ask for replies. One is always admitted.
    pub fn interviews(&self, replying: f64) -> usize {
        // The small addend keeps a whole number whole through the two divisions.
        ((1.0 / self.share(1.0, replying) + 1e-6) as usize).max(1)
    }
}

fn admitted(scenario: Scenario) -> f64 {
    let kept_up_with = scenario.costs.interviews_kept_up_with(scenario.replying());
    match scenario.most_interviews(scenario.interviews) {
        0 => kept_up_with,
        // More were not tried, and the estimate stands in for them in a mixture of both kinds.
        all if all == scenario.interviews => kept_up_with.max(all as f64),
        count => count as f64,
    }
}
