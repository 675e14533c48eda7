//! Segments each channel of a stream by itself, on one clock.

use crate::{Channels, Segment, Segmenter, crosstalk::Crosstalk, dropouts::Dropouts, segmenter::JOINED, voice::FRAME};
use std::ops::Range;

/// Once others have spoken for this many frames of a channel's pause, its turn is over. A shorter word, such as "네", does
/// not take the turn.
const TURN: usize = 20;

pub struct Segmenters {
    channels: Vec<Segmenter>,
    joined: usize,
    crosstalk: Crosstalk,
    dropouts: Dropouts,
    /// With several channels, the samples of each that do not fill a frame yet.
    waiting: Channels,
    /// For each channel, the frames in which another has spoken since it last did.
    interruptions: Vec<usize>,
}

impl Default for Segmenters {
    fn default() -> Self {
        Self::new(0, None)
    }
}

impl Segmenters {
    /// The first sample gets the position `start`. `joined` overrides how many samples of phrases are kept together.
    pub fn new(start: usize, joined: Option<usize>) -> Self {
        let joined = joined.map_or(JOINED, |samples| samples / FRAME);
        Self {
            channels: vec![Segmenter::new(0, start, joined)],
            joined,
            crosstalk: Crosstalk::default(),
            dropouts: Dropouts::default(),
            waiting: vec![Vec::new()],
            interruptions: vec![0],
        }
    }

    pub fn channels(&self) -> &[Segmenter] {
        &self.channels
    }

    pub fn channel_mut(&mut self, channel: usize) -> &mut Segmenter {
        &mut self.channels[channel]
    }

    /// A channel may appear at any time, as when a stereo file follows a mono one. One that is missing is silent.
    pub fn push(&mut self, channels: &[&[f32]]) -> Vec<Segment> {
        let position = self.channels[0].position();
        self.channels.extend(
            (self.channels.len()..channels.len()).map(|channel| Segmenter::new(channel, position, self.joined)),
        );
        let count = self.channels.len();
        let first = channels.first().copied().unwrap_or_default();
        self.dropouts.push(self.position(), first);
        if count == 1 {
            return self.channels[0].push(first);
        }
        let held = self.waiting[0].len();
        self.interruptions.resize(count, 0);
        self.waiting.resize(count, vec![0.0; held]);
        for (channel, waiting) in self.waiting.iter_mut().enumerate() {
            waiting.extend(channels.get(channel).copied().unwrap_or_default());
            waiting.resize(held + first.len(), 0.0);
        }
        let whole = (held + first.len()) / FRAME;
        let mut settled = Vec::new();
        for index in 0..whole {
            let frames = self.waiting.iter().map(|waiting| waiting.as_chunks().0[index]).collect();
            settled.extend(self.push_frames(frames));
        }
        self.waiting.iter_mut().for_each(|waiting| drop(waiting.drain(..whole * FRAME)));
        settled
    }

    /// A turn is settled once another channel takes over, so that segments sort into the order in which they were spoken.
    fn push_frames(&mut self, mut frames: Vec<[f32; FRAME]>) -> Vec<Segment> {
        self.crosstalk.suppress(&mut frames);
        let pushed = self.channels.iter_mut().zip(&frames).flat_map(|(channel, frame)| channel.push(frame));
        let mut settled: Vec<_> = pushed.collect();
        let anyone_speaks = self.channels.iter().any(Segmenter::is_speaking);
        for (channel, interruption) in self.channels.iter_mut().zip(&mut self.interruptions) {
            *interruption = if channel.is_speaking() { 0 } else { *interruption + usize::from(anyone_speaks) };
            if *interruption == TURN {
                settled.extend(channel.end_turn());
            }
        }
        settled
    }

    /// Gives each channel its waiting samples, and then settles it.
    fn settle_all(&mut self, settle: fn(&mut Segmenter) -> Option<Segment>) -> Vec<Segment> {
        let mut settled = Vec::new();
        for (channel, waiting) in self.channels.iter_mut().zip(&mut self.waiting) {
            settled.extend(channel.push(&std::mem::take(waiting)));
            settled.extend(settle(channel));
        }
        settled
    }

    pub fn push_all(&mut self, channels: &Channels) -> Vec<Segment> {
        self.push(&channels.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    pub fn finish(&mut self) -> Vec<Segment> {
        self.settle_all(Segmenter::finish)
    }

    /// Like [`Self::finish`], but a pause after the speech stays, as the lead of what follows.
    pub fn finish_before_the_pause(&mut self) -> Vec<Segment> {
        self.settle_all(Segmenter::finish_before_the_pause)
    }

    pub fn cut(&mut self) -> Vec<Segment> {
        self.settle_all(Segmenter::cut)
    }

    /// The first channel's stretches of digital silence that have ended since the last call.
    pub fn take_dropouts(&mut self) -> Vec<Range<usize>> {
        self.dropouts.take()
    }

    pub fn position(&self) -> usize {
        self.channels[0].position() + self.waiting[0].len()
    }

    /// Samples since the last speech in any channel.
    pub fn silence(&self) -> Option<usize> {
        self.channels.iter().filter_map(Segmenter::silence).min()
    }
}
