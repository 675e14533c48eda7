//! The turn scenario: each answer gets a reply in its stream, whose prompt is prefilled while the person speaks.
//!
//! Replies are free text, so the simulation assumes no gain from speculative decoding.

use super::{TURNS, percentile};
use crate::{
    JobId, Priority, Scheduler, TOKENS_PER_SECOND,
    policy::{Need, Stage},
};
use serde::Serialize;
use std::collections::{HashMap, HashSet};

/// 95% of replies should have their first token within this, and their later tokens at `REPLY_RATE_GOAL` a second.
pub const FIRST_TOKEN_GOAL_MS: f64 = 1000.0;
/// The same from the last word, with no button.
pub const HANDS_FREE_GOAL_MS: f64 = 1500.0;
pub const REPLY_RATE_GOAL: f64 = 15.0;

pub const SHARED_TOKENS: usize = 1500;
pub const OWN_TOKENS: usize = 1000;
pub const REPLY_TOKENS: usize = 60;
const SENTENCE_TOKENS: usize = 20;
/// The chat template's tokens after an answer, and the backend's own.
const CLOSING_TOKENS: usize = 20;

/// What the conversations begin with, before their own tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Prompts {
    /// The length of the prompt that all conversations on one adapter share.
    pub shared_tokens: usize,
    /// The conversations are spread evenly over this many adapters. With 0 they run on the base model.
    pub adapters: usize,
}

impl Prompts {
    pub const USUAL: Self = Self { shared_tokens: SHARED_TOKENS, adapters: 3 };
    pub const HEAVY: Self = Self { shared_tokens: SHARED_TOKENS + 14_500, adapters: 3 };

    /// The length of a reply's prompt halfway through an interview.
    pub fn average_tokens(&self) -> usize {
        self.shared_tokens + OWN_TOKENS + TURNS / 2 * turn_tokens(30.0)
    }
}

/// What an answer of this length and its reply add to a conversation.
fn turn_tokens(seconds: f64) -> usize {
    (seconds * TOKENS_PER_SECOND) as usize + CLOSING_TOKENS + REPLY_TOKENS
}

/// Waits count from the button, or from the last word where there is none.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TurnReport {
    pub replies: usize,
    pub first_token_p50_ms: f64,
    pub first_token_p95_ms: f64,
    pub first_sentence_p50_ms: f64,
    pub first_sentence_p95_ms: f64,
    /// Tokens a second after the first.
    pub rate_p50: f64,
    pub rate_p5: f64,
    /// The share of hands-free answers that reopened. `None` with a button.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reopened_share: Option<f64>,
}

/// What was measured of one reply.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ReplyTimes {
    pub first_token_ms: f64,
    pub first_sentence_ms: f64,
    /// `None` for a reply of one token.
    pub tokens_per_second: Option<f64>,
}

impl TurnReport {
    pub fn new(replies: &[ReplyTimes]) -> Self {
        let at = |share: f64, value: fn(&ReplyTimes) -> Option<f64>| {
            let mut values: Vec<_> = replies.iter().filter_map(value).collect();
            values.sort_by(f64::total_cmp);
            percentile(&values, share)
        };
        Self {
            replies: replies.len(),
            first_token_p50_ms: at(0.5, |one| Some(one.first_token_ms)),
            first_token_p95_ms: at(0.95, |one| Some(one.first_token_ms)),
            first_sentence_p50_ms: at(0.5, |one| Some(one.first_sentence_ms)),
            first_sentence_p95_ms: at(0.95, |one| Some(one.first_sentence_ms)),
            rate_p50: at(0.5, |one| one.tokens_per_second),
            rate_p5: at(0.05, |one| one.tokens_per_second),
            reopened_share: None,
        }
    }

    pub fn goal_ms(&self) -> f64 {
        if self.reopened_share.is_some() { HANDS_FREE_GOAL_MS } else { FIRST_TOKEN_GOAL_MS }
    }

    pub fn meets_the_goal(&self) -> bool {
        self.first_token_p95_ms <= self.goal_ms() && self.rate_p5 >= REPLY_RATE_GOAL
    }
}

impl std::fmt::Display for TurnReport {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            formatter,
            "first token p50 {:.0} ms, p95 {:.0} ms; first sentence p50 {:.0} ms, p95 {:.0} ms; then {:.1} tokens/s, p5 {:.1}",
            self.first_token_p50_ms,
            self.first_token_p95_ms,
            self.first_sentence_p50_ms,
            self.first_sentence_p95_ms,
            self.rate_p50,
            self.rate_p5
        )?;
        self.reopened_share.map_or(Ok(()), |share| write!(formatter, "; {:.0}% of answers reopen", 100.0 * share))
    }
}

/// One of the interviews that are open at any time. After its last turn another takes its place.
#[derive(Default)]
struct Conversation {
    /// The lease on the conversation's KV blocks. It also serves as the token id of its own part of the prompt.
    lease: u64,
    turns: usize,
    tokens: Vec<u32>,
    prefill: Option<JobId>,
    /// Whether the present answer has reopened.
    has_reopened: bool,
}

struct Reply {
    answer: usize,
    /// When its answer ended. Until then its tokens are held.
    ended_ms: Option<f64>,
    /// When the caller could have each token.
    token_ms: Vec<f64>,
}

pub(super) struct Turns {
    prompts: Prompts,
    conversations: Vec<Conversation>,
    /// The interview that each answer belongs to.
    interviews: HashMap<usize, usize>,
    replies: HashMap<JobId, Reply>,
    /// How long after its last word each hands-free answer ended.
    waited_ms: HashMap<usize, f64>,
    /// The answers that end and will reopen. Their replies cost time, and are not measured.
    withdrawn: HashSet<usize>,
    reopened_answers: usize,
    finished: Vec<ReplyTimes>,
    /// The last id given to an LLM job or a lease. These ids start above those of speech and frames.
    next_id: u64,
}

impl Turns {
    /// The run starts with the shared prompts cached, as those that a config names are, and with the interviews spread
    /// evenly over their turns. `None` if a conversation can outgrow `context`.
    pub fn new(prompts: Prompts, interviews: usize, context: usize, scheduler: &mut Scheduler) -> Option<Self> {
        let conversations = (0..interviews).map(|_| Conversation::default()).collect();
        let mut this = Self {
            prompts,
            conversations,
            interviews: HashMap::new(),
            replies: HashMap::new(),
            waited_ms: HashMap::new(),
            withdrawn: HashSet::new(),
            reopened_answers: 0,
            finished: Vec::new(),
            next_id: 1 << 31,
        };
        if this.shared_tokens().len() + OWN_TOKENS + TURNS * turn_tokens(45.0) > context {
            return None;
        }
        for interview in 0..prompts.adapters.clamp(1, interviews.max(1)) {
            let job = this.new_id();
            scheduler.add_generation(job, Priority::Normal, this.salt(interview), this.shared_tokens());
            scheduler.lease_blocks(job, job);
            finish_now(job, scheduler);
        }
        for interview in (0..interviews).filter(|interview| interview % TURNS > 0) {
            this.begin_conversation(interview, scheduler);
            let conversation = &mut this.conversations[interview];
            conversation.turns = interview % TURNS;
            conversation.tokens.extend(vec![2; conversation.turns * turn_tokens(30.0)]);
            finish_now(this.submit(interview, Priority::Normal, scheduler), scheduler);
        }
        Some(this)
    }

    fn begin_conversation(&mut self, interview: usize, scheduler: &mut Scheduler) {
        scheduler.end_lease(self.conversations[interview].lease);
        let lease = self.new_id();
        self.conversations[interview].tokens = [self.shared_tokens(), vec![lease as u32; OWN_TOKENS]].concat();
        self.conversations[interview].lease = lease;
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn shared_tokens(&self) -> Vec<u32> {
        vec![0; self.prompts.shared_tokens.max(1)]
    }

    fn salt(&self, interview: usize) -> [u8; 32] {
        [(interview % self.prompts.adapters.max(1)) as u8; 32]
    }

    pub fn start_answer(&mut self, answer: usize, interview: usize, scheduler: &mut Scheduler) {
        self.interviews.insert(answer, interview);
        if self.conversations[interview].turns.is_multiple_of(TURNS) {
            self.begin_conversation(interview, scheduler);
        }
        self.conversations[interview].turns += 1;
        self.conversations[interview].has_reopened = false;
        self.add_segment(answer, 0.0, true, scheduler);
    }

    /// Appends a transcribed segment to the prompt. While its answer goes on, the prompt so far is prefilled.
    pub fn add_segment(&mut self, answer: usize, seconds: f64, goes_on: bool, scheduler: &mut Scheduler) {
        let interview = self.interviews[&answer];
        self.conversations[interview].tokens.extend(vec![2; (seconds * TOKENS_PER_SECOND) as usize]);
        if goes_on {
            self.conversations[interview].prefill =
                Some(self.submit(interview, Need::Prefill.priority(Stage::Open), scheduler));
        }
    }

    pub fn prompt_tokens(&self, answer: usize) -> usize {
        self.conversations[self.interviews[&answer]].tokens.len()
    }

    /// `waited_ms` is `None` for an end after which the answer will reopen.
    pub fn count_from_the_last_word(&mut self, answer: usize, waited_ms: Option<f64>) {
        match waited_ms {
            Some(waited_ms) => drop(self.waited_ms.insert(answer, waited_ms)),
            None => drop(self.withdrawn.insert(answer)),
        }
    }

    /// The answer before this one goes on as this one.
    pub fn reopen(&mut self, answer: usize, scheduler: &mut Scheduler) {
        let interview = self.interviews[&(answer - 1)];
        self.interviews.insert(answer, interview);
        self.reopened_answers += usize::from(!std::mem::replace(&mut self.conversations[interview].has_reopened, true));
        self.drop_reply(answer - 1, scheduler);
    }

    fn reply_to(&self, answer: usize) -> Option<JobId> {
        self.replies.iter().find(|(_, reply)| reply.answer == answer).map(|(&job, _)| job)
    }

    pub fn has_reply(&self, answer: usize) -> bool {
        self.reply_to(answer).is_some()
    }

    pub fn drop_reply(&mut self, answer: usize, scheduler: &mut Scheduler) {
        if let Some(job) = self.reply_to(answer) {
            self.replies.remove(&job);
            scheduler.remove(job);
        }
    }

    /// Begins the reply in a pause, after this many seconds of speech that is not settled.
    pub fn begin_early(&mut self, answer: usize, unsettled_s: f64, scheduler: &mut Scheduler) {
        self.drop_reply(answer, scheduler);
        self.begin_reply(answer, unsettled_s, Need::Prefill.priority(Stage::Open), scheduler);
    }

    fn begin_reply(&mut self, answer: usize, unsettled_s: f64, priority: Priority, scheduler: &mut Scheduler) -> JobId {
        let interview = self.interviews[&answer];
        let tokens = &mut self.conversations[interview].tokens;
        let settled = tokens.len();
        tokens.extend(vec![2; (unsettled_s * TOKENS_PER_SECOND) as usize].into_iter().chain([3; CLOSING_TOKENS]));
        let job = self.submit(interview, priority, scheduler);
        self.conversations[interview].tokens.truncate(settled);
        self.replies.insert(job, Reply { answer, ended_ms: None, token_ms: Vec::new() });
        job
    }

    /// Starts the reply to an answer that has ended, or lets out the one that was begun.
    pub fn start_reply(&mut self, answer: usize, ended_ms: f64, now: f64, scheduler: &mut Scheduler) {
        let priority = Need::Reply.priority(Stage::Ended);
        let job = self.reply_to(answer).unwrap_or_else(|| self.begin_reply(answer, 0.0, priority, scheduler));
        scheduler.set_priority(job, priority);
        if let Some(reply) = self.replies.get_mut(&job) {
            reply.ended_ms = Some(ended_ms);
            reply.token_ms.fill(now);
        }
        self.finish_if_whole(job, scheduler);
        if !self.withdrawn.contains(&answer) {
            // Qwen3's chat template renders an earlier reply differently from how it was generated, so it misses the
            // prefix cache.
            let tokens = &mut self.conversations[self.interviews[&answer]].tokens;
            tokens.extend([3; CLOSING_TOKENS].into_iter().chain([4; REPLY_TOKENS]));
        }
    }

    fn finish_if_whole(&mut self, job: JobId, scheduler: &mut Scheduler) {
        let Some(reply) = self.replies.get(&job).filter(|reply| reply.token_ms.len() == REPLY_TOKENS) else { return };
        scheduler.remove(job);
        if let Some(from_ms) = self.measured_from(reply) {
            let [first, sentence, last] = [1, SENTENCE_TOKENS, REPLY_TOKENS].map(|count| reply.token_ms[count - 1]);
            self.finished.push(ReplyTimes {
                first_token_ms: first - from_ms,
                first_sentence_ms: sentence - from_ms,
                tokens_per_second: Some((REPLY_TOKENS - 1) as f64 * 1000.0 / (last - first).max(1.0)),
            });
        }
        self.replies.retain(|&other, reply| other != job || reply.ended_ms.is_none());
    }

    /// The moment from which a reply's waits count. `None` for one that is held, or will be withdrawn.
    fn measured_from(&self, reply: &Reply) -> Option<f64> {
        let ended_ms = reply.ended_ms.filter(|_| !self.withdrawn.contains(&reply.answer))?;
        Some(ended_ms - self.waited_ms.get(&reply.answer).unwrap_or(&0.0))
    }

    fn submit(&mut self, interview: usize, priority: Priority, scheduler: &mut Scheduler) -> JobId {
        self.conversations[interview].prefill.take().into_iter().for_each(|job| scheduler.remove(job));
        let job = self.new_id();
        let conversation = &self.conversations[interview];
        scheduler.add_generation(job, priority, self.salt(interview), conversation.tokens.clone());
        scheduler.lease_blocks(job, conversation.lease);
        if self.prompts.adapters > 0 {
            scheduler.charge_adapter(job);
        }
        job
    }

    /// Advances a job after a step that included it. Returns whether it generated a token.
    pub fn progress(&mut self, job: JobId, now: f64, scheduler: &mut Scheduler) -> bool {
        if scheduler.generation(job).is_none_or(|generation| generation.computed < generation.tokens.len()) {
            return false;
        }
        let Some(reply) = self.replies.get_mut(&job) else {
            scheduler.remove(job);
            return false;
        };
        reply.token_ms.push(now);
        self.finish_if_whole(job, scheduler);
        scheduler.extend(job, &[1], Vec::new());
        true
    }

    /// When the answers ended whose replies have no token yet.
    pub fn unbegun_replies(&self) -> impl Iterator<Item = f64> {
        self.replies.values().filter(|reply| reply.token_ms.is_empty()).filter_map(|reply| reply.ended_ms)
    }

    pub fn is_idle(&self) -> bool {
        self.replies.is_empty()
    }

    /// A reply that never ended counts as late.
    pub fn report(&self, now: f64, is_hands_free: bool) -> TurnReport {
        let late = self.replies.values().filter_map(|reply| self.measured_from(reply)).map(|from_ms| ReplyTimes {
            first_token_ms: now - from_ms,
            first_sentence_ms: now - from_ms,
            tokens_per_second: Some(0.0),
        });
        let replies: Vec<_> = self.finished.iter().copied().chain(late).collect();
        let reopened_share = is_hands_free.then(|| self.reopened_answers as f64 / replies.len().max(1) as f64);
        TurnReport { reopened_share, ..TurnReport::new(&replies) }
    }
}

/// Computes a prompt outside the simulated time.
fn finish_now(job: JobId, scheduler: &mut Scheduler) {
    while let Some(step) = scheduler.plan() {
        scheduler.commit(&step, scheduler.costs.of(step.work(), step.load));
    }
    scheduler.remove(job);
}
