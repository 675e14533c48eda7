//! Drives the real scheduler with a virtual clock and a table of step costs.

mod traffic;
pub mod turns;

use crate::{BLOCK_TOKENS, Costs, FULL_WINDOW_S, JobId, Priority, Scheduler, TOKENS_PER_SECOND, Work, fitted_window_s};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use traffic::Event;
use turns::{Prompts, TurnReport, Turns};

/// A frame that has waited this long is dropped.
pub const STALE_FRAME_MS: f64 = 3000.0;
/// The wait from the end of an answer to its transcript that 95% of answers should stay within.
pub const GOAL_MS: f64 = 600.0;

/// An interview has this many answers, and listens to the reply to each for this long.
pub const TURNS: usize = 6;
pub const LISTENING_S: f64 = 10.0;

/// Each generation has a shared prompt, a part of its own, and a reply.
const SHARED_TOKENS: usize = 5000;
const OWN_TOKENS: usize = 300;
const REPLY_TOKENS: usize = 200;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub costs: Costs,
    pub kv_blocks: usize,
    /// The most tokens that one call may use.
    pub context: usize,
    pub fitted: bool,
    pub interviews: usize,
    pub max_interviews: usize,
    /// The number of concurrent generations. As soon as one ends, another begins.
    pub generations: usize,
    /// If set, each answer gets a reply, with prompts of this kind.
    pub turns: Option<Prompts>,
    /// All answers end at the same moments.
    pub in_step: bool,
    pub seconds: f64,
    pub seed: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub admitted: usize,
    pub refused: usize,
    pub answers: usize,
    /// Answers that ended and never got their transcript.
    pub unanswered: usize,
    pub wait_p50_ms: f64,
    pub wait_p95_ms: f64,
    pub wait_p99_ms: f64,
    pub frames: usize,
    pub frames_dropped: usize,
    /// The number of ViT steps that processed `frames`.
    pub frame_batches: usize,
    pub llm_tokens_per_second: f64,
    pub replies: usize,
    pub longest_step_ms: f64,
    /// The draft transcripts that were due, and below, those that the device had time to finish.
    pub speech_drafts_due: usize,
    pub speech_drafts: usize,
    /// `None` without turns, or if the cache cannot hold one conversation.
    pub turns: Option<TurnReport>,
}

enum Job {
    /// `answer` is `None` for a draft transcript.
    Speech {
        answer: Option<usize>,
        seconds: f64,
        steps: usize,
    },
    Frame {
        answer: usize,
        arrived_ms: f64,
    },
    Generation {
        left: usize,
    },
}

struct Run {
    scenario: Scenario,
    scheduler: Scheduler,
    jobs: BTreeMap<JobId, Job>,
    next_job: JobId,
    /// The job of each answer's latest draft transcript.
    speculation: HashMap<usize, JobId>,
    ended_ms: HashMap<usize, f64>,
    waits: Vec<f64>,
    tokens: usize,
    turns: Option<Turns>,
    now: f64,
    report: Report,
}

impl Scenario {
    pub fn new(costs: Costs, kv_blocks: usize, interviews: usize) -> Self {
        let max_interviews = interviews;
        Self {
            costs,
            kv_blocks,
            context: usize::MAX,
            fitted: false,
            interviews,
            max_interviews,
            generations: 4,
            turns: None,
            in_step: false,
            seconds: 1200.0,
            seed: 1,
        }
    }

    /// The turn scenario, in which the LLM has no other work.
    pub fn with_turns(self, prompts: Prompts) -> Self {
        Self { turns: Some(prompts), generations: 0, ..self }
    }

    fn replying(&self) -> f64 {
        self.turns.map_or(0.0, |_| 1.0)
    }

    fn capacity(&self) -> usize {
        self.costs.interview_capacity(self.replying())
    }

    pub fn run(self) -> Report {
        let admitted = self.interviews.min(self.max_interviews).min(self.capacity());
        let mut scheduler = Scheduler::new(self.costs, self.kv_blocks);
        let context = self.context.min(self.kv_blocks * BLOCK_TOKENS);
        let mut run = Run {
            scenario: self,
            turns: self.turns.and_then(|prompts| Turns::new(prompts, admitted, context, &mut scheduler)),
            now: 0.0,
            scheduler,
            jobs: BTreeMap::new(),
            next_job: 0,
            speculation: HashMap::new(),
            ended_ms: HashMap::new(),
            waits: Vec::new(),
            tokens: 0,
            report: Report { admitted, refused: self.interviews - admitted, ..Report::default() },
        };
        run.scheduler.set_open_interviews(admitted);
        run.play(traffic::events(&self, admitted));
        run.waits.sort_by(f64::total_cmp);
        let [wait_p50_ms, wait_p95_ms, wait_p99_ms] = [0.5, 0.95, 0.99].map(|share| percentile(&run.waits, share));
        let answers = run.waits.len();
        let unanswered = run.ended_ms.len();
        let llm_tokens_per_second = run.tokens as f64 / self.seconds;
        let turns = run.turns.map(|turns| turns.report(run.now));
        Report {
            turns,
            answers,
            unanswered,
            wait_p50_ms,
            wait_p95_ms,
            wait_p99_ms,
            llm_tokens_per_second,
            ..run.report
        }
    }

    /// The most interviews, up to `most`, that meet the latency goal: that of [`TurnReport::meets_the_goal`] with
    /// turns, and [`GOAL_MS`] without.
    pub fn most_interviews(self, most: usize) -> usize {
        let meets = |&interviews: &usize| {
            let report = Self { interviews, max_interviews: interviews, ..self }.run();
            match self.turns {
                Some(_) => report.turns.is_some_and(|turns| turns.meets_the_goal()),
                None => report.wait_p95_ms <= GOAL_MS,
            }
        };
        (1..=most.min(self.capacity())).collect::<Vec<_>>().partition_point(meets)
    }
}

/// The nearest-rank percentile of sorted values.
pub fn percentile(sorted: &[f64], share: f64) -> f64 {
    sorted.get(((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied().unwrap_or(0.0)
}

impl Run {
    fn play(&mut self, events: Vec<(f64, usize, Event)>) {
        let mut events = events.into_iter().peekable();
        let mut now = 0.0;
        let end = self.scenario.seconds * 1000.0;
        let generations = if self.scenario.kv_blocks > 0 { self.scenario.generations } else { 0 };
        (0..generations).for_each(|_| self.start_generation());
        while now < end || (self.has_open_turns() && now < 2.0 * end) || events.peek().is_some() {
            while let Some((at, answer, event)) = events.next_if(|event| event.0 <= now) {
                self.arrive(at, answer, event);
            }
            if self.turns.as_ref().is_some_and(|turns| turns.is_swamped(now)) {
                return;
            }
            self.drop_stale_frames(now);
            self.deliver(now);
            let held_ms = self.scheduler.hold_frames(|job| self.jobs[&job].waited_ms(now));
            let Some(step) = self.scheduler.plan() else {
                now = events.peek().map_or(2.0 * end, |event| event.0).min(now + held_ms.unwrap_or(f64::INFINITY));
                continue;
            };
            let milliseconds = self.scenario.costs.of(step.work(), step.load);
            now += milliseconds;
            self.now = now;
            self.report.longest_step_ms = self.report.longest_step_ms.max(milliseconds);
            self.report.frame_batches += usize::from(step.work() == Work::Crops);
            self.scheduler.commit(&step, milliseconds);
            step.jobs().into_iter().for_each(|job| self.progress(job, step.work(), now <= end));
            self.deliver(now);
        }
    }

    fn has_open_turns(&self) -> bool {
        !self.ended_ms.is_empty() || self.turns.as_ref().is_some_and(|turns| !turns.is_idle())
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

    fn add_speech(&mut self, answer: Option<usize>, seconds: f64, fitted: bool) -> JobId {
        // Two decode steps are added: one may detect the language, and one emits the end-of-text token.
        let job = self.add(Job::Speech { answer, seconds, steps: (seconds * TOKENS_PER_SECOND) as usize + 2 });
        let window = if fitted || self.scenario.fitted { fitted_window_s(seconds) } else { FULL_WINDOW_S };
        self.scheduler.add_speech(job, if answer.is_some() { Priority::Live } else { Priority::Spare }, window);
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
                self.turns.iter_mut().for_each(|turns| turns.start_answer(answer, interview, &mut self.scheduler))
            }
            Event::Frame => {
                let job = self.add(Job::Frame { answer, arrived_ms: at });
                self.scheduler.add_crop(job, Priority::Frame);
            }
            Event::Pause(seconds) | Event::Draft(seconds) => {
                self.report.speech_drafts_due += 1;
                if self.report.admitted <= self.scenario.costs.draft_capacity(self.scenario.replying()) {
                    let job = self.add_speech(None, seconds, matches!(event, Event::Draft(_)));
                    self.speculation.insert(answer, job);
                }
            }
            Event::Segment(seconds) => drop(self.add_speech(Some(answer), seconds, false)),
            Event::End => {
                self.ended_ms.insert(answer, at);
                let jobs: Vec<_> =
                    self.jobs.iter().filter(|(_, job)| job.answer() == Some(answer)).map(|(&id, _)| id).collect();
                jobs.into_iter().for_each(|job| self.scheduler.promote(job));
            }
        }
    }

    fn drop_stale_frames(&mut self, now: f64) {
        let stale = |job: &Job| job.waited_ms(now) > STALE_FRAME_MS;
        for job in self.jobs.iter().filter(|(_, job)| stale(job)).map(|(&id, _)| id).collect::<Vec<_>>() {
            self.report.frames_dropped += 1;
            self.remove(job);
        }
    }

    fn progress(&mut self, id: JobId, work: Work, counted: bool) {
        match self.jobs.get_mut(&id) {
            Some(&mut Job::Speech { steps: 1, answer, seconds }) if work == Work::Decode => {
                self.report.speech_drafts += usize::from(answer.is_none());
                if let Some((turns, answer)) = self.turns.as_mut().zip(answer) {
                    turns.add_segment(answer, seconds, !self.ended_ms.contains_key(&answer), &mut self.scheduler);
                }
                self.remove(id);
            }
            None => {
                let wrote = self.turns.as_mut().is_some_and(|turns| turns.progress(id, self.now, &mut self.scheduler));
                self.tokens += usize::from(wrote && counted);
            }
            Some(Job::Speech { steps, .. }) => *steps -= usize::from(work == Work::Decode),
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
            _ => {}
        }
    }

    fn deliver(&mut self, now: f64) {
        let done = self.ended_ms.extract_if(|&answer, _| self.jobs.values().all(|job| job.answer() != Some(answer)));
        for (answer, ended_ms) in done.collect::<BTreeMap<_, _>>() {
            self.waits.push(now - ended_ms);
            self.turns.iter_mut().for_each(|turns| turns.start_reply(answer, ended_ms, &mut self.scheduler));
        }
    }
}

impl Job {
    /// How long a frame has waited. It is 0 for other jobs.
    fn waited_ms(&self, now: f64) -> f64 {
        if let Self::Frame { arrived_ms, .. } = self { now - arrived_ms } else { 0.0 }
    }

    fn answer(&self) -> Option<usize> {
        match *self {
            Self::Speech { answer, .. } => answer,
            Self::Frame { answer, .. } => Some(answer),
            Self::Generation { .. } => None,
        }
    }
}
