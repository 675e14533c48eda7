//! Queues for jobs that finish in one step: image crops for the ViT, and texts to embed.

use crate::{JobId, Load, Priority, costs::Budget};
use std::collections::BTreeMap;

pub struct Batches {
    max_units: usize,
    /// Ids rise with time, so each queue is in order of arrival.
    queues: BTreeMap<Priority, BTreeMap<JobId, usize>>,
}

impl Batches {
    pub fn new(max_units: usize) -> Self {
        Self { max_units, queues: BTreeMap::new() }
    }

    pub fn add(&mut self, job: JobId, priority: Priority, units: usize) {
        self.queues.entry(priority).or_default().insert(job, units);
    }

    pub fn promote(&mut self, job: JobId) {
        if let Some(units) = self.remove(job) {
            self.add(job, Priority::Awaited, units);
        }
    }

    pub fn remove(&mut self, job: JobId) -> Option<usize> {
        self.queues.values_mut().find_map(|queue| queue.remove(&job))
    }

    /// The oldest job of this priority, and how many there are.
    pub fn queue(&self, priority: Priority) -> Option<(JobId, usize)> {
        let queue = self.queues.get(&priority)?;
        Some((*queue.first_key_value()?.0, queue.len()))
    }

    pub fn ready(&self) -> impl Iterator<Item = Priority> {
        self.queues.iter().filter(|(_, queue)| !queue.is_empty()).map(|(priority, _)| *priority)
    }

    pub fn take(&mut self, priority: Priority, budget: &mut Budget) -> Vec<JobId> {
        let queue = self.queues.entry(priority).or_default();
        let mut jobs = Vec::new();
        while let Some(first) = queue.first_entry() {
            let full = !jobs.is_empty() && budget.load.units as usize + first.get() > self.max_units;
            if full || !budget.offer(Load::units(*first.get())) {
                break;
            }
            jobs.push(first.remove_entry().0);
        }
        jobs
    }
}
