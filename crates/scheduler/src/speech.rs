//! Speech jobs wait for a slot, are encoded into it, and are then decoded together.

use crate::{Batch, FULL_WINDOW_S, JobId, Load, MAX_WINDOWS, Priority, SPEECH_SLOTS, Work, costs::Budget};
use std::collections::BTreeMap;

/// While interviews are open, uploads and partials hold at most this many slots. Otherwise they leave this many free.
const SPARE_SLOTS: usize = 2;
/// The decode steps after which an ended answer is well under way. It was chosen in the simulation, on a T4's costs.
const UNDER_WAY: usize = 50;
/// A burst is at least this many segments of ended answers that are pending at once.
const BURST_SEGMENTS: usize = 4;

/// The shortest window that leaves a second of silence after the audio. Whisper loops in windows under 10 s.
pub fn fitted_window_s(audio_s: f64) -> usize {
    [10, 15, 20].into_iter().find(|&window| audio_s + 1.0 <= window as f64).unwrap_or(FULL_WINDOW_S)
}

/// A job, and the slot of Whisper's cache that holds its audio.
#[derive(Clone, Copy)]
pub struct SpeechSlot {
    pub job: JobId,
    pub slot: usize,
}

struct Job {
    priority: Priority,
    window_s: usize,
    slot: Option<usize>,
    decode_steps: usize,
}

#[derive(Default)]
pub(crate) struct Speech {
    pub has_interviews: bool,
    jobs: BTreeMap<JobId, Job>,
}

fn is_live(priority: Priority) -> bool {
    priority <= Priority::Live
}

impl Speech {
    pub fn add(&mut self, job: JobId, priority: Priority, window_s: usize) {
        self.jobs.insert(job, Job { priority, window_s, slot: None, decode_steps: 0 });
    }

    pub fn set_priority(&mut self, job: JobId, priority: Priority) {
        self.jobs.entry(job).and_modify(|job| job.priority = priority);
    }

    pub fn remove(&mut self, job: JobId) {
        self.jobs.remove(&job);
    }

    /// How many more slots jobs of this priority may take.
    fn room(&self, priority: Priority) -> usize {
        let holders = || self.jobs.values().filter(|job| job.slot.is_some());
        let free = SPEECH_SLOTS - holders().count();
        if is_live(priority) {
            return free;
        }
        let allowed = if self.has_interviews { SPARE_SLOTS } else { SPEECH_SLOTS - SPARE_SLOTS };
        free.min(allowed.saturating_sub(holders().filter(|job| !is_live(job.priority)).count()))
    }

    fn free_slot(&self) -> Option<usize> {
        (0..SPEECH_SLOTS).find(|&slot| self.jobs.values().all(|job| job.slot != Some(slot)))
    }

    pub fn ready(&self) -> impl Iterator<Item = Priority> {
        let [other, live] = [Priority::Normal, Priority::Live].map(|priority| self.room(priority) > 0);
        let ready = self
            .jobs
            .values()
            .filter(move |job| job.slot.is_some() || if is_live(job.priority) { live } else { other });
        ready.map(|job| job.priority)
    }

    pub fn is_burst(&self) -> bool {
        self.jobs.values().filter(|job| job.priority == Priority::Awaited).count() >= BURST_SEGMENTS
    }

    /// Whether ended answers that are well under way should finish before the next is encoded. They are the ones that
    /// would be late. Once any live speech queues, batching gains more, and frames would go stale without it.
    fn finishes_first(&self) -> bool {
        let waiting = self.jobs.values().filter(|job| is_live(job.priority) && job.slot.is_none());
        waiting.count() == 1
            && self.jobs.values().any(|job| job.priority == Priority::Awaited && job.decode_steps >= UNDER_WAY)
    }

    /// Encoding comes first while there are slots, so that more jobs share each decode step.
    pub fn take(&mut self, priority: Priority, budget: &mut Budget) -> Batch {
        let most = if self.finishes_first() { 0 } else { MAX_WINDOWS.min(self.room(priority)) };
        let mut taken = Vec::new();
        while taken.len() < most
            && let Some((&id, _)) = self.jobs.iter().find(|(_, job)| job.priority == priority && job.slot.is_none())
            && let Some(slot) = self.free_slot()
            && budget.offer(Load::window(self.jobs[&id].window_s))
        {
            self.jobs.entry(id).and_modify(|job| job.slot = Some(slot));
            taken.push(SpeechSlot { job: id, slot });
        }
        if !taken.is_empty() {
            return Batch::Encode(taken);
        }
        *budget = budget.costs.budget(Work::Decode);
        let mut decoding: Vec<_> = self.jobs.iter_mut().filter_map(|(&id, job)| Some((id, job.slot?, job))).collect();
        decoding.sort_by_key(|(.., job)| job.priority != priority);
        for (id, slot, job) in decoding.into_iter().filter(|(.., job)| is_live(job.priority) == is_live(priority)) {
            if budget.offer(Load::units(1)) {
                job.decode_steps += 1;
                taken.push(SpeechSlot { job: id, slot });
            }
        }
        Batch::Decode(taken)
    }
}
