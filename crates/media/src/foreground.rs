//! Tells a channel's speaker from what else its microphone picks up, by level.
//!
//! Voice near the speaker's level is the speaker's. What lies between two such places is judged as one stretch, because
//! single frames of a far voice reach the level of the speaker's soft syllables.

use crate::{
    Segment, Segmenter,
    voice::{self, FRAME, Frame, frames},
};
use std::{collections::VecDeque, ops::Range};

/// Frames with a lower score of the VAD's say nothing of the speaker's level.
const VOICE_SCORE: f32 = 0.7;
/// The speaker's level is that of this much of their latest voice, and is unknown with less than the least.
const HISTORY: usize = frames(15_000);
const LEAST_HISTORY: usize = frames(400);
/// In this much voice or more, what is `OUTBURST_DB` over the 70th percentile is a laugh or a shout, and does not count.
const AMPLE_HISTORY: usize = frames(4_000);
const OUTBURST_DB: f32 = 12.0;
/// After this much voice from a background that the speaker has never spoken over, it is taken for the speaker, whose
/// microphone has changed.
const TAKEOVER: usize = frames(30_000);
/// Voice that stays within this of the speaker's level for so many frames is plainly theirs.
const NEAR_DB: f32 = 9.0;
const PLAIN: usize = 4;
/// A stretch that is this far under the speaker is background. Leaning back costs up to about 14 dB.
const FAR_DB: f32 = 17.0;
/// So is one within `SPREAD_DB` of the background that was last heard, unless it is within `QUIET_DB` of the speaker.
const SPREAD_DB: f32 = 6.0;
const QUIET_DB: f32 = 13.0;
const BACKGROUND_MEMORY: usize = frames(20_000) * FRAME;
const RECENT: usize = frames(4_000);
/// A stretch is judged once it is this long. One that is clearly background needs only the shorter time.
const LONG: usize = frames(3_000);
const SHORT: usize = frames(800);
const CLEARLY_DB: f32 = 3.0;
/// Less voice than this may be one soft word of the speaker's, unless a background has been heard.
const WORD: usize = frames(600);
/// A phrase fades over as much as `FADE`, through gaps of up to `GAP`.
const FADE: usize = frames(1_000);
const GAP: usize = frames(200);
const MARGIN: usize = frames(320);
const LEAD: usize = frames(2_000);

/// In dB under full scale.
#[derive(Clone, Copy, Debug, Default)]
pub struct Levels {
    pub speaker_db: Option<f32>,
    pub background_db: Option<f32>,
}

/// Sound that is not plainly the speaker's.
pub struct Stretch {
    /// If not, it goes on, and only its text can tell whether it is the speaker, grown quiet.
    pub is_background: bool,
    pub samples: Range<usize>,
    /// The same without its margins. Those stay audible, because they may hold the soft edge of a word of the speaker's.
    silenced: Range<usize>,
}

impl Stretch {
    /// It has a margin at its end, and at its start if it follows the speaker.
    fn new(is_background: bool, samples: Range<usize>, follows_the_speaker: bool) -> Self {
        let start = samples.start + if follows_the_speaker { MARGIN * FRAME } else { 0 };
        Self { is_background, silenced: start..samples.end.saturating_sub(MARGIN * FRAME).max(start), samples }
    }
}

#[derive(Default)]
pub struct Foreground {
    /// The levels of the speaker's frames in settled segments.
    history: VecDeque<f32>,
    /// The level of the last background, and where it ended.
    background: Option<(f32, usize)>,
    /// The frames of voice that it has had, and whether the speaker has been heard since it began.
    background_frames: usize,
    is_spoken_over: bool,
    judged_until: usize,
    /// Where the last stretch that was set aside ends.
    aside_until: usize,
    /// Whether what ends at `judged_until` was the speaker's.
    follows_the_speaker: bool,
    /// The speaker's level when the unsettled audio was last judged from its start.
    judged_at_db: Option<f32>,
}

impl Foreground {
    pub fn restored(levels: Levels, position: usize) -> Self {
        Self {
            history: levels.speaker_db.into_iter().flat_map(|db| std::iter::repeat_n(db, HISTORY / 3)).collect(),
            background: levels.background_db.map(|db| (db, position)),
            judged_until: position,
            ..Self::default()
        }
    }

    pub fn levels(&self) -> Levels {
        Levels { speaker_db: self.speaker_db(&[]), background_db: self.background.map(|(db, _)| db) }
    }

    /// The speech that is left before this position is taken for the speaker's.
    pub fn judged_until(&self) -> usize {
        self.judged_until
    }

    /// Takes note of a settled segment.
    pub fn remember(&mut self, segment: &Segment) {
        self.history.extend(voice_levels(&segment.frames));
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
    }

    /// Takes the stretch that was given last out of the speaker's audio, and gives it.
    pub fn set_aside(&mut self, stretch: &Stretch, segmenter: &mut Segmenter) -> Option<Segment> {
        if self.judged_until == stretch.samples.end {
            self.judged_until = stretch.silenced.end.min(stretch.samples.end);
            self.follows_the_speaker = false;
        }
        // The VAD misses a far voice for a moment after a loud one, so the audio since the speaker's pause goes with it.
        let Range { start, end } = stretch.samples;
        let earliest = self.aside_until.max(start.saturating_sub(LEAD * FRAME));
        let (first, frames) = segmenter.unsettled_frames();
        let last_speech = voice::within(frames, first, &(earliest..start)).rfind(|&index| frames[index].is_speech);
        let pause = last_speech.map_or(earliest, |index| first + (index + 1 + MARGIN) * FRAME);
        self.aside_until = end;
        self.background_frames += if stretch.is_background { segmenter.voiced(start..end) / FRAME } else { 0 };
        if self.background_frames >= TAKEOVER && !self.is_spoken_over {
            *self = Self { judged_until: self.judged_until, aside_until: end, ..Self::default() };
        }
        segmenter.set_aside(&(pause.min(start)..end), &stretch.silenced)
    }

    /// The next stretch that can be judged. With `is_over`, one that goes on to the end is judged however short it is.
    pub fn next_stretch(&mut self, segmenter: &Segmenter, is_over: bool) -> Option<Stretch> {
        let (start, frames) = segmenter.unsettled_frames();
        let position = |index: usize| start + index * FRAME;
        let Some(speaker_db) = self.speaker_db(frames) else {
            self.judged_until = position(frames.len());
            return None;
        };
        // What passed for the speaker before a far louder voice came is judged again.
        if self.judged_at_db.is_none_or(|before_db| speaker_db > before_db + SPREAD_DB) {
            self.judged_until = self.judged_until.min(start);
            self.judged_at_db = Some(speaker_db);
            self.follows_the_speaker = false;
        }
        if self.background.take_if(|(_, until)| *until + BACKGROUND_MEMORY < position(frames.len())).is_some() {
            self.background_frames = 0;
            self.is_spoken_over = false;
        }
        let is_near = |frame: &Frame| is_voice(frame) && frame.level_db >= speaker_db - NEAR_DB;

        loop {
            let from = (self.judged_until.saturating_sub(start) / FRAME).min(frames.len());
            let far_db = self.far_db(speaker_db, &frames[from.saturating_sub(RECENT)..from]);
            let plain = frames[from..].windows(PLAIN).position(|run| run.iter().all(is_near)).map(|at| from + at);
            let until = plain.unwrap_or(frames.len());
            let follows_the_speaker = self.follows_the_speaker;
            let first = from + if follows_the_speaker { fade(frames[from..until].iter(), far_db) } else { 0 };
            let Some(plain) = plain else {
                return self.judge_the_end(frames.get(first..)?, position(first), far_db, is_over);
            };
            self.judged_until = position(plain + frames[plain..].iter().take_while(|frame| is_near(frame)).count());
            self.follows_the_speaker = true;
            self.is_spoken_over |= self.background.is_some();
            let last = plain.saturating_sub(fade(frames[from..plain].iter().rev(), far_db));
            if frames.get(first..last).is_some_and(|between| self.is_background(between, far_db, position(last))) {
                return Some(Stretch::new(true, position(first)..position(last), follows_the_speaker));
            }
        }
    }

    /// The level up to which a stretch is background, after the `recent` frames of the speaker's.
    fn far_db(&self, speaker_db: f32, recent: &[Frame]) -> f32 {
        if let Some((db, _)) = self.background {
            return (db + SPREAD_DB).clamp(speaker_db - FAR_DB, speaker_db - QUIET_DB);
        }
        // Someone who has grown quiet says some words more quietly still.
        let recent_db = loudness(voice_levels(recent).collect()).filter(|db| *db > speaker_db - FAR_DB + 1.0);
        (speaker_db - FAR_DB).min(recent_db.unwrap_or(speaker_db) - QUIET_DB)
    }

    /// Judges the frames from `start` to the present, if that is due.
    fn judge_the_end(&mut self, frames: &[Frame], start: usize, far_db: f32, is_over: bool) -> Option<Stretch> {
        let length = frames.len() - frames.iter().position(|frame| frame.is_speech)?;
        let end = start + frames.len() * FRAME;
        let follows_the_speaker = self.follows_the_speaker;
        let is_due = is_over || length >= LONG;
        let limit_db = if is_due { far_db } else { far_db - CLEARLY_DB };
        // More of a background that goes on needs no time of its own, which would delay the end of the turn.
        let is_long_enough = is_due || length >= SHORT || (start < self.aside_until && length >= PLAIN);
        let is_background = is_long_enough && self.is_background(frames, limit_db, end);
        if is_due || is_background {
            self.judged_until = end;
            self.follows_the_speaker = true;
        }
        (is_background || (is_due && !is_over)).then(|| Stretch::new(is_background, start..end, follows_the_speaker))
    }

    /// If the frames, which end at `end`, are background, their level is remembered.
    fn is_background(&mut self, frames: &[Frame], limit_db: f32, end: usize) -> bool {
        let levels: Vec<_> = frames.iter().filter(|frame| frame.is_speech).map(|frame| frame.level_db).collect();
        let is_long_enough = levels.len() >= WORD;
        let Some(db) = loudness(levels).filter(|db| *db <= limit_db) else { return false };
        if is_long_enough {
            self.background = Some((self.background.map_or(db, |(before_db, _)| db.max(before_db - 0.25)), end));
        }
        self.background.is_some()
    }

    fn speaker_db(&self, unsettled: &[Frame]) -> Option<f32> {
        let mut levels: Vec<_> = self.history.iter().copied().chain(voice_levels(unsettled)).collect();
        if let Some(usual_db) = percentile(&mut levels, 70).filter(|_| levels.len() >= AMPLE_HISTORY) {
            levels.retain(|db| *db <= usual_db + OUTBURST_DB);
        }
        if levels.len() < LEAST_HISTORY { None } else { loudness(levels) }
    }
}

fn is_voice(frame: &Frame) -> bool {
    frame.is_speech && frame.score >= VOICE_SCORE
}

fn voice_levels(frames: &[Frame]) -> impl Iterator<Item = f32> {
    frames.iter().filter(|frame| is_voice(frame)).map(|frame| frame.level_db)
}

fn percentile(levels: &mut [f32], percent: usize) -> Option<f32> {
    let rank = levels.len().checked_sub(1)? * percent / 100;
    Some(*levels.select_nth_unstable_by(rank, f32::total_cmp).1)
}

/// The mean of the levels within 10 dB of their 95th percentile, which any amount of quieter sound hardly moves.
fn loudness(mut levels: Vec<f32>) -> Option<f32> {
    let peak_db = percentile(&mut levels, 95)?;
    levels.retain(|db| *db >= peak_db - 10.0);
    Some(levels.iter().sum::<f32>() / levels.len() as f32)
}

/// How many of the frames beside the speaker's plain voice still belong to it.
fn fade<'a>(away: impl Iterator<Item = &'a Frame>, far_db: f32) -> usize {
    let mut length = 0;
    for (index, frame) in away.take(FADE).enumerate() {
        if index <= length + GAP && frame.is_speech && frame.level_db > far_db {
            length = index + 1;
        }
    }
    length
}
