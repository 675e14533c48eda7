//! Speech jobs wait for a slot, are encoded into it, and are then decoded together.

use crate::{Costs, JobId, Load, MAX_WINDOWS, Priority, Work, costs::Batch};
use std::collections::BTreeMap;

pub const SPEECH_SLOTS: usize = 8;
/// The slots that uploads and partials may hold while interviews are open, and those that they leave otherwise.
const SPARE_SLOTS: usize = 2;
/// The decode steps after which an ended answer is well under way. It was chosen in the simulation, on a T4's costs.
const UNDER_WAY: usize = 30;

pub const FULL_WINDOW_S: usize = 30;
/// The speech in an average segment.
pub const SEGMENT_S: f64 = 18.0;
/// What Whisper writes for Korean speech.
pub const TOKENS_PER_SECOND: f64 = 5.0;

/// The shortest window that leaves a second of silence after the audio. Whisper loops in windows under 10 s.
pub fn fitted_window_s(audio_s: f64) -> usize {
    [10, 15, 20].into_iter().find(|&window| audio_s + 1.0 <= window as f64).unwrap_or(FULL_WINDOW_S)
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

    pub fn promote(&mut self, job: JobId) {
        self.jobs.entry(job).and_modify(|job| job.priority = Priority::Awaited);
    }

    pub fn remove(&mut self, job: JobId) {
        self.jobs.remove(&job);
    }

    /// The slots that a job of this priority may take.
    fn free_slots(&self, priority: Priority) -> Vec<usize> {
        let (mut free, mut spare): (Vec<_>, _) = ((0..SPEECH_SLOTS).collect(), 0);
        for job in self.jobs.values().filter(|job| job.slot.is_some()) {
            free.retain(|&slot| Some(slot) != job.slot);
            spare += usize::from(!is_live(job.priority));
        }
        if !is_live(priority) {
            free.truncate(
                if self.has_interviews { SPARE_SLOTS } else { SPEECH_SLOTS - SPARE_SLOTS }.saturating_sub(spare),
            );
        }
        free
    }

    pub fn ready(&self) -> impl Iterator<Item = Priority> {
        let [other, live] = [Priority::Normal, Priority::Live].map(|priority| !self.free_slots(priority).is_empty());
        let ready = self
            .jobs
            .values()
            .filter(move |job| job.slot.is_some() || if is_live(job.priority) { live } else { other });
        ready.map(|job| job.priority)
    }

    /// Whether ended answers that are well under way should finish before the next is encoded. They are the ones that
    /// would be late. Once any live speech queues, batching gains more, and frames would go stale without it.
    fn finishes_first(&self) -> bool {
        let waiting = self.jobs.values().filter(|job| is_live(job.priority) && job.slot.is_none());
        waiting.count() == 1
            && self.jobs.values().any(|job| job.priority == Priority::Awaited && job.decode_steps >= UNDER_WAY)
    }

    /// Encoding comes first while there are slots, so that more jobs share each decode step.
    pub fn take(&mut self, priority: Priority, costs: &Costs) -> (Work, Batch) {
        let (mut batch, slots) = (costs.batch(Work::Listen), self.free_slots(priority));
        let most = if self.finishes_first() { 0 } else { MAX_WINDOWS };
        let waiting = self.jobs.iter_mut().filter(|(_, job)| job.priority == priority && job.slot.is_none());
        for ((&id, job), slot) in waiting.zip(slots).take(most) {
            if !batch.offer(id, slot, Load::window(job.window_s)) {
                break;
            }
            job.slot = Some(slot);
        }
        if !batch.parts.is_empty() {
            return (Work::Listen, batch);
        }
        let mut batch = costs.batch(Work::Spell);
        let mut decoding: Vec<_> = self.jobs.iter_mut().filter_map(|(&id, job)| Some((id, job.slot?, job))).collect();
        decoding.sort_by_key(|(.., job)| job.priority != priority);
        for (id, slot, job) in decoding.into_iter().filter(|(.., job)| is_live(job.priority) == is_live(priority)) {
            job.decode_steps += usize::from(batch.offer(id, slot, Load::units(1)));
        }
        (Work::Spell, batch)
    }
}
