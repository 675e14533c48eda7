//! What the pauses of a hands-free answer cost: their transcripts, and the replies that are begun in them.

use super::{Job, Run};
use crate::{
    JobId,
    policy::{self, FIRST_READING_S},
    simulation::traffic::TurnEvent,
};

/// The pause that an answer is in.
pub(super) struct Pause {
    /// The speech before it that is not settled.
    unsettled_s: f64,
    /// That speech's transcription, once it has begun. It is done when it is no longer among the jobs.
    job: Option<JobId>,
    is_read: bool,
}

impl Run {
    pub(super) fn take_turn_event(&mut self, at: f64, answer: usize, event: TurnEvent) {
        match event {
            TurnEvent::Paused(unsettled_s) => {
                let Self { scenario, report, .. } = self;
                let has_time = policy::has_time_for_provisional(&scenario.costs, report.admitted, scenario.replying());
                let job = (has_time && unsettled_s > 0.0).then(|| self.add_pause_speech(at, answer, unsettled_s));
                self.pauses.insert(answer, Pause { unsettled_s, job, is_read: false });
            }
            TurnEvent::StillPaused(unsettled_s) | TurnEvent::Read(unsettled_s) => {
                let begun = self.pauses.get(&answer).and_then(|pause| pause.job);
                let job = begun.or_else(|| (unsettled_s > 0.0).then(|| self.add_pause_speech(at, answer, unsettled_s)));
                self.pauses.insert(answer, Pause { unsettled_s, job, is_read: matches!(event, TurnEvent::Read(_)) });
            }
            TurnEvent::Resumed => {
                // The interview has waited for a text that it read, so that is never cancelled.
                if let Some(Pause { job: Some(job), is_read: false, .. }) = self.pauses.remove(&answer) {
                    self.remove(job);
                }
                self.turns.iter_mut().for_each(|turns| turns.drop_reply(answer, &mut self.scheduler));
            }
            TurnEvent::Waited { ms, is_last } => self.settle_the_pause(at, answer, is_last.then_some(ms)),
            TurnEvent::Reopened => {
                self.add_speech(at, None, FIRST_READING_S, false);
                self.turns.iter_mut().for_each(|turns| turns.reopen(answer, &mut self.scheduler));
            }
        }
    }

    fn add_pause_speech(&mut self, at: f64, answer: usize, seconds: f64) -> JobId {
        let job = self.add_speech(at, Some(answer), seconds, false);
        if let Some(Job::Speech(speech)) = self.jobs.get_mut(&job) {
            speech.is_settled = false;
        }
        job
    }

    /// The answer ends in its pause, whose transcription is the settled one. `waited_ms` is `None` if it will reopen.
    fn settle_the_pause(&mut self, at: f64, answer: usize, waited_ms: Option<f64>) {
        let Some(Pause { unsettled_s, job, .. }) = self.pauses.remove(&answer) else { return };
        let Some(turns) = &mut self.turns else { return };
        turns.count_from_the_last_word(answer, waited_ms);
        match job.and_then(|job| self.jobs.get_mut(&job)) {
            Some(Job::Speech(speech)) => speech.is_settled = true,
            _ => {
                turns.add_segment(answer, unsettled_s, false, &mut self.scheduler);
                self.ended_ms.insert(answer, at);
                self.prepare_reply(at, answer);
            }
        }
    }

    /// Begins the reply once all the text before a pause is known.
    pub(super) fn guess_the_end(&mut self, answer: usize) {
        if let Some((pause, turns)) = self.pauses.get(&answer).zip(self.turns.as_mut())
            && (pause.job.is_some() || pause.unsettled_s == 0.0)
        {
            turns.begin_early(answer, pause.unsettled_s, &mut self.scheduler);
        }
    }
}
