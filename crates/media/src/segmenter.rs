//! Cuts speech at its pauses into segments that Whisper can take one by one.
//!
//! Every decision rests on earlier samples alone, so a stream and an upload of the same audio are cut alike.

use crate::{
    Segment,
    voice::{self, Energy, FRAME, Frame, Vad, frames},
};
use std::ops::Range;

/// Speech must last this long to count. Shorter sounds are clicks.
const ONSET: usize = frames(100);
/// A sound whose energy stays within these factors for this long is noise. The narrower band varies more.
const STEADY: usize = frames(400);
const STEADY_FACTORS: Energy = Energy { high: 1.6, low: 2.5 };
/// `LEAD` and `TRAIL` are kept before and after the speech, because its softest sounds pass for silence.
const LEAD: usize = frames(2_000);
const TRAIL: usize = frames(320);
const PAUSE: usize = frames(512);
/// Phrases are usually joined up to this length, because Whisper is more accurate with context.
pub(crate) const JOINED: usize = frames(20_000);
/// A silence that ends a segment of any length.
const BREAK: usize = frames(3_000);
const LONGEST: usize = frames(28_000);
/// A cut that the length forces comes no earlier than this.
const EARLIEST_CUT: usize = frames(14_000);

pub struct Segmenter {
    channel: usize,
    /// From this many frames on, a pause settles the speech.
    joined: usize,
    voice: Vad,
    start: usize,
    samples: Vec<f32>,
    frames: Vec<Frame>,
    /// Speech-like frames in a row.
    run: usize,
    /// Where the speech of the last settled segment ended.
    settled_speech: Option<usize>,
}

impl Default for Segmenter {
    fn default() -> Self {
        Self::new(0, 0, JOINED)
    }
}

impl Segmenter {
    pub(crate) fn new(channel: usize, start: usize, joined: usize) -> Self {
        Self {
            channel,
            joined,
            voice: Vad::new(),
            start,
            samples: Vec::new(),
            frames: Vec::new(),
            run: 0,
            settled_speech: None,
        }
    }

    /// Takes more samples, and gives the segments that they settle.
    pub fn push(&mut self, samples: &[f32]) -> Vec<Segment> {
        let mut settled = Vec::new();
        for piece in samples.chunks(FRAME) {
            self.samples.extend(piece);
            if let Some(frame) = self.samples.get(self.frames.len() * FRAME..(self.frames.len() + 1) * FRAME) {
                let judged = self.voice.judge(frame);
                self.add_frame(judged);
                settled.extend(self.settle());
            }
        }
        settled
    }

    /// Settles whatever speech is left, and forgets that there was any.
    pub fn finish(&mut self) -> Option<Segment> {
        let tail = self.cut();
        self.settled_speech = None;
        tail
    }

    /// The same, but keeps a pause after the speech, in which the next word may have begun unnoticed.
    pub(crate) fn finish_before_the_pause(&mut self) -> Option<Segment> {
        let is_pause = self.silence().is_none_or(|silence| silence >= TRAIL * FRAME);
        let tail = if is_pause { self.end_turn() } else { self.cut() };
        self.settled_speech = None;
        tail
    }

    /// Settles the speech so far.
    pub fn cut(&mut self) -> Option<Segment> {
        let tail = self.tail();
        (self.start, self.settled_speech) = (self.position(), self.last_speech());
        self.samples = Vec::new();
        self.frames = Vec::new();
        self.run = 0;
        tail
    }

    /// What [`Self::finish`] would give now.
    pub fn tail(&self) -> Option<Segment> {
        self.segment(self.tail_range()?.end - self.start)
    }

    /// The sample range of [`Self::tail`]. It stays the same for as long as a pause lasts.
    pub fn tail_range(&self) -> Option<Range<usize>> {
        let last = self.frames.iter().rposition(|frame| frame.is_speech)?;
        Some(self.start..self.start + self.samples.len().min((last + 1 + TRAIL) * FRAME))
    }

    pub fn position(&self) -> usize {
        self.start + self.samples.len()
    }

    /// Samples since the last speech, if there has been any since [`Self::finish`].
    pub fn silence(&self) -> Option<usize> {
        self.last_speech().map(|end| self.position() - end)
    }

    pub fn is_paused(&self) -> bool {
        self.silence().is_some_and(|silence| silence >= PAUSE * FRAME)
    }

    /// Whether its speech will be settled if the pause lasts another 100 ms.
    pub fn is_about_to_settle(&self) -> bool {
        let is_nearly_paused = self.silence().is_some_and(|silence| silence >= (PAUSE - ONSET) * FRAME);
        is_nearly_paused && self.frames.len() + ONSET >= self.joined
    }

    /// The samples of unsettled speech within `range`, not counting the gaps in it.
    pub fn voiced(&self, range: Range<usize>) -> usize {
        voice::voiced(&self.frames[self.frames_in(&range)])
    }

    /// The unsettled audio within `range`. `None` if it has no speech.
    pub fn part(&self, range: &Range<usize>) -> Option<Segment> {
        let Range { start, end } = self.frames_in(range);
        let samples = &self.samples[start * FRAME..end * FRAME];
        Segment::new(self.channel, self.start + start * FRAME, samples, &self.frames[start..end])
    }

    /// Gives the unsettled audio within `range`, which no longer counts as speech. Its part `silenced` is zeroed.
    pub(crate) fn set_aside(&mut self, range: &Range<usize>, silenced: &Range<usize>) -> Option<Segment> {
        let part = self.part(range);
        let Range { start, end } = self.frames_in(silenced);
        self.samples[start * FRAME..end * FRAME].fill(0.0);
        let frames = self.frames_in(range);
        self.frames[frames].iter_mut().for_each(|frame| frame.is_speech = false);
        part
    }

    /// Silences all the unsettled speech.
    pub fn drop_tail(&mut self) {
        if let Some(range) = self.tail_range() {
            self.set_aside(&range, &range);
        }
    }

    fn frames_in(&self, range: &Range<usize>) -> Range<usize> {
        voice::within(&self.frames, self.start, range)
    }

    /// The position of the first, and the frames.
    pub(crate) fn unsettled_frames(&self) -> (usize, &[Frame]) {
        (self.start, &self.frames)
    }

    pub(crate) fn is_speaking(&self) -> bool {
        self.frames.last().is_some_and(|frame| frame.is_speech)
    }

    /// Settles the speech before a pause that is too short to settle it by itself.
    pub(crate) fn end_turn(&mut self) -> Option<Segment> {
        let last = self.frames.iter().rposition(|frame| frame.is_speech)?;
        self.settle_before(self.frames.len().min(last + 1 + TRAIL))
    }

    fn add_frame(&mut self, frame: Frame) {
        self.frames.push(Frame { is_speech: false, ..frame });
        self.run = if frame.is_speech { self.run + 1 } else { 0 };
        if self.run >= ONSET {
            self.frames.iter_mut().rev().take(ONSET).for_each(|frame| frame.is_speech = true);
        }
        self.disown_steady_noise();
    }

    /// Unmarks steady noise as speech. Noise that starts suddenly is above the noise floor until the floor catches up,
    /// and so passes for speech.
    fn disown_steady_noise(&mut self) {
        let Some(first) = self.frames.len().checked_sub(STEADY) else { return };
        let steady_peak = |band: fn(Energy) -> f32| {
            let energies = self.frames[first..].iter().map(|frame| band(frame.energy));
            let least = energies.clone().fold(f32::INFINITY, f32::min);
            let peak = energies.fold(0.0, f32::max);
            (peak < band(STEADY_FACTORS) * least).then_some(peak)
        };
        if let Some((high, low)) = steady_peak(|energy| energy.high).zip(steady_peak(|energy| energy.low)) {
            let with_its_rise = self.frames.iter_mut().rev().take(STEADY + ONSET);
            with_its_rise
                .take_while(|frame| frame.energy.high <= high && frame.energy.low <= STEADY_FACTORS.low * low)
                .for_each(|frame| frame.is_speech = false);
        }
    }

    fn last_speech(&self) -> Option<usize> {
        let last = self.frames.iter().rposition(|frame| frame.is_speech);
        last.map(|last| self.start + (last + 1) * FRAME).or(self.settled_speech)
    }

    fn settle(&mut self) -> Option<Segment> {
        let length = self.frames.len();
        let cut = match self.frames.iter().rposition(|frame| frame.is_speech).map(|last| (last + 1, length - last - 1))
        {
            None => length.saturating_sub(LEAD),
            Some((end, pause)) if pause >= BREAK || (pause >= PAUSE && length >= self.joined) => end + TRAIL,
            Some(_) if length >= LONGEST => self.quietest(),
            Some(_) => return None,
        };
        self.settle_before(cut)
    }

    fn settle_before(&mut self, cut: usize) -> Option<Segment> {
        let segment = self.segment(cut * FRAME);
        self.settled_speech = segment.as_ref().map(|segment| segment.speech().end).or(self.settled_speech);
        self.frames.drain(..cut);
        self.samples.drain(..cut * FRAME);
        self.start += cut * FRAME;
        segment
    }

    /// The middle of the quietest 200 ms.
    fn quietest(&self) -> usize {
        voice::quietest(&self.frames[EARLIEST_CUT..], frames(200))
            .map_or(self.frames.len(), |middle| EARLIEST_CUT + middle)
    }

    fn segment(&self, length: usize) -> Option<Segment> {
        Segment::new(self.channel, self.start, &self.samples[..length], &self.frames)
    }
}
