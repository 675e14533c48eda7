//! How a live interview's work is prioritised and paced. The server and the simulation both follow it.

use crate::{Costs, Priority};

/// A frame that has waited this long is dropped.
pub const STALE_FRAME_MS: f64 = 3000.0;
/// A speaker who never pauses still gets a new provisional transcript after this much speech.
pub const PROVISIONAL_PERIOD_S: f64 = 6.0;
/// How long after its last word a hands-free answer ends, unless the caller sets that.
pub const FINISHED_WAIT_MS: u64 = 1000;
pub const UNFINISHED_WAIT_MS: u64 = 4000;
/// The speech before a pause is transcribed once the pause is this long.
pub const PAUSE_S: f64 = 0.512;
/// A device with no time for provisional work waits until a hands-free pause is this long, which spares it a third of the
/// passes.
pub const BUSY_PAUSE_S: f64 = 0.75;
/// A hands-free answer's speech is settled at the first pause after this many seconds. Until then, each pause means
/// transcribing all of it again.
pub const HANDS_FREE_JOINED_S: f64 = 10.0;
/// Where only words may interrupt, the text is first read after this much voice, which is more than a "네" has.
pub const FIRST_READING_S: f64 = 0.7;

/// Where a live answer stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Open,
    Ended,
    /// Its stream sends faster than a person speaks, and is served like an upload.
    Flooding,
}

impl Stage {
    /// The stage at which the speech before a pause is served. With no button, any pause may be the end, and an idle wait
    /// is the only time in which to get ahead of it.
    pub fn at_a_pause(is_hands_free: bool) -> Self {
        if is_hands_free { Self::Ended } else { Self::Open }
    }
}

/// What a live answer needs of the device.
#[derive(Clone, Copy)]
pub enum Need {
    /// A transcript of speech that is not settled. If it proves to be the settled one, it becomes a `Segment`.
    Provisional,
    /// The same at a pause that may end the answer.
    Pause,
    Segment,
    Frame,
    /// The prompt so far, read ahead of the reply, and a reply that is written during a pause and held.
    Prefill,
    Reply,
}

impl Need {
    pub fn priority(self, stage: Stage) -> Priority {
        match (self, stage) {
            (Self::Provisional | Self::Prefill, _) => Priority::Spare,
            (Self::Frame, Stage::Open | Stage::Flooding) => Priority::Frame,
            (_, Stage::Flooding) => Priority::Normal,
            // Most pauses are far from a silence timer's end, so this must not come before the replies that are running.
            (Self::Pause, Stage::Open) => Priority::Reply,
            (Self::Segment, Stage::Open) => Priority::Live,
            (Self::Reply, Stage::Open) | (_, Stage::Ended) => Priority::Awaited,
        }
    }
}

/// Whether provisional transcripts are worth starting beside so many interviews, of which the share `replying` ask for
/// replies. With more, they would be encoded and never finished, and each such window could delay an ended answer.
pub fn has_time_for_provisional(costs: &Costs, interviews: usize, replying: f64) -> bool {
    /// One is due about this often, for about this much speech.
    const PERIOD_S: f64 = 5.0;
    const SPEECH_S: f64 = 10.0;
    let load = costs.interview_load(replying) + costs.transcription_ms(SPEECH_S) / (1000.0 * PERIOD_S);
    interviews <= 1 || interviews as f64 * load <= Costs::LIVE_SHARE
}
