//! What the open interviews ask of the device. Each is taken at what it may cost until it has shown what it does.

use crate::InterviewOptions;
use parking_lot::{Mutex, MutexGuard};
use std::sync::{Arc, Weak};
use tokio_util::task::task_tracker::TaskTrackerToken;
use vivad_media::AudioFormat;
use vivad_scheduler::SEGMENT_S;

/// A stream whose answers end after less silence than this is cut at each sentence, about every `SENTENCE_S`.
const SHORT_SILENCE_S: f64 = 1.0;
const SENTENCE_S: f64 = 6.0;
/// A stream whose answers end by their sentence has its text read about this often.
const HANDS_FREE_WINDOW_S: f64 = 10.0;
/// The rate of windows that was assumed counts as much as this many seconds of the stream's own.
const ASSUMED_S: f64 = 30.0;

/// In units of one usual interview's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    pub interviews: usize,
    pub speech: f64,
    pub replies: f64,
}

struct Usage {
    /// Each segment takes a window of Whisper's encoder, however short it is.
    windows: f64,
    audio_s: f64,
    expects_replies: bool,
    has_asked_for_a_reply: bool,
    /// Counts it among the runtime's open interviews, once it has been admitted.
    counted: Option<TaskTrackerToken>,
}

/// An open interview's place, which is free again when the last clone is dropped.
#[derive(Clone)]
pub struct Permit(Arc<Mutex<Usage>>);

impl Permit {
    pub fn new(options: &InterviewOptions, has_llm: bool) -> Self {
        let channels = match options.format {
            _ if !options.speech.separate_channels => 1,
            AudioFormat::Pcm(pcm) => pcm.channels,
            AudioFormat::File => 2,
        };
        let is_cut_short = options.waits.is_some_and(|waits| waits.finished.as_secs_f64() < SHORT_SILENCE_S);
        let window_s = match options.waits {
            _ if is_cut_short => SENTENCE_S,
            Some(waits) if waits.finished < waits.unfinished => HANDS_FREE_WINDOW_S,
            _ => SEGMENT_S,
        };
        Self(Arc::new(Mutex::new(Usage {
            windows: channels as f64 * ASSUMED_S / window_s,
            audio_s: ASSUMED_S,
            expects_replies: has_llm && !options.without_replies,
            has_asked_for_a_reply: false,
            counted: None,
        })))
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.0.lock()
    }

    pub fn count_as_open(&self, token: TaskTrackerToken) {
        self.usage().counted = Some(token);
    }

    pub fn count_audio(&self, seconds: f32) {
        self.usage().audio_s += f64::from(seconds);
    }

    pub fn count_window(&self) {
        self.usage().windows += 1.0;
    }

    pub fn count_reply(&self) {
        self.usage().has_asked_for_a_reply = true;
    }

    /// An interview that asks for no reply to its first answer is not expected to ask for any.
    pub fn end_answer(&self) {
        self.usage().expects_replies = false;
    }

    /// Adds this interview's demand. A usual one's windows come unevenly, so half as many again still count as usual.
    pub fn add_to(&self, sum: Demand) -> Demand {
        let usage = self.usage();
        let speech = usage.windows * SEGMENT_S / usage.audio_s;
        Demand {
            interviews: sum.interviews + 1,
            speech: sum.speech + if speech > 1.5 { speech } else { 1.0 },
            replies: sum.replies + f64::from(usage.expects_replies || usage.has_asked_for_a_reply),
        }
    }
}

#[derive(Default)]
pub struct OpenInterviews(Mutex<Vec<Weak<Mutex<Usage>>>>);

impl OpenInterviews {
    pub fn demand(&self) -> Demand {
        total(&self.0.lock())
    }

    /// Adds the interview if `fits` says so of the demand with it. The error is the demand without it.
    pub fn try_add(&self, permit: &Permit, fits: impl FnOnce(Demand) -> bool) -> Result<(), Demand> {
        let mut open = self.0.lock();
        open.retain(|usage| usage.strong_count() > 0);
        let before = total(&open);
        if !fits(permit.add_to(before)) {
            return Err(before);
        }
        open.push(Arc::downgrade(&permit.0));
        Ok(())
    }
}

fn total(open: &[Weak<Mutex<Usage>>]) -> Demand {
    open.iter().filter_map(Weak::upgrade).fold(Demand::default(), |sum, usage| Permit(usage).add_to(sum))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;
    use vivad_media::{Pcm, SampleType};
    use vivad_roles::SpeechOptions;

    fn demand(permit: &Permit) -> (f64, f64) {
        let Demand { speech, replies, .. } = permit.add_to(Demand::default());
        (speech.round(), replies)
    }

    #[test]
    fn a_new_stream_counts_as_replying_until_an_answer_has_had_no_reply() {
        let [silent, asking] = [(); 2].map(|()| Permit::new(&InterviewOptions::default(), true));
        assert_eq!(demand(&silent), (1.0, 1.0));
        asking.count_reply();
        [&silent, &asking].into_iter().for_each(Permit::end_answer);
        assert_eq!([demand(&silent), demand(&asking)], [(1.0, 0.0), (1.0, 1.0)]);
        let declared = InterviewOptions { without_replies: true, ..InterviewOptions::default() };
        assert_eq!(demand(&Permit::new(&declared, true)), (1.0, 0.0));
    }

    #[test]
    fn channels_and_short_segments_count_by_their_windows() {
        let eight = InterviewOptions {
            format: AudioFormat::Pcm(Pcm { sample: SampleType::S16Le, rate: 16_000, channels: 8 }),
            speech: SpeechOptions { separate_channels: true, ..SpeechOptions::default() },
            ..InterviewOptions::default()
        };
        assert_eq!(demand(&Permit::new(&eight, false)), (8.0, 0.0));
        let quick = InterviewOptions {
            waits: Some(crate::Waits::always(Duration::from_millis(500))),
            ..InterviewOptions::default()
        };
        let permit = Permit::new(&quick, false);
        assert_eq!(demand(&permit), (3.0, 0.0));
        for _ in 0..100 {
            permit.count_audio(3.0);
            permit.count_window();
        }
        assert_eq!(demand(&permit), (6.0, 0.0));
    }

    #[test]
    fn a_place_is_free_once_its_permit_is_dropped() {
        let open = OpenInterviews::default();
        let [first, second] = [(); 2].map(|()| Permit::new(&InterviewOptions::default(), true));
        let alone = |demand: Demand| demand.replies <= 1.0;
        assert!(open.try_add(&first, alone).is_ok() && open.try_add(&second, alone).is_err());
        drop(first);
        assert!(open.try_add(&second, alone).is_ok());
    }
}
