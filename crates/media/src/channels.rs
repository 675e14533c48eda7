//! Segments each channel of a stream by itself, on one clock.

use crate::{Channels, Segment, Segmenter};

pub struct Segmenters(Vec<Segmenter>);

impl Default for Segmenters {
    fn default() -> Self {
        Self::starting_at(0)
    }
}

impl Segmenters {
    /// The first sample gets this position.
    pub fn starting_at(position: usize) -> Self {
        Self(vec![Segmenter::new(0, position)])
    }

    pub fn channels(&self) -> &[Segmenter] {
        &self.0
    }

    /// A channel may appear at any time, as when a stereo file follows a mono one. One that is missing is silent.
    pub fn push(&mut self, channels: &[&[f32]]) -> Vec<Segment> {
        let position = self.position();
        self.0.extend((self.0.len()..channels.len()).map(|channel| Segmenter::new(channel, position)));
        let silence =
            vec![0.0; if channels.len() < self.0.len() { channels.first().map_or(0, |first| first.len()) } else { 0 }];
        let samples = channels.iter().copied().chain(std::iter::repeat(&silence[..]));
        self.0.iter_mut().zip(samples).flat_map(|(segmenter, samples)| segmenter.push(samples)).collect()
    }

    pub fn push_all(&mut self, channels: &Channels) -> Vec<Segment> {
        self.push(&channels.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    pub fn finish(&mut self) -> Vec<Segment> {
        self.0.iter_mut().filter_map(Segmenter::finish).collect()
    }

    pub fn cut(&mut self) -> Vec<Segment> {
        self.0.iter_mut().filter_map(Segmenter::cut).collect()
    }

    pub fn position(&self) -> usize {
        self.0[0].position()
    }

    /// Samples since the last speech in any channel.
    pub fn silence(&self) -> Option<usize> {
        self.0.iter().filter_map(Segmenter::silence).min()
    }
}
