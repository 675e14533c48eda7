//! A piece of one channel that holds speech, with what voice activity detection (VAD) found in it.

use crate::{
    SAMPLE_RATE,
    voice::{self, FRAME, Frame},
};
use std::ops::Range;

/// A shorter gap is part of speaking, such as the closure before a consonant.
pub const SHORTEST_PAUSE: usize = SAMPLE_RATE * 320 / 1000;

/// Positions are samples from the start of the stream.
#[derive(Clone)]
pub struct Segment {
    pub channel: usize,
    pub start: usize,
    pub samples: Vec<f32>,
    /// The speech between pauses. There is at least one.
    pub intervals: Vec<Range<usize>>,
    pub(crate) frames: Vec<Frame>,
}

impl Segment {
    /// `None` if no frame is speech.
    pub(crate) fn new(channel: usize, start: usize, samples: &[f32], frames: &[Frame]) -> Option<Self> {
        let frames = &frames[..frames.len().min(samples.len() / FRAME)];
        let mut intervals: Vec<Range<usize>> = Vec::new();
        for (index, _) in frames.iter().enumerate().filter(|(_, frame)| frame.is_speech) {
            let at = start + index * FRAME;
            match intervals.last_mut().filter(|last| at - last.end < SHORTEST_PAUSE) {
                Some(last) => last.end = at + FRAME,
                None => intervals.push(at..at + FRAME),
            }
        }
        (!intervals.is_empty()).then(|| Self {
            channel,
            start,
            samples: without_offset(samples),
            intervals,
            frames: frames.to_vec(),
        })
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.samples.len()
    }

    /// From the first speech to the last.
    pub fn speech(&self) -> Range<usize> {
        self.intervals[0].start..self.intervals[self.intervals.len() - 1].end
    }

    fn frames_in(&self, range: &Range<usize>) -> Range<usize> {
        voice::within(&self.frames, self.start, range)
    }

    /// The number of samples in `range` that the VAD marked as speech, not counting the short gaps between them.
    pub fn voiced(&self, range: Range<usize>) -> usize {
        voice::voiced(&self.frames[self.frames_in(&range)])
    }

    /// The 75th percentile of the VAD's scores over the speech frames, from 0.5 to 1.
    pub fn vad_score(&self) -> f32 {
        let mut scores: Vec<_> = self.frames.iter().filter(|frame| frame.is_speech).map(|frame| frame.score).collect();
        scores.sort_by(f32::total_cmp);
        scores[scores.len() * 3 / 4]
    }

    /// The middle of the quietest 200 ms within `range`. A pause between phrases is that long, and the closure before a
    /// consonant is not.
    pub fn quietest(&self, range: Range<usize>) -> usize {
        const WIDTH: usize = 12;
        let within = self.frames_in(&range);
        let first = voice::quietest(&self.frames[within.clone()], WIDTH).unwrap_or(within.len() / 2);
        self.start + (within.start + first) * FRAME
    }

    /// This and a later segment as one, with silence between them. Where they overlap, this one holds.
    pub fn joined(mut self, later: &Self) -> Self {
        let before = later.start.saturating_sub(self.start) / FRAME;
        let overlap = self.frames.len().saturating_sub(before).min(later.frames.len());
        self.frames.resize(before.max(self.frames.len()), Frame { is_speech: false, ..later.frames[0] });
        self.samples.resize(self.frames.len() * FRAME, 0.0);
        self.frames.extend(&later.frames[overlap..]);
        self.samples.extend(&later.samples[overlap * FRAME..]);
        Self::new(self.channel, self.start, &self.samples, &self.frames).unwrap_or(self)
    }

    /// The part within `range`, to the nearest frames. `None` if it has no speech.
    pub fn part(&self, range: Range<usize>) -> Option<Self> {
        let frames = self.frames_in(&range);
        let end = if range.end >= self.range().end { self.samples.len() } else { frames.end * FRAME };
        let first = frames.start * FRAME;
        Self::new(self.channel, self.start + first, &self.samples[first..end], &self.frames[frames])
    }
}

/// The samples less their mean, if that has more of their energy than the sound does. Whisper would scale to it.
fn without_offset(samples: &[f32]) -> Vec<f32> {
    let mean_of =
        |value: fn(f64) -> f64| samples.iter().map(|&sample| value(sample.into())).sum::<f64>() / samples.len() as f64;
    let mean = mean_of(|sample| sample);
    let offset = if 2.0 * mean * mean > mean_of(|sample| sample * sample) { mean as f32 } else { 0.0 };
    samples.iter().map(|sample| sample - offset).collect()
}
