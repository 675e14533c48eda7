//! One run of a scenario: the events arrive, the host works on them, and the device takes one step at a time.

mod hands_free;

use super::{
    Report, Scenario, percentile,
    traffic::{self, Event},
    turns::Turns,
};
use crate::{
    BLOCK_TOKENS, JobId, Load, Priority, Scheduler, Step, TOKENS_PER_SECOND, Work, fitted_window_s,
    policy::{self, Need, STALE_FRAME_MS, Stage},
};
use std::collections::{BTreeMap, HashMap};

/// Each generation has a shared prompt, a part of its own, and a reply.
const SHARED_TOKENS: usize = 5000;
const OWN_TOKENS: usize = 300;
const REPLY_TOKENS: usize = 200;
/// The pass for word times runs the decoder without a graph, and then reads six heads' attention back one by one. It is
/// estimated at this many decode steps.
const ALIGNMENT_STEPS: f64 = 4.0;

#[derive(Clone, Copy)]
struct Speech {
    /// `None` for a draft transcript.
    answer: Option<usize>,
    seconds: f64,
    window_s: usize,
    /// The decode steps that are left. A settled segment's last is the pass for word times.
    steps: usize,
    needs_retry: bool,
    /// If not, it is the speech before a hands-free answer's pause.
    is_settled: bool,
}

enum Job {
    Speech(Speech),
    Frame { answer: usize, arrived_ms: f64 },
    Generation { left: usize },
}

/// What becomes ready once the host has done its work.
enum Prepared {
    Mel(JobId),
    Face(JobId),
    Transcript(JobId),
    Reply { answer: usize, ended_ms: f64 },
}

pub(super) struct Run {
    scenario: Scenario,
    scheduler: Scheduler,
    jobs: BTreeMap<JobId, Job>,
    next_job: JobId,
    /// The host's work, each with the time when it is done.
    preparing: Vec<(f64, Prepared)>,
    /// The job of each answer's latest draft transcript.
    speculation: HashMap<usize, JobId>,
    pauses: HashMap<usize, hands_free::Pause>,
    /// The answers that have ended and wait for their transcript or their frames.
    ended_ms: BTreeMap<usize, f64>,
    waits: Vec<f64>,
    segments: usize,
    tokens: usize,
    turns: Option<Turns>,
    now: f64,
    report: Report,
}

impl Run {
    pub fn play(scenario: Scenario) -> Report {
        let admitted = scenario.interviews.min(scenario.max_interviews);
        let mut scheduler = Scheduler::new(scenario.costs, scenario.kv_blocks);
        let context = scenario.context.min(scenario.kv_blocks * BLOCK_TOKENS);
        let mut run = Self {
            scenario,
            turns: scenario.turns.and_then(|prompts| Turns::new(prompts, admitted, context, &mut scheduler)),
            now: 0.0,
            scheduler,
            jobs: BTreeMap::new(),
            next_job: 0,
            preparing: Vec::new(),
            speculation: HashMap::new(),
            pauses: HashMap::new(),
            ended_ms: BTreeMap::new(),
            waits: Vec::new(),
            segments: 0,
            tokens: 0,
            report: Report { admitted, refused: scenario.interviews - admitted, ..Report::default() },
        };
        run.scheduler.set_open_interviews(admitted);
        run.work_through(traffic::events(&scenario, admitted));
        run.waits.sort_by(f64::total_cmp);
        Report {
            turns: run.turns.map(|turns| turns.report(run.now, scenario.is_hands_free)),
            answers: run.waits.len(),
            unanswered: run.ended_ms.len(),
            wait_p50_ms: percentile(&run.waits, 0.5),
            wait_p95_ms: percentile(&run.waits, 0.95),
            wait_p99_ms: percentile(&run.waits, 0.99),
            llm_tokens_per_second: run.tokens as f64 / scenario.seconds,
            ..run.report
        }
    }

    fn work_through(&mut self, events: Vec<(f64, usize, Event)>) {
        let mut events = events.into_iter().peekable();
        let end = self.scenario.seconds * 1000.0;
        if self.scenario.kv_blocks > 0 {
            for _ in 0..self.scenario.generations {
                self.start_generation();
            }
        }
        while self.now < end || (self.has_open_turns() && self.now < 2.0 * end) || events.peek().is_some() {
            while let Some((at, answer, event)) = events.next_if(|event| event.0 <= self.now) {
                self.arrive(at, answer, event);
            }
            if self.is_swamped() {
                return;
            }
            self.drop_stale_frames();
            self.take_prepared();
            let held_ms = self.scheduler.hold_frames(|job| self.jobs[&job].waited_ms(self.now));
            match self.scheduler.plan() {
                Some(step) => self.step(&step, end),
                None => {
                    let prepared = self.preparing.iter().map(|(at, _)| *at);
                    let times = prepared.chain(events.peek().map(|event| event.0));
                    self.now = times.chain(held_ms.map(|held_ms| self.now + held_ms)).fold(2.0 * end, f64::min);
                }
            }
        }
    }

    /// Whether the device is so overloaded that answers wait ever longer, and the rest of the run would show nothing
    /// new.
    fn is_swamped(&self) -> bool {
        const SWAMPED_MS: f64 = 20_000.0;
        let late = |ended_ms: f64| self.now - ended_ms > SWAMPED_MS;
        self.ended_ms.values().copied().chain(self.turns.iter().flat_map(Turns::unbegun_replies)).any(late)
    }

    fn step(&mut self, step: &Step, end: f64) {
        let costs = &self.scenario.costs;
        let jobs = step.jobs();
        let mut milliseconds = costs.of(step.work(), step.load);
        match step.work() {
            Work::Decode => {
                let aligning = jobs.iter().filter(|job| self.jobs[job].is_aligning()).count();
                milliseconds += aligning as f64 * ALIGNMENT_STEPS * costs.of(Work::Decode, Load::default());
            }
            Work::Llm => self.report.llm_tokens.count(step.load.units as usize, costs),
            Work::Crops => self.report.frame_batches += 1,
            _ => {}
        }
        self.now += milliseconds;
        self.report.longest_step_ms = self.report.longest_step_ms.max(milliseconds);
        self.scheduler.commit(step, milliseconds);
        for job in jobs {
            self.progress(job, step.work(), self.now <= end);
        }
        self.deliver();
        if step.load.logit_rows > 0.0 && !self.scheduler.has_live_work() {
            self.now += self.scenario.host.token_trip_ms;
        }
    }

    fn has_open_turns(&self) -> bool {
        !self.ended_ms.is_empty()
            || !self.preparing.is_empty()
            || self.turns.as_ref().is_some_and(|turns| !turns.is_idle())
    }

    fn add(&mut self, job: Job) -> JobId {
        self.next_job += 1;
        self.jobs.insert(self.next_job, job);
        self.next_job
    }

    fn remove(&mut self, job: JobId) {
        self.jobs.remove(&job);
        self.scheduler.remove(job);
    }

    fn add_speech(&mut self, at: f64, answer: Option<usize>, seconds: f64, fitted: bool) -> JobId {
        let window_s = fitted_window_s(seconds).max(if fitted { 0 } else { self.scenario.shortest_window_s });
        self.segments += usize::from(answer.is_some());
        let needs_retry = answer.is_some() && self.segments.is_multiple_of(self.scenario.host.segments_for_a_retry);
        self.next_job += 1;
        self.prepare_speech(
            at,
            self.next_job,
            Speech { answer, seconds, window_s, steps: 0, needs_retry, is_settled: true },
        )
    }

    fn prepare_speech(&mut self, at: f64, job: JobId, speech: Speech) -> JobId {
        // One decode step may detect the language, and one gives the end-of-text token.
        let steps = (speech.seconds * TOKENS_PER_SECOND) as usize + 2 + usize::from(speech.answer.is_some());
        self.jobs.insert(job, Job::Speech(Speech { steps, ..speech }));
        self.preparing.push((at + self.scenario.host.mel_ms * speech.seconds, Prepared::Mel(job)));
        job
    }

    fn start_generation(&mut self) {
        let job = self.add(Job::Generation { left: REPLY_TOKENS });
        let room = (self.scenario.kv_blocks * BLOCK_TOKENS).saturating_sub(OWN_TOKENS + REPLY_TOKENS);
        let prompt = [vec![0; SHARED_TOKENS.min(room)], vec![job as u32; OWN_TOKENS]].concat();
        self.scheduler.add_generation(job, Priority::Normal, [0; 32], prompt);
    }

    fn arrive(&mut self, at: f64, answer: usize, event: Event) {
        // A draft transcript is skipped while the answer's previous one is still running.
        if matches!(event, Event::Draft(_))
            && self.speculation.get(&answer).is_some_and(|job| self.jobs.contains_key(job))
        {
            self.report.speech_drafts_due += 1;
            return;
        }
        if !matches!(event, Event::Frame)
            && let Some(job) = self.speculation.remove(&answer)
        {
            self.remove(job);
        }
        match event {
            Event::Start { interview } => {
                if let Some(turns) = &mut self.turns {
                    turns.start_answer(answer, interview, &mut self.scheduler);
                }
            }
            Event::Frame => {
                let job = self.add(Job::Frame { answer, arrived_ms: at });
                let face_ms = if self.scenario.finds_faces { self.scenario.host.face_ms } else { 0.0 };
                self.report.face_cores += face_ms / (1000.0 * self.scenario.seconds);
                self.preparing.push((at + face_ms, Prepared::Face(job)));
            }
            Event::Pause(seconds) | Event::Draft(seconds) => {
                self.report.speech_drafts_due += 1;
                if policy::has_time_for_provisional(
                    &self.scenario.costs,
                    self.report.admitted,
                    self.scenario.replying(),
                ) {
                    let job = self.add_speech(at, None, seconds, matches!(event, Event::Draft(_)));
                    self.speculation.insert(answer, job);
                }
            }
            Event::Segment(seconds) => drop(self.add_speech(at, Some(answer), seconds, false)),
            Event::HandsFree(event) => self.take_turn_event(at, answer, event),
            Event::End => {
                self.ended_ms.insert(answer, at);
                for (&id, job) in self.jobs.iter().filter(|(_, job)| job.answer() == Some(answer)) {
                    let need = if matches!(job, Job::Frame { .. }) { Need::Frame } else { Need::Segment };
                    self.scheduler.set_priority(id, need.priority(Stage::Ended));
                }
                self.deliver();
            }
        }
    }

    /// Takes up whatever the host has finished by now.
    fn take_prepared(&mut self) {
        while let Some(index) = self.preparing.iter().position(|(at, _)| *at <= self.now) {
            match self.preparing.remove(index) {
                (_, Prepared::Mel(job)) => self.submit_speech(job),
                (_, Prepared::Face(job)) => self.submit_frame(job),
                (at, Prepared::Transcript(job)) => self.take_transcript(at, job),
                (_, Prepared::Reply { answer, ended_ms }) => {
                    if let Some(turns) = &mut self.turns {
                        turns.start_reply(answer, ended_ms, self.now, &mut self.scheduler);
                    }
                }
            }
        }
    }

    fn submit_frame(&mut self, job: JobId) {
        let Some(Job::Frame { answer, .. }) = self.jobs.get(&job) else { return };
        let stage = if self.ended_ms.contains_key(answer) { Stage::Ended } else { Stage::Open };
        self.scheduler.add_item(job, Need::Frame.priority(stage), Work::Crops, 1);
    }

    fn submit_speech(&mut self, job: JobId) {
        let Some(Job::Speech(speech)) = self.jobs.get(&job) else { return };
        let priority = match speech.answer {
            _ if self.scenario.is_hands_free => Need::Pause.priority(Stage::at_a_pause(true)),
            Some(answer) if self.ended_ms.contains_key(&answer) => Need::Segment.priority(Stage::Ended),
            Some(_) => Need::Segment.priority(Stage::Open),
            None => Need::Provisional.priority(Stage::Open),
        };
        self.scheduler.add_speech(job, priority, speech.window_s);
    }

    /// A settled segment's text is ready at the time `at`.
    fn take_transcript(&mut self, at: f64, job: JobId) {
        let Some(Job::Speech(speech @ Speech { answer: Some(answer), .. })) = self.jobs.remove(&job) else { return };
        if speech.needs_retry {
            self.prepare_speech(at, job, Speech { needs_retry: false, ..speech });
            return;
        }
        let goes_on = !self.ended_ms.contains_key(&answer);
        if let Some(turns) = self.turns.as_mut().filter(|_| speech.is_settled) {
            turns.add_segment(answer, speech.seconds, goes_on, &mut self.scheduler);
        }
        self.prepare_reply(at, answer);
        self.deliver();
    }

    /// Does nothing while some of the answer's speech is still being transcribed.
    fn prepare_reply(&mut self, at: f64, answer: usize) {
        let has_speech =
            self.jobs.values().any(|job| matches!(job, Job::Speech(speech) if speech.answer == Some(answer)));
        let Some(turns) = self.turns.as_ref().filter(|_| !has_speech) else { return };
        let Some(&ended_ms) = self.ended_ms.get(&answer) else { return self.guess_the_end(answer) };
        let [fixed_ms, thousand_ms] = self.scenario.host.reply_ms;
        let preparing_ms = fixed_ms + thousand_ms * turns.prompt_tokens(answer) as f64 / 1000.0;
        let ready_at = if turns.has_reply(answer) { at } else { at + preparing_ms };
        self.preparing.push((ready_at, Prepared::Reply { answer, ended_ms }));
    }

    fn drop_stale_frames(&mut self) {
        // Ids rise with time, so the first frame is the oldest.
        while let Some((&id, job)) = self.jobs.iter().find(|(_, job)| matches!(job, Job::Frame { .. }))
            && job.waited_ms(self.now) > STALE_FRAME_MS
        {
            self.report.frames_dropped += 1;
            self.remove(id);
            self.deliver();
        }
    }

    fn progress(&mut self, id: JobId, work: Work, counted: bool) {
        match self.jobs.get_mut(&id) {
            Some(Job::Speech(Speech { steps: 1, answer: None, .. })) if work == Work::Decode => {
                self.report.speech_drafts += 1;
                self.remove(id);
            }
            Some(Job::Speech(Speech { steps: 1, seconds, .. })) if work == Work::Decode => {
                // Word times are worked out only where replies may cite them.
                let word_times_ms = self.scenario.host.word_times_ms * (*seconds / 20.0).powi(2);
                self.preparing.push((self.now + self.scenario.replying() * word_times_ms, Prepared::Transcript(id)));
                self.scheduler.remove(id);
            }
            Some(Job::Speech(speech)) => speech.steps -= usize::from(work == Work::Decode),
            None => {
                let wrote = self.turns.as_mut().is_some_and(|turns| turns.progress(id, self.now, &mut self.scheduler));
                self.tokens += usize::from(wrote && counted);
            }
            Some(Job::Frame { .. }) => {
                self.report.frames += 1;
                self.remove(id);
            }
            Some(Job::Generation { left })
                if self.scheduler.generation(id).is_some_and(|g| g.computed == g.tokens.len()) =>
            {
                *left -= 1;
                self.tokens += usize::from(counted);
                if *left > 0 {
                    return self.scheduler.extend(id, &[1], Vec::new());
                }
                self.report.replies += 1;
                self.remove(id);
                self.start_generation();
            }
            Some(Job::Generation { .. }) => {}
        }
    }

    /// Sends the answers whose speech and frames are all done.
    fn deliver(&mut self) {
        let is_done = |answer: &usize| self.jobs.values().all(|job| job.answer() != Some(*answer));
        let done = self.ended_ms.extract_if(.., |answer, _| is_done(answer));
        self.waits.extend(done.map(|(_, ended_ms)| self.now - ended_ms));
    }
}

impl Job {
    /// How long a frame has waited. It is 0 for other jobs.
    fn waited_ms(&self, now: f64) -> f64 {
        if let Self::Frame { arrived_ms, .. } = self { now - arrived_ms } else { 0.0 }
    }

    fn is_aligning(&self) -> bool {
        matches!(self, Self::Speech(Speech { steps: 1, answer: Some(_), .. }))
    }

    fn answer(&self) -> Option<usize> {
        match *self {
            Self::Speech(speech) => speech.answer,
            Self::Frame { answer, .. } => Some(answer),
            Self::Generation { .. } => None,
        }
    }
}
