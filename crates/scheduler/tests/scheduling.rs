use proptest::{prelude::*, test_runner::RngSeed};
use std::collections::{BTreeMap, HashMap};
use vivad_scheduler::{BLOCK_TOKENS, Costs, Priority, Scheduler, Step, Work};

fn step(scheduler: &mut Scheduler) -> Option<Step> {
    let step = scheduler.plan()?;
    scheduler.commit(&step, Costs::T4_ESTIMATE.of(step.work).of(step.load));
    Some(step)
}

fn jobs(step: &Step) -> Vec<u64> {
    step.parts.iter().map(|part| part.job).collect()
}

#[test]
fn calls_that_arrive_together_compute_their_prefix_once() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    for job in 0..8 {
        scheduler.add_generation(
            job,
            Priority::Normal,
            [0; 32],
            [vec![7; 1600], vec![job as u32 + 10; 5]].concat(),
            1700,
        );
    }
    let computed: f64 = std::iter::from_fn(|| step(&mut scheduler)).map(|step| step.load.units).sum();
    assert_eq!(computed, 1600.0 + 8.0 * 5.0);
    assert_eq!(scheduler.generation(7).unwrap().cached, 1600);
}

#[test]
fn a_decode_step_holds_more_calls_when_they_share_their_prefix() {
    let decoded = |prefixes: u32| {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 12_000);
        for job in 0..32 {
            let prompt = [vec![job % prefixes; 5000], vec![job; 5]].concat();
            scheduler.add_generation(job.into(), Priority::Normal, [0; 32], prompt, 5100);
        }
        while step(&mut scheduler).is_some() {}
        (0..32).for_each(|job| scheduler.extend(job, &[1]));
        step(&mut scheduler).unwrap().parts.len()
    };
    assert!(decoded(1) > decoded(32) * 3 / 2);
}

#[test]
fn an_answer_that_is_well_under_way_is_interrupted_only_by_a_queue() {
    let next = |steps: usize, newcomers: u64| {
        let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 0);
        scheduler.add_speech(0, Priority::Awaited, 30);
        (0..steps).for_each(|_| drop(step(&mut scheduler)));
        (1..=newcomers).for_each(|job| scheduler.add_speech(job, Priority::Awaited, 30));
        step(&mut scheduler).unwrap().work
    };
    assert_eq!([next(5, 1), next(60, 1), next(60, 2)], [Work::Listen, Work::Spell, Work::Listen]);
}

#[test]
fn the_least_recently_used_prefix_is_evicted_first() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 9);
    let mut cached = |token| {
        scheduler.add_generation(0, Priority::Normal, [0; 32], vec![token; 65], 66);
        while step(&mut scheduler).is_some() {}
        let cached = scheduler.generation(0).unwrap().cached;
        scheduler.remove(0);
        cached
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 64, 0, 64, 0]);
}

#[test]
fn live_speech_waits_for_nothing_else_and_an_ended_answer_goes_first() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    scheduler.set_open_interviews(2);
    scheduler.add_generation(0, Priority::Normal, [0; 32], vec![1; 5000], 6000);
    (1..20).for_each(|job| scheduler.add_speech(job, Priority::Normal, 30));
    let uploading = (0..20).filter_map(|_| step(&mut scheduler)).filter(|step| step.work == Work::Listen).count();
    assert_eq!(uploading, 2);
    scheduler.add_speech(20, Priority::Live, 30);
    scheduler.add_speech(21, Priority::Live, 30);
    scheduler.promote(21);
    assert_eq!([(); 3].map(|()| jobs(&step(&mut scheduler).unwrap())), [[21]; 3]);
    scheduler.remove(21);
    assert_eq!([(); 3].map(|()| jobs(&step(&mut scheduler).unwrap())), [[20]; 3]);
}

#[test]
fn background_calls_yield_and_still_make_progress() {
    let mut scheduler = Scheduler::new(Costs::T4_ESTIMATE, 1000);
    scheduler.add_generation(0, Priority::Background, [0; 32], vec![0], 1000);
    scheduler.add_generation(1, Priority::Normal, [0; 32], vec![1], 1000);
    let mut tokens = [0, 0];
    for _ in 0..900 {
        for job in jobs(&step(&mut scheduler).unwrap()) {
            tokens[job as usize] += 1;
            scheduler.extend(job, &[5]);
        }
    }
    assert!((90..110).contains(&tokens[0]), "{tokens:?}");
}

#[derive(Clone, Debug)]
enum Action {
    Add { salt: u8, background: bool, blocks: Vec<u32>, tail: usize, reply: usize },
    Cancel(usize),
    Step,
}

fn action() -> impl Strategy<Value = Action> {
    let add = (0..2u8, any::<bool>(), prop::collection::vec(0..2u32, 0..8), 1..20usize, 1..40usize);
    prop_oneof![
        2 => add.prop_map(|(salt, background, blocks, tail, reply)| Action::Add { salt, background, blocks, tail, reply }),
        1 => any::<usize>().prop_map(Action::Cancel),
        6 => Just(Action::Step),
    ]
}

/// Stands in for the cache: each row remembers the adapter and all the tokens that it was computed from.
#[derive(Default)]
struct Model {
    rows: HashMap<usize, (u8, Vec<u32>)>,
    open: BTreeMap<u64, (u8, usize)>,
}

impl Model {
    fn step(&mut self, scheduler: &mut Scheduler) -> bool {
        let Some(step) = step(scheduler) else { return false };
        for part in &step.parts {
            let (generation, (salt, limit)) = (scheduler.generation(part.job).unwrap(), self.open[&part.job]);
            for at in 0..generation.computed {
                let row = generation.blocks[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
                let content = (salt, generation.tokens[..=at].to_vec());
                if at >= generation.computed - part.value {
                    self.rows.insert(row, content);
                } else {
                    assert_eq!(self.rows[&row], content);
                }
            }
            if generation.computed == limit {
                self.open.remove(&part.job);
                scheduler.remove(part.job);
            } else if generation.computed == generation.tokens.len() {
                scheduler.extend(part.job, &[0]);
            }
        }
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_block_is_wrong_or_lost_whatever_is_cancelled(actions in prop::collection::vec(action(), 0..150)) {
        let (mut scheduler, mut model) = (Scheduler::new(Costs::T4_ESTIMATE, 20), Model::default());
        for (job, action) in (0..).zip(actions) {
            match action {
                Action::Add { salt, background, blocks, tail, reply } => {
                    let prompt: Vec<_> = blocks.iter().flat_map(|&token| [token; BLOCK_TOKENS]).chain(vec![0; tail]).collect();
                    let (limit, priority) = (prompt.len() + reply, if background { Priority::Background } else { Priority::Normal });
                    model.open.insert(job, (salt, limit));
                    scheduler.add_generation(job, priority, [salt; 32], prompt, limit);
                }
                Action::Cancel(index) => if let Some(&job) = model.open.keys().nth(index % model.open.len().max(1)) {
                    model.open.remove(&job);
                    scheduler.remove(job);
                },
                Action::Step => drop(model.step(&mut scheduler)),
            }
        }
        while model.step(&mut scheduler) {}
        prop_assert_eq!((model.open.len(), scheduler.kv_blocks_used()), (0, 0));
    }
}
