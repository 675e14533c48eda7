//! One generation's whole state, from its first step to its last token. It lives on the device thread.
//!
//! After each step the reply is advanced by the sampled tokens. With no grammar that happens right here. A grammar is
//! followed on another thread, which first sends back the next tokens, and then computes their masks while the forward
//! pass runs.

use super::adapters::Adapter;
use std::{
    iter::repeat,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    },
    time::{Duration, Instant},
};
use tokio::{runtime::Handle, sync::mpsc};
use vivad_ops::{LogprobOf, Penalty, Sample, SamplerRow};
use vivad_runtime::{Error, Inbox, JobOutcome, Latency, Pending, Responder, Result, Task, spawn_preparation};
use vivad_scheduler::{Batch, Chunk, JobId, LeaseId, Load, Owner, Salt, Scheduler, Step, Work};
use vivad_text::{Choice, Guide, Mask, NextTokens, Piece, Sampled, SamplingParams};

const _: () = assert!(vivad_ops::MAX_PENALTIES == vivad_text::MAX_PENALTIES);

/// How long a step waits for masks beyond its forward pass, unless live work is waiting. A grammar that has taken longer
/// than this computes its next masks before its step, so that it holds up no other.
pub const MASK_PATIENCE: Duration = Duration::from_millis(20);
/// How long the next step waits for a grammar's tokens, as a share of a step's time. Late ones lose a whole step.
const TOKEN_WAIT_SHARE: f64 = 0.25;

/// While any clone of a lease lives, the cached KV blocks of the latest generation that used it are evicted last.
#[derive(Clone)]
pub struct Lease(pub(super) Arc<LeaseId>);

impl Default for Lease {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(NEXT.fetch_add(1, Relaxed)))
    }
}

/// What the scheduler needs to admit a generation.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub salt: Salt,
    pub owner: Owner,
    pub adapter: Option<Arc<Adapter>>,
    pub lease: Option<Lease>,
}

/// The reply so far, and where its text goes.
pub struct Writer {
    pub guide: Guide,
    pub pieces: Option<mpsc::Sender<Piece>>,
    /// Whether its last masks took longer than [`MASK_PATIENCE`].
    pub is_slow: bool,
}

/// How a reply is sampled and accounted for.
pub struct ReplySettings {
    pub params: SamplingParams,
    pub logprobs: bool,
    /// Whether even slow masks are computed at normal priority.
    pub is_live: bool,
    /// The histograms, and when the call arrived.
    pub latency: Option<(Latency, Instant)>,
    pub inbox: Inbox,
    pub tokio: Handle,
}

#[derive(Default)]
pub struct Progress {
    /// `None` for a prefill.
    pub writer: Option<Box<Writer>>,
    pub cached_tokens: usize,
    pub first_token: Option<Instant>,
    /// The steps in which it sampled.
    pub steps: usize,
}

/// What following the sampled tokens gives, in this order.
enum Followed {
    Tokens(NextTokens),
    /// The writer, and the choices of its next step. There are none once the reply is over.
    Back(Box<Writer>, Result<Vec<Choice>>),
}

/// A [`Choice`] in the sampler's types.
struct Position {
    allowed: Mask,
    penalties: Vec<Penalty>,
    noise_key: u64,
}

pub struct Sequence {
    pub prompt: Prompt,
    /// `None` for a prefill, which ends at its first sampled token.
    settings: Option<ReplySettings>,
    state: Progress,
    /// `Some` while the writer is away.
    followed: Option<Receiver<Followed>>,
    tokens_expected_by: Option<Instant>,
    /// Tokens that the scheduler has not been given yet.
    next: Option<NextTokens>,
    /// The positions that the next step may sample.
    positions: Vec<Position>,
    /// What the last step sampled, until it is committed.
    samples: Vec<Option<Sample>>,
    /// Whether its masks missed their step, which will be run again once they are here.
    is_late: bool,
    responder: Responder<Progress>,
}

impl Sequence {
    /// A sequence that only puts its prompt into the prefix cache.
    pub fn prefill(prompt: Prompt) -> (Self, Pending<Progress>) {
        let (responder, pending) = Responder::new();
        let this = Self {
            prompt,
            settings: None,
            state: Progress::default(),
            followed: None,
            tokens_expected_by: None,
            next: None,
            positions: Vec::new(),
            samples: Vec::new(),
            is_late: false,
            responder,
        };
        (this, pending)
    }

    pub fn reply(
        prompt: Prompt,
        settings: ReplySettings,
        writer: Box<Writer>,
        (next, choices): (NextTokens, Vec<Choice>),
    ) -> (Self, Pending<Progress>) {
        let (mut this, pending) = Self::prefill(prompt);
        this.settings = Some(settings);
        this.receive(Followed::Tokens(next));
        this.receive(Followed::Back(writer, Ok(choices)));
        (this, pending)
    }

    pub fn wait_for_masks(&mut self, deadline: Instant) {
        while let Some(followed) = &self.followed {
            match followed.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(message) => self.receive(message),
                Err(RecvTimeoutError::Timeout) => return,
                Err(RecvTimeoutError::Disconnected) => {
                    self.followed = None;
                    self.responder.send(Err(Error::panicked()));
                }
            }
        }
    }

    fn receive(&mut self, message: Followed) {
        self.tokens_expected_by = None;
        let (writer, choices) = match message {
            Followed::Tokens(next) => return self.next = Some(next),
            Followed::Back(writer, choices) => (writer, choices),
        };
        self.followed = None;
        self.state.writer = Some(writer);
        match choices {
            Ok(choices) if choices.is_empty() => self.responder.send(Ok(std::mem::take(&mut self.state))),
            Ok(choices) => self.positions = choices.into_iter().map(Position::from).collect(),
            Err(error) => self.responder.send(Err(error)),
        }
    }

    /// The rows of its positions, and after them any number whose samples are discarded.
    pub fn sampler_rows(&self) -> impl Iterator<Item = SamplerRow<'_>> {
        let own = self.settings.iter().flat_map(|ReplySettings { params, logprobs, .. }| {
            self.positions.iter().map(move |position| SamplerRow {
                allowed: Some(position.allowed.words()),
                penalties: &position.penalties,
                temperature: params.temperature,
                top_k: params.top_k,
                top_p: params.top_p,
                noise_key: position.noise_key,
                logprob: if *logprobs { LogprobOf::Sampled } else { LogprobOf::Nothing },
            })
        });
        own.chain(repeat(SamplerRow::GREEDY))
    }

    /// Samples that were drawn without their masks are dropped, and the chunk's last token stays to be computed.
    pub fn take_samples(&mut self, samples: Vec<Option<Sample>>, chunk: &mut Chunk) {
        self.is_late = !samples.is_empty() && self.settings.is_some() && self.positions.is_empty();
        if self.is_late {
            *chunk = Chunk { tokens: chunk.tokens - 1, drafts: 0, ..*chunk };
        } else {
            self.samples = samples;
        }
    }

    fn follow(&mut self, sampled: Vec<Sampled>, row_cost: f64, scheduler: &Scheduler) {
        let Some((settings, writer)) = self.settings.as_ref().zip(self.state.writer.take()) else {
            return self.responder.send(Ok(std::mem::take(&mut self.state)));
        };
        let (sender, followed) = channel();
        self.followed = Some(followed);
        self.positions.clear();
        if !writer.guide.reply.has_grammar() {
            // A panic closes the channel, which fails this call alone.
            return drop(catch_unwind(AssertUnwindSafe(|| writer.follow(&sampled, row_cost, sender, || ()))));
        }
        let waker = WakeOnDrop(settings.inbox.clone());
        let yields = writer.is_slow && !settings.is_live;
        let work = move || writer.follow(&sampled, row_cost, sender, move || waker.wake());
        if yields {
            spawn_preparation(work)
        } else {
            drop(settings.tokio.spawn_blocking(work))
        }
        let step_ms = scheduler.costs.of(Work::Llm, Load::units(1).with_logits());
        self.tokens_expected_by =
            Some(Instant::now() + Duration::from_secs_f64((TOKEN_WAIT_SHARE * step_ms).max(1.0) / 1000.0));
    }
}

impl Task for Sequence {
    /// Accepts the drafts that the sampler agreed with, and follows the tokens.
    fn settle(&mut self, id: JobId, step: &Step, start: Instant, scheduler: &mut Scheduler) -> JobOutcome {
        self.responder.started.get_or_insert(start);
        if self.is_late {
            scheduler.hold(id, true);
        }
        let samples = std::mem::take(&mut self.samples);
        let (Some(generation), Batch::Llm(batch), false) = (scheduler.generation(id), &step.batch, samples.is_empty())
        else {
            return JobOutcome::NoResultYet;
        };
        let drafts = &generation.drafts[..samples.len() - 1];
        let agrees = |(draft, sample): &(&Vec<u32>, &Option<Sample>)| sample.is_some_and(|one| one.token == draft[0]);
        let accepted = drafts.iter().zip(&samples).take_while(agrees).count();
        let sampled = samples[..=accepted]
            .iter()
            .map(|sample| sample.map(|Sample { token, logprob }| Sampled { token, logprob }));
        let Some(sampled) = sampled.collect() else {
            self.responder.send(Err(Error::not_finite()));
            return JobOutcome::NotFinite;
        };
        if let Some(ReplySettings { latency, inbox, .. }) = &self.settings {
            let tokens = |drafts: &[Vec<u32>]| drafts.iter().map(Vec::len).sum::<usize>() as u64;
            inbox.runtime.metrics.draft_tokens.inc_by(tokens(drafts));
            inbox.runtime.metrics.accepted_draft_tokens.inc_by(tokens(&drafts[..accepted]));
            if let (Some((latency, arrived)), None) = (latency, self.state.first_token) {
                latency.first_token.observe(arrived.elapsed().as_secs_f64());
            }
            self.state.first_token.get_or_insert_with(Instant::now);
            self.state.steps += 1;
        }
        self.state.cached_tokens = generation.cached;
        scheduler.accept_drafts(id, accepted);
        self.follow(sampled, batch.draft_row_cost, scheduler);
        JobOutcome::Finite
    }

    fn poll(&mut self, id: JobId, scheduler: &mut Scheduler) -> bool {
        self.wait_for_masks(Instant::now());
        if let Some(NextTokens { tokens, drafts }) = self.next.take() {
            scheduler.extend(id, &tokens, drafts);
        }
        if self.is_late && !self.positions.is_empty() {
            self.is_late = false;
            scheduler.hold(id, false);
        }
        self.responder.is_over()
    }

    fn expected_by(&self) -> Option<Instant> {
        self.tokens_expected_by
    }
}

impl Writer {
    /// Gives the next step's tokens, or `None` once the reply is over. While `pieces` is full, text is merged and
    /// decoding goes on.
    pub fn advance(&mut self, sampled: &[Sampled], row_cost: f64) -> Result<Option<NextTokens>> {
        let next = self.guide.advance(sampled, row_cost)?;
        while let Some(Ok(room)) = self.pieces.as_ref().map(mpsc::Sender::try_reserve)
            && let Some(piece) = self.guide.reply.take_piece()
        {
            room.send(piece);
        }
        Ok(next)
    }

    /// `wake` is called when tokens have been sent ahead of their masks, and dropped after the last message.
    fn follow(mut self: Box<Self>, sampled: &[Sampled], row_cost: f64, sender: Sender<Followed>, wake: impl Fn()) {
        // A local is dropped before the parameters, so after a panic the device thread finds the channel closed.
        let sender = { sender };
        let start = Instant::now();
        let mut next = match self.advance(sampled, row_cost) {
            Ok(Some(next)) => Some(next),
            over => return drop(sender.send(Followed::Back(self, over.map(|_| Vec::new())))),
        };
        if let Some(next) = next.take_if(|_| !self.is_slow) {
            sender.send(Followed::Tokens(next)).ok();
            wake();
        }
        let choices = self.guide.choices().map_err(Error::from);
        self.is_slow = start.elapsed() > MASK_PATIENCE;
        if let Some(next) = next {
            sender.send(Followed::Tokens(next)).ok();
        }
        sender.send(Followed::Back(self, choices)).ok();
    }
}

struct WakeOnDrop(Inbox);

impl WakeOnDrop {
    fn wake(&self) {
        self.0.wake();
    }
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.wake();
    }
}

impl From<Choice> for Position {
    fn from(Choice { allowed, penalties, noise_key }: Choice) -> Self {
        let penalty = |vivad_text::Penalty { token, factor, offset }| Penalty { token, factor, offset };
        Self { allowed, penalties: penalties.into_iter().map(penalty).collect(), noise_key }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{GenerateRequest, Generation, Llm};
    use vivad_config::Role;
    use vivad_runtime::{Calibration, Job, Urgency};
    use vivad_scheduler::Costs;
    use vivad_text::{Constraint, Message, Rules};

    #[tokio::test]
    async fn a_mask_that_misses_its_step_costs_that_step_and_is_still_obeyed() {
        let loaded = crate::tests::load(Role::Llm);
        let llm: Arc<Llm> = (loaded.front as Arc<dyn std::any::Any + Send + Sync>).downcast().ok().unwrap();
        let mut runner = (loaded.runner)().unwrap();
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 0);
        runner.calibrate(Calibration { on_card: false }, &mut scheduler).unwrap();
        let request = GenerateRequest {
            messages: vec![Message { role: "user".into(), ..Message::default() }],
            rules: Rules { constraint: Some(Constraint::Regex("[12]".into())), ..Rules::default() },
            ..GenerateRequest::default()
        };
        let Generation { guide, prompt, settings, .. } = llm.generate(request).await.unwrap();
        let mut writer = Box::new(Writer { guide, pieces: None, is_slow: false });
        writer.advance(&[], f64::INFINITY).unwrap();
        let (sender, followed) = channel();
        let (sequence, pending) = Sequence::prefill(prompt);
        let sequence = Sequence { settings: Some(settings), followed: Some(followed), ..sequence };
        let mut jobs = [Job::new(sequence, &Urgency::default())];
        runner.enqueue(1, &mut jobs[0], &mut scheduler);
        let mut run = || {
            let mut outcomes = Vec::new();
            while !jobs[0].task::<Sequence>().poll(1, &mut scheduler)
                && let Some(mut step) = scheduler.plan()
            {
                runner.step(&mut step, &mut jobs, &scheduler).unwrap();
                scheduler.commit(&step, 1.0);
                outcomes.push(jobs[0].task::<Sequence>().settle(1, &step, Instant::now(), &mut scheduler));
            }
            outcomes.contains(&JobOutcome::Finite)
        };
        assert!(!run());
        let choices = writer.guide.choices().map_err(Error::from);
        sender.send(Followed::Back(writer, choices)).ok().unwrap();
        assert!(run());
        jobs[0].task::<Sequence>().wait_for_masks(Instant::now() + Duration::from_secs(60));
        let text = pending.wait().await.ok().unwrap().0.writer.unwrap().guide.reply.finish().text;
        assert!(text == "1" || text == "2");
    }
}
