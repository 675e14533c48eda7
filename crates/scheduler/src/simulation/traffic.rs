//! What simulated interviews send.
//!
//! An answer takes 15 to 45 s and ends on a button in mid-speech. The next begins 2 to 6 s later, or 10 s where there
//! is a reply to listen to. The speaker pauses every 2 to 10 s, and frames come at a steady rate. Draft transcripts start
//! at a pause, and after 6 s without one. Their cost is simulated, but none is assumed to shorten the final pass.
//!
//! A hands-free speaker pauses every 1 to 5 s. Half of the pauses last under 0.5 s, a third up to 1 s, and the rest up to
//! 3 s. One in three follows a finished sentence, and ends the answer until it reopens if it is long enough.

use super::{LISTENING_S, Scenario};
use crate::policy::{
    BUSY_PAUSE_S, FINISHED_WAIT_MS, FIRST_READING_S, HANDS_FREE_JOINED_S, PAUSE_S, PROVISIONAL_PERIOD_S,
    UNFINISHED_WAIT_MS,
};
use std::ops::Range;

pub enum Event {
    Start {
        interview: usize,
    },
    Frame,
    /// A draft is due for this many seconds of speech that is not settled.
    Draft(f64),
    /// A pause, after this many seconds of speech that is not settled.
    Pause(f64),
    Segment(f64),
    End,
    HandsFree(TurnEvent),
}

/// Seconds are those of the speech that is not settled.
pub enum TurnEvent {
    Paused(f64),
    /// The pause is so long that even a busy device transcribes the speech before it.
    StillPaused(f64),
    /// The pause is so long that the text decides whether the answer is over.
    Read(f64),
    Resumed,
    /// The end that follows came this long after the last word. Unless it `is_last`, the answer will reopen.
    Waited {
        ms: f64,
        is_last: bool,
    },
    /// The answer of the number before this one's goes on, under this number.
    Reopened,
}

/// A segment is settled at the first pause after this many seconds.
const JOINED_S: f64 = 20.0;
const LONGEST_SEGMENT_S: f64 = 28.0;
/// One in this many last sentences is not seen to be finished, and so gets the longer wait.
const ANSWERS_FOR_AN_UNSEEN_END: usize = 25;

/// Each event with its time in milliseconds and its answer's number, in order.
pub fn events(scenario: &Scenario, interviews: usize) -> Vec<(f64, usize, Event)> {
    let mut events = Vec::new();
    let mut answer = 0;
    let mut answers: usize = 0;
    for interview in 0..interviews as u64 {
        let mut random = Random(scenario.seed << 32 | if scenario.in_step { 0 } else { interview });
        let mut start = random.within(0.0..30.0);
        while start + 45.0 < scenario.seconds {
            let end = start + random.within(15.0..45.0);
            events.push((start, answer, Event::Start { interview: interview as usize }));
            let ended = if scenario.is_hands_free {
                answers += 1;
                let is_end_seen = !answers.is_multiple_of(ANSWERS_FOR_AN_UNSEEN_END);
                speak_hands_free(start..end, is_end_seen, &mut answer, &mut random, &mut events)
            } else {
                speak(start..end, answer, &mut random, &mut events)
            };
            for frame in 0..((ended - start) * scenario.frames_a_second) as usize {
                events.push((start + frame as f64 / scenario.frames_a_second, answer, Event::Frame));
            }
            start = ended + if scenario.turns.is_some() { LISTENING_S } else { random.within(2.0..6.0) };
            answer += 1;
        }
    }
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    events.into_iter().map(|(seconds, answer, event)| (seconds * 1000.0, answer, event)).collect()
}

/// Adds an answer's events, by their seconds, and gives its end.
fn speak(speech: Range<f64>, answer: usize, random: &mut Random, events: &mut Vec<(f64, usize, Event)>) -> f64 {
    let Range { mut start, end } = speech;
    let mut send = |seconds: f64, event| events.push((seconds, answer, event));
    let mut now = start;
    loop {
        let next_pause = (now + random.within(2.0..10.0)).min(start + LONGEST_SEGMENT_S);
        if now + PROVISIONAL_PERIOD_S < next_pause.min(end) {
            send(now + PROVISIONAL_PERIOD_S, Event::Draft(now + PROVISIONAL_PERIOD_S - start));
        }
        now = next_pause;
        if now + 1.0 >= end {
            break;
        }
        if now - start >= JOINED_S {
            send(now, Event::Segment(now - start));
            start = now;
        } else {
            send(now, Event::Pause(now - start));
        }
    }
    send(end, Event::Segment(end - start));
    send(end, Event::End);
    end
}

/// The same with no button. Each time that the answer reopens, it goes on under the next number.
fn speak_hands_free(
    speech: Range<f64>,
    is_end_seen: bool,
    answer: &mut usize,
    random: &mut Random,
    events: &mut Vec<(f64, usize, Event)>,
) -> f64 {
    let Range { mut start, end } = speech;
    let [finished_s, unfinished_s] = [FINISHED_WAIT_MS, UNFINISHED_WAIT_MS].map(|ms| ms as f64 / 1000.0);
    let mut now = start;
    loop {
        let mut send = |seconds: f64, event| events.push((seconds, *answer, event));
        let last_word = now + random.within(1.0..5.0);
        if last_word - start > LONGEST_SEGMENT_S {
            send((start + LONGEST_SEGMENT_S).max(now), Event::Segment(JOINED_S));
            start += JOINED_S;
        }
        let is_last = last_word >= end;
        let lengths = match random.within(0.0..6.0) {
            ..3.0 => 0.0..0.5,
            ..5.0 => 0.5..1.0,
            _ => 1.0..3.0,
        };
        let pause_s = if is_last { f64::INFINITY } else { random.within(lengths) };
        let is_finished = if is_last { is_end_seen } else { random.within(0.0..3.0) < 1.0 };
        now = last_word + pause_s;
        if pause_s < PAUSE_S {
            continue;
        }
        let mut unsettled_s = last_word - start;
        if unsettled_s + PAUSE_S >= HANDS_FREE_JOINED_S {
            send(last_word + PAUSE_S, Event::Segment(std::mem::take(&mut unsettled_s)));
            start = now;
        }
        send(last_word + PAUSE_S, Event::HandsFree(TurnEvent::Paused(unsettled_s)));
        if pause_s >= BUSY_PAUSE_S {
            send(last_word + BUSY_PAUSE_S, Event::HandsFree(TurnEvent::StillPaused(unsettled_s)));
        }
        if pause_s >= finished_s {
            send(last_word + finished_s, Event::HandsFree(TurnEvent::Read(unsettled_s)));
        }
        let wait_s = if is_finished { finished_s } else { unfinished_s };
        if pause_s < wait_s {
            send(now, Event::HandsFree(TurnEvent::Resumed));
            continue;
        }
        send(last_word + wait_s, Event::HandsFree(TurnEvent::Waited { ms: 1000.0 * wait_s, is_last }));
        send(last_word + wait_s, Event::End);
        if is_last {
            return last_word + wait_s;
        }
        *answer += 1;
        start = now;
        events.push((now + FIRST_READING_S, *answer, Event::HandsFree(TurnEvent::Reopened)));
    }
}

/// SplitMix64, so that a seed gives the same run with any version of any library.
struct Random(u64);

impl Random {
    fn within(&mut self, range: Range<f64>) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start + (range.end - range.start) * ((mixed ^ (mixed >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }
}
