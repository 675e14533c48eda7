use proptest::{prelude::*, test_runner::RngSeed};
use std::collections::{BTreeMap, HashMap};
use vivad_scheduler::{BLOCK_TOKENS, Batch, Chunk, Costs, Priority, Scheduler, Step, Work, padded_tokens};

fn step(scheduler: &mut Scheduler) -> Option<Step> {
    let step = scheduler.plan()?;
    scheduler.commit(&step, milliseconds(&step));
    Some(step)
}

fn milliseconds(step: &Step) -> f64 {
    Costs::T4_ESTIMATE.of(step.work(), step.load)
}

fn chunks(step: &Step) -> &[Chunk] {
    if let Batch::Llm(batch) = &step.batch { &batch.chunks } else { &[] }
}

fn add(scheduler: &mut Scheduler, job: u64, prompt: Vec<u32>) {
    scheduler.add_generation(job, Priority::Normal, [0; 32], prompt);
}

fn settle(scheduler: &mut Scheduler) {
    while step(scheduler).is_some() {}
}

fn running(scheduler: &Scheduler) -> Vec<u64> {
    (0..10).filter(|&job| scheduler.generation(job).is_some()).collect()
}

#[test]
fn calls_that_arrive_together_compute_their_prefix_once() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    for job in 0..8 {
        add(&mut scheduler, job, [vec![7; 1600], vec![job as u32 + 10; 5]].concat());
    }
    let computed: f64 = std::iter::from_fn(|| step(&mut scheduler)).map(|step| step.load.units).sum();
    assert_eq!(computed, 1600.0 + 8.0 * 5.0);
    assert_eq!(scheduler.generation(7).unwrap().cached, 1600);
}

#[test]
fn a_step_holds_more_replies_when_they_share_their_prefix() {
    let decoded = |prefixes: u32| {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 40_000);
        for job in 0..32 {
            add(&mut scheduler, job.into(), [vec![job % prefixes; 15_000], vec![job; 5]].concat());
        }
        settle(&mut scheduler);
        (0..32).for_each(|job| scheduler.extend(job, &[1], Vec::new()));
        step(&mut scheduler).unwrap().jobs().len()
    };
    assert!(decoded(1) > decoded(32) * 3 / 2);
}

#[test]
fn one_step_has_replies_their_drafts_and_the_oldest_prompt() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    add(&mut scheduler, 0, vec![1; 100]);
    settle(&mut scheduler);
    add(&mut scheduler, 1, vec![2; 1000]);
    add(&mut scheduler, 2, vec![3; 1000]);
    let mut order = Vec::new();
    while scheduler.generation(2).is_none_or(|generation| generation.computed < 1000) {
        scheduler.extend(0, &[5], vec![vec![6], vec![7, 8]]);
        let step = step(&mut scheduler).unwrap();
        let (reply, prompts) = chunks(&step).split_first().unwrap();
        assert_eq!((reply.job, reply.tokens, reply.drafts), (0, 1, 2));
        assert!(!prompts.is_empty() && milliseconds(&step) < 45.0, "a prompt holds a reply up");
        order.extend(prompts.iter().map(|chunk| chunk.job));
        scheduler.accept_drafts(0, 1);
    }
    assert!(order.is_sorted());
    assert!(scheduler.generation(0).unwrap().tokens.ends_with(&[5, 6, 5, 6]));
}

#[test]
fn a_prompt_gets_on_in_steps_that_replies_fill() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 40_000);
    (0..31).for_each(|job| add(&mut scheduler, job, vec![job as u32; 15_000]));
    settle(&mut scheduler);
    (0..31).for_each(|job| scheduler.extend(job, &[1], Vec::new()));
    add(&mut scheduler, 31, vec![99; 100]);
    let step = step(&mut scheduler).unwrap();
    assert!(step.jobs().len() < 31 && step.jobs().contains(&31) && milliseconds(&step) <= Costs::T4_ESTIMATE.step_ms);
}

#[test]
fn the_youngest_of_the_lowest_priority_is_preempted_and_later_goes_on() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 9);
    scheduler.add_generation(0, Priority::Background, [0; 32], vec![0; 32]);
    (1..3).for_each(|job| add(&mut scheduler, job, vec![job as u32; 32]));
    settle(&mut scheduler);
    assert_eq!((running(&scheduler), scheduler.kv_blocks_used()), (vec![0, 1, 2], 6));
    for (blocks, left) in [(4, vec![1, 2]), (2, vec![1])] {
        scheduler.extend(1, &vec![1; blocks * BLOCK_TOKENS], Vec::new());
        settle(&mut scheduler);
        assert_eq!(running(&scheduler), left);
    }
    scheduler.remove(1);
    scheduler.extend(2, &[9], Vec::new());
    settle(&mut scheduler);
    let resumed = scheduler.generation(2).unwrap();
    assert_eq!((resumed.computed, resumed.cached, scheduler.preemptions()), (33, 0, 2));
}

#[test]
fn a_small_call_passes_a_large_one_that_has_no_room_but_cannot_keep_it_out() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 20);
    for (job, blocks) in [(0, 10), (1, 18), (2, 3)] {
        add(&mut scheduler, job, vec![job as u32; blocks * BLOCK_TOKENS]);
    }
    settle(&mut scheduler);
    assert_eq!(running(&scheduler), [0, 2]);
    scheduler.remove(0);
    settle(&mut scheduler);
    assert_eq!(running(&scheduler), [1]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 9);
    let mut cached = |token| {
        add(&mut scheduler, 0, vec![token; 65]);
        settle(&mut scheduler);
        let cached = scheduler.generation(0).unwrap().cached;
        scheduler.remove(0);
        cached
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 64, 0, 64, 0]);
}

#[test]
fn an_answer_that_is_well_under_way_is_interrupted_only_by_a_queue() {
    let next = |steps: usize, newcomers: u64| {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 0);
        scheduler.add_speech(0, Priority::Awaited, 30);
        (0..steps).for_each(|_| drop(step(&mut scheduler)));
        (1..=newcomers).for_each(|job| scheduler.add_speech(job, Priority::Awaited, 30));
        step(&mut scheduler).unwrap().work()
    };
    assert_eq!([next(5, 1), next(60, 1), next(60, 2)], [Work::Encode, Work::Decode, Work::Encode]);
}

#[test]
fn live_speech_waits_for_nothing_else_and_an_ended_answer_goes_first() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    scheduler.set_open_interviews(2);
    scheduler.add_generation(0, Priority::Normal, [0; 32], vec![1; 5000]);
    (1..20).for_each(|job| scheduler.add_speech(job, Priority::Normal, 30));
    let uploading = (0..20).filter_map(|_| step(&mut scheduler)).filter(|step| step.work() == Work::Encode).count();
    assert_eq!(uploading, 2);
    scheduler.add_speech(20, Priority::Live, 30);
    scheduler.add_speech(21, Priority::Live, 30);
    scheduler.set_priority(21, Priority::Awaited);
    assert_eq!([(); 3].map(|()| step(&mut scheduler).unwrap().jobs()), [[21]; 3]);
    scheduler.remove(21);
    assert_eq!([(); 3].map(|()| step(&mut scheduler).unwrap().jobs()), [[20]; 3]);
}

#[test]
fn background_calls_yield_and_still_make_progress() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    scheduler.add_generation(0, Priority::Background, [0; 32], vec![0]);
    add(&mut scheduler, 1, vec![1]);
    let mut tokens = [0, 0];
    for _ in 0..900 {
        for job in step(&mut scheduler).unwrap().jobs() {
            tokens[job as usize] += 1;
            scheduler.extend(job, &[5], Vec::new());
        }
    }
    assert!((90..110).contains(&tokens[0]), "{tokens:?}");
}

#[derive(Clone, Debug)]
enum Action {
    Add {
        salt: u8,
        background: bool,
        blocks: Vec<u32>,
        tail: usize,
        reply: usize,
    },
    Cancel(usize),
    /// Runs a step, and accepts at most this many runs of draft tokens.
    Step(usize),
}

fn action() -> impl Strategy<Value = Action> {
    let add = (0..2u8, any::<bool>(), prop::collection::vec(0..2u32, 0..8), 1..20usize, 1..140usize);
    prop_oneof![
        2 => add.prop_map(|(salt, background, blocks, tail, reply)| Action::Add { salt, background, blocks, tail, reply }),
        1 => any::<usize>().prop_map(Action::Cancel),
        6 => (0..3usize).prop_map(Action::Step),
    ]
}

/// Stands in for the cache: each row remembers the adapter and all the tokens that it was computed from.
#[derive(Default)]
struct Model {
    rows: HashMap<usize, (u8, Vec<u32>)>,
    /// Each job's salt, and the length at which it ends.
    open: BTreeMap<u64, (u8, usize)>,
}

impl Model {
    fn step(&mut self, scheduler: &mut Scheduler, accepted: usize) -> bool {
        let Some(step) = step(scheduler) else { return false };
        for chunk in chunks(&step) {
            let generation = scheduler.generation(chunk.job).unwrap();
            let (salt, limit) = self.open[&chunk.job];
            let tokens =
                [generation.tokens[..generation.computed].to_vec(), generation.drafts[..chunk.drafts].concat()]
                    .concat();
            for at in 0..tokens.len() {
                let row = generation.blocks[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
                let content = (salt, tokens[..=at].to_vec());
                if at >= generation.computed - chunk.tokens {
                    self.rows.insert(row, content);
                } else {
                    assert_eq!(self.rows[&row], content);
                }
            }
            if generation.computed >= limit {
                self.open.remove(&chunk.job);
                scheduler.remove(chunk.job);
            } else if generation.computed == generation.tokens.len() {
                scheduler.accept_drafts(chunk.job, accepted.min(chunk.drafts));
                scheduler.extend(chunk.job, &[0], vec![vec![1], vec![0, 1, 1]]);
            }
        }
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_block_is_wrong_or_lost_whatever_is_drafted_preempted_or_cancelled(actions in prop::collection::vec(action(), 0..150)) {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 20);
        let mut model = Model::default();
        for (job, action) in (0..).zip(actions) {
            match action {
                Action::Add { salt, background, blocks, tail, reply } => {
                    let prompt: Vec<_> = blocks.iter().flat_map(|&token| [token; BLOCK_TOKENS]).chain(vec![0; tail]).collect();
                    let priority = if background { Priority::Background } else { Priority::Normal };
                    model.open.insert(job, (salt, prompt.len() + reply));
                    scheduler.add_generation(job, priority, [salt; 32], prompt);
                }
                Action::Cancel(index) => if let Some(&job) = model.open.keys().nth(index % model.open.len().max(1)) {
                    model.open.remove(&job);
                    scheduler.remove(job);
                },
                Action::Step(accepted) => drop(model.step(&mut scheduler, accepted)),
            }
        }
        while model.step(&mut scheduler, 1) {}
        prop_assert_eq!((model.open.len(), scheduler.kv_blocks_used()), (0, 0));
    }
}

#[test]
fn a_live_frame_waits_for_one_step_of_photos_at_most() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 0);
    (0..256).for_each(|job| scheduler.add_item(job, Priority::Normal, Work::Crops, 1));
    step(&mut scheduler);
    scheduler.add_item(999, Priority::Frame, Work::Crops, 1);
    assert_eq!(step(&mut scheduler).unwrap().jobs(), [999]);
}

#[test]
fn an_open_interviews_blocks_are_evicted_last() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 12);
    let mut job = 0;
    let mut cached = |scheduler: &mut Scheduler, token: u32, lease: Option<u64>| {
        job += 1;
        add(scheduler, job, vec![token; 4 * BLOCK_TOKENS + 1]);
        lease.into_iter().for_each(|lease| scheduler.lease_blocks(job, lease));
        settle(scheduler);
        let cached = scheduler.generation(job).unwrap().cached;
        scheduler.remove(job);
        cached
    };
    cached(&mut scheduler, 1, Some(7));
    (2..9).for_each(|token| assert_eq!(cached(&mut scheduler, token, None), 0));
    assert_eq!(cached(&mut scheduler, 1, None), 4 * BLOCK_TOKENS);
    scheduler.end_lease(7);
    (2..9).for_each(|token| assert_eq!(cached(&mut scheduler, token, None), 0));
    assert_eq!(cached(&mut scheduler, 1, None), 0);
}

#[test]
fn a_live_reply_takes_its_place_from_ordinary_calls_and_a_prompt_rides_in_its_spare_rows() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    (0..32).for_each(|job| add(&mut scheduler, job, vec![job as u32; 200]));
    step(&mut scheduler);
    scheduler.add_generation(50, Priority::Awaited, [0; 32], vec![50; 20]);
    assert_eq!(step(&mut scheduler).unwrap().jobs(), [50]);
    (0..32).for_each(|job| scheduler.remove(job));

    scheduler.add_generation(51, Priority::Spare, [0; 32], vec![51; 1000]);
    scheduler.extend(50, &[1], Vec::new());
    let step = step(&mut scheduler).unwrap();
    assert!(step.jobs() == [50, 51] && chunks(&step)[1].tokens >= 16 && milliseconds(&step) < 24.0);
}

#[test]
fn a_prompt_is_cut_where_a_bucket_ends_and_no_row_of_it_is_left_empty() {
    for replies in 1..8 {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
        for job in 0..replies {
            add(&mut scheduler, job, vec![job as u32; 5]);
        }
        settle(&mut scheduler);
        for job in 0..replies {
            scheduler.extend(job, &[1], Vec::new());
        }
        add(&mut scheduler, replies, vec![99; 1000]);
        let tokens = step(&mut scheduler).unwrap().load.units as usize;
        assert!(tokens > 16 && tokens == padded_tokens(tokens), "{replies} replies: {tokens}");
    }
}
