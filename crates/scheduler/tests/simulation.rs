//! Checks the latency goals on estimated T4 costs and a virtual clock. `--nocapture` prints the figures that the docs
//! give.

use vivad_scheduler::{
    Cost, Costs,
    simulation::{GOAL_MS, Scenario, turns::Prompts},
};

fn t4(interviews: usize) -> Scenario {
    Scenario::new(Costs::T4_ESTIMATE, 5200, interviews)
}

#[test]
fn a_t4_answers_32_interviews_in_time_and_starves_nothing() {
    for (seed, fitted) in [(1, false), (2, false), (3, false), (1, true)] {
        let report = Scenario { seed, fitted, ..t4(32) }.run();
        println!("seed {seed}, fitted {fitted}: {report:?}");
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
        let report = Scenario { costs, seconds: 300.0, ..t4(32) }.with_turns(Prompts::Usual).run();
        report.frames as f64 / report.frame_batches as f64
    });
    assert!(held >= 8.0 && not_held < 4.0, "{held} and {not_held} frames a batch");
}

#[test]
fn replies_lower_the_capacity_and_a_t4_still_admits_32() {
    let [none, half, all] = [0.0, 0.5, 1.0].map(|replying| Costs::T4_ESTIMATE.interview_capacity(replying));
    assert!(none > half && half > all && all >= 32, "{none}, {half} and {all}");
}

#[test]
fn speech_is_drafted_only_while_the_card_has_time() {
    let [few, many] = [4, 32].map(|count| Scenario { seconds: 300.0, ..t4(count) }.with_turns(Prompts::Usual).run());
    assert!(few.speech_drafts > few.speech_drafts_due / 2, "{few:?}");
    assert!(many.speech_drafts_due > 0 && many.speech_drafts == 0, "{many:?}");
}

#[test]
fn at_the_most_that_admission_allows_every_answer_is_still_delivered() {
    let report = t4(Costs::T4_ESTIMATE.interview_capacity(0.0)).run();
    println!("{report:?}");
    assert!(report.unanswered == 0 && report.wait_p99_ms < 2000.0 && report.replies > 0);
}

#[test]
fn answers_that_end_together_are_late_but_all_delivered() {
    for fitted in [false, true] {
        let report = Scenario { in_step: true, fitted, ..t4(32) }.run();
        println!("in step, fitted {fitted}: {report:?}");
        assert!(report.wait_p95_ms > GOAL_MS && report.wait_p99_ms < 10_000.0 && report.unanswered == 0);
    }
}

#[test]
fn a_t4_replies_to_32_interviews_in_time() {
    for seed in 1..=3 {
        let report = Scenario { seed, ..t4(32) }.with_turns(Prompts::Usual).run();
        println!("turns, seed {seed}: {report:?}");
        let turns = report.turns.unwrap();
        assert!(report.refused == 0 && turns.replies == report.answers && turns.replies > 850);
        assert!(turns.meets_the_goal() && report.frames_dropped * 1000 < report.frames);
    }
}

#[test]
fn in_a_burst_whole_turns_are_served_in_order() {
    for fitted in [false, true] {
        let report = Scenario { in_step: true, fitted, ..t4(32) }.with_turns(Prompts::Usual).run();
        println!("turns in step, fitted {fitted}: {report:?}");
        let turns = report.turns.unwrap();
        // If speech went first, the median reply would begin after the last transcript.
        assert!(turns.first_token_p50_ms < 0.7 * report.wait_p95_ms && turns.replies == report.answers);
    }
}

#[test]
fn fewer_interviews_fit_with_long_prompts_on_three_adapters() {
    let [usual, heavy] = [Prompts::Usual, Prompts::Heavy].map(|prompts| t4(32).with_turns(prompts).most_interviews(64));
    println!("{usual} interviews fit, and {heavy} in the heavy case: {:?}", t4(32).with_turns(Prompts::Heavy).run());
    assert!(0 < heavy && heavy < usual);
}
