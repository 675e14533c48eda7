//! Queues for jobs that finish in one step: image crops for the ViT, and texts to embed.

use crate::{JobId, Load, Priority, Work, costs::Budget};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Batches {
    /// Each job's units. Ids rise with time, so each queue is in order of arrival.
    queues: BTreeMap<(Priority, Work), BTreeMap<JobId, usize>>,
}

impl Batches {
    pub fn add(&mut self, job: JobId, priority: Priority, work: Work, units: usize) {
        self.queues.entry((priority, work)).or_default().insert(job, units);
    }

    pub fn set_priority(&mut self, job: JobId, priority: Priority) {
        if let Some((work, units)) = self.remove(job) {
            self.add(job, priority, work, units);
        }
    }

    pub fn remove(&mut self, job: JobId) -> Option<(Work, usize)> {
        self.queues.iter_mut().find_map(|(&(_, work), queue)| Some((work, queue.remove(&job)?)))
    }

    /// The oldest crop of this priority, and how many there are.
    pub fn crops(&self, priority: Priority) -> Option<(JobId, usize)> {
        let queue = self.queues.get(&(priority, Work::Crops))?;
        Some((*queue.first_key_value()?.0, queue.len()))
    }

    pub fn ready(&self) -> impl Iterator<Item = (Priority, Work)> {
        self.queues.iter().filter(|(_, queue)| !queue.is_empty()).map(|(key, _)| *key)
    }

    pub fn take(&mut self, priority: Priority, work: Work, budget: &mut Budget) -> Vec<JobId> {
        let queue = self.queues.entry((priority, work)).or_default();
        let mut jobs = Vec::new();
        while let Some(first) = queue.first_entry() {
            let full = !jobs.is_empty() && budget.load.units as usize + first.get() > work.max_units();
            if full || !budget.offer(Load::units(*first.get())) {
                break;
            }
            jobs.push(first.remove_entry().0);
        }
        jobs
    }
}
