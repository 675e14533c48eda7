//! What simulated interviews send.
//!
//! An answer takes 15 to 45 s and ends on a button in mid-speech. The next begins 2 to 6 s later, or 10 s where there
//! is a reply to listen to. The speaker pauses every 2 to 10 s, and frames come at a steady rate. Draft transcripts start
//! at a pause, and after 6 s without one. Their cost is simulated, but none is assumed to shorten the final pass.

use super::{LISTENING_S, Scenario};
use crate::policy::PROVISIONAL_PERIOD_S;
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
}

/// A segment is settled at the first pause after this many seconds.
const JOINED_S: f64 = 20.0;
const LONGEST_SEGMENT_S: f64 = 28.0;

/// Each event with its time in milliseconds and its answer's number, in order.
pub fn events(scenario: &Scenario, interviews: usize) -> Vec<(f64, usize, Event)> {
    let mut events = Vec::new();
    let mut answer = 0;
    for interview in 0..interviews as u64 {
        let mut random = Random(scenario.seed << 32 | if scenario.in_step { 0 } else { interview });
        let mut start = random.within(0.0..30.0);
        while start + 45.0 < scenario.seconds {
            let end = start + random.within(15.0..45.0);
            let mut send = |seconds: f64, event| events.push((seconds * 1000.0, answer, event));
            send(start, Event::Start { interview: interview as usize });
            for frame in 0..((end - start) * scenario.frames_a_second) as usize {
                send(start + frame as f64 / scenario.frames_a_second, Event::Frame);
            }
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
            start = end + if scenario.turns.is_some() { LISTENING_S } else { random.within(2.0..6.0) };
            answer += 1;
        }
    }
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    events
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
