//! Checks the latency goals on estimated T4 costs and a virtual clock. `--nocapture` prints the figures that the docs
//! give.

use vivad_scheduler::{
    Cost, Costs, T4, T4Settings,
    simulation::{Capacity, GOAL_MS, Host, Scenario, turns::Prompts},
};

/// The scheduler's constants were chosen on seeds 1 to 3.
const UNSEEN_SEEDS: [u64; 3] = [101, 102, 103];
/// The KV cache that the t4 profile's plan leaves.
const KV_BLOCKS: usize = 6045;

fn t4(interviews: usize) -> Scenario {
    Scenario::new(Costs::T4_ESTIMATE, KV_BLOCKS, interviews)
}

fn turns(interviews: usize) -> Scenario {
    t4(interviews).with_turns(Prompts::USUAL)
}

#[test]
fn a_t4_answers_32_interviews_in_time_and_starves_nothing() {
    for (seed, shortest_window_s) in [(101, 30), (102, 30), (103, 30), (101, 10)] {
        let report = Scenario { seed, shortest_window_s, ..t4(32) }.run();
        println!("seed {seed}, windows from {shortest_window_s} s: {report:?}");
        assert!(report.answers > 1000 && report.wait_p95_ms <= GOAL_MS);
        assert_eq!((report.refused, report.unanswered), (0, 0));
        assert!(report.frames > 30_000 && report.frames_dropped == 0);
        assert!(report.replies > 50 && report.longest_step_ms <= Costs::T4_ESTIMATE.step_ms);
    }
}

#[test]
fn frames_wait_for_each_other_only_where_a_batch_is_cheaper() {
    let [held, not_held] = [Costs::T4_ESTIMATE.crops.fixed_ms, 0.0].map(|fixed_ms| {
        let costs = Costs { crops: Cost { fixed_ms, ..Costs::T4_ESTIMATE.crops }, ..Costs::T4_ESTIMATE };
        let report = Scenario { costs, seconds: 300.0, ..turns(32) }.run();
        report.frames as f64 / report.frame_batches as f64
    });
    assert!(held >= 8.0 && not_held < 4.0, "{held} and {not_held} frames a batch");
}

#[test]
fn admission_lets_in_as_many_as_meet_the_goal() {
    let capacity = Capacity::meeting_goals(t4(64), Prompts::USUAL);
    let [none, half, all] = [0.0, 0.5, 1.0].map(|replying| capacity.interviews(replying));
    assert!(none > half && half > all && all >= 40, "{none}, {half} and {all}");
    assert!(turns(all).holds(all) && !turns(all).holds(all + 1));
}

#[test]
fn slower_kernels_lower_admission() {
    let slow = |cost: Cost| Cost { fixed_ms: 1.5 * cost.fixed_ms, unit_ms: 1.5 * cost.unit_ms, ..cost };
    let Costs { decode, prefill, .. } = Costs::T4_ESTIMATE;
    let costs = Costs { decode: slow(decode), prefill: slow(prefill), ..Costs::T4_ESTIMATE };
    let admitted =
        Capacity::meeting_goals(Scenario { costs, seconds: 400.0, ..t4(40) }, Prompts::USUAL).interviews(1.0);
    assert!((10..32).contains(&admitted), "{admitted}");
}

#[test]
fn adapters_padding_and_the_host_are_each_charged() {
    let whole = Scenario { seconds: 300.0, ..turns(4) };
    let first_token_ms = |scenario: Scenario| scenario.run().turns.unwrap().first_token_p50_ms;
    let host = Host { mel_ms: 0.0, word_times_ms: 0.0, reply_ms: [0.0; 2], token_trip_ms: 0.0, ..whole.host };
    for cheaper in [
        Scenario { costs: Costs { adapters: Cost::default(), ..whole.costs }, ..whole },
        Scenario { costs: Costs { pads_tokens: false, ..whole.costs }, ..whole },
        Scenario { host, ..whole },
    ] {
        assert!(first_token_ms(cheaper) < first_token_ms(whole));
    }
}

#[test]
fn speech_is_drafted_only_while_the_card_has_time() {
    let [few, many] = [4, 32].map(|count| Scenario { seconds: 300.0, ..turns(count) }.run());
    assert!(few.speech_drafts > few.speech_drafts_due / 2, "{few:?}");
    assert!(many.speech_drafts_due > 0 && many.speech_drafts == 0, "{many:?}");
}

#[test]
fn at_the_most_that_the_card_keeps_up_with_every_answer_is_still_delivered() {
    let report = t4(Capacity::keeping_up(&Costs::T4_ESTIMATE).interviews(0.0)).run();
    println!("{report:?}");
    assert!(report.unanswered == 0 && report.wait_p99_ms < 2000.0 && report.replies > 0);
}

#[test]
fn answers_that_end_together_are_all_delivered() {
    for shortest_window_s in [30, 10] {
        let report = Scenario { in_step: true, shortest_window_s, ..t4(32) }.run();
        println!("in step, windows from {shortest_window_s} s: {report:?}");
        assert!(report.wait_p99_ms < 10_000.0 && report.unanswered == 0);
    }
}

#[test]
fn a_t4_replies_to_40_interviews_in_time() {
    for seed in UNSEEN_SEEDS {
        let report = Scenario { seed, ..turns(40) }.run();
        println!("40 interviews, seed {seed}: {report:?}");
        let turns = report.turns.unwrap();
        assert!(report.refused == 0 && turns.replies == report.answers && turns.replies > 1100);
        assert!(turns.meets_the_goal() && report.frames_dropped * 1000 < report.frames);
        assert!(20 * report.llm_tokens.padding <= report.llm_tokens.all);
    }
}

#[test]
fn at_32_interviews_a_first_token_takes_at_most_760_ms() {
    for seed in UNSEEN_SEEDS {
        let report = Scenario { seed, ..turns(32) }.run();
        println!("32 interviews, seed {seed}: {report:?}");
        let turns = report.turns.unwrap();
        // The target is 700 ms, and this bound holds what is reached.
        assert!(turns.meets_the_goal() && turns.first_token_p95_ms <= 760.0);
        assert!(report.frames_dropped * 10_000 < report.frames);
    }
    assert_eq!(Scenario { seed: 1, ..turns(32) }.run().frames_dropped, 0);
}

#[test]
fn in_a_burst_whole_turns_are_served_in_order() {
    for seed in UNSEEN_SEEDS {
        let report = Scenario { in_step: true, seed, ..turns(32) }.run();
        println!("in step, seed {seed}: {report:?}");
        let turns = report.turns.unwrap();
        // If speech went first, the median reply would begin after the last transcript.
        assert!(turns.first_token_p50_ms < 0.7 * report.wait_p95_ms && turns.replies == report.answers);
        // The target is 4 s, and this bound holds what is reached.
        assert!(turns.first_token_p50_ms <= 4100.0);
    }
}

#[test]
fn sixteen_interviews_fit_with_long_prompts_on_three_adapters() {
    for seed in UNSEEN_SEEDS {
        let report = Scenario { seed, ..t4(16).with_turns(Prompts::HEAVY) }.run();
        println!("heavy, seed {seed}: {report:?}");
        assert!(report.turns.unwrap().meets_the_goal());
    }
    assert!(!t4(32).with_turns(Prompts::HEAVY).holds(32));
}

#[test]
fn finding_faces_is_charged_to_the_host_and_delays_each_frame() {
    let with = |face_ms| {
        let scenario = Scenario { finds_faces: true, seconds: 300.0, ..turns(8) };
        Scenario { host: Host { face_ms, ..scenario.host }, ..scenario }.run()
    };
    let [quick, slow] = [15.0, 2500.0].map(with);
    assert!((quick.face_cores - quick.frames as f64 * 0.015 / 300.0).abs() < 1e-9 && quick.frames > 1000);
    assert!(slow.wait_p50_ms > quick.wait_p50_ms + 100.0 && slow.longest_step_ms < 200.0);
}

#[test]
fn a_cooler_card_holds_more() {
    let on = |card: T4| Scenario { costs: card.costs(T4Settings::PROFILE), ..turns(40) };
    assert!(!on(T4::HOT).holds(40) && on(T4::COOL).holds(48));
}

#[test]
fn hands_free_waits_count_from_the_last_word_and_pauses_cost_time() {
    let hands_free = |interviews| t4(interviews).hands_free(Prompts::USUAL);
    for interviews in [1, 8, 16, 24, 32] {
        let report = Scenario { seconds: 32_000.0 / interviews as f64, ..hands_free(interviews) }.run();
        let turns = report.turns.unwrap();
        println!("{interviews} hands-free interviews: {turns}");
        assert!(report.unanswered == 0 && turns.replies > 500 && turns.first_token_p50_ms >= 1000.0);
        assert!((0.25..0.45).contains(&turns.reopened_share.unwrap()));
        // An idle card has written the reply during the wait.
        assert!(interviews > 1 || turns.first_token_p50_ms < 1050.0);
    }
    let most = hands_free(64).most_interviews(64);
    println!("{most} meet the goal");
    assert!(most >= 24 && most < turns(64).most_interviews(64));
}
