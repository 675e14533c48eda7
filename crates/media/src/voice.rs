//! Voice activity detection (VAD): tells speech from silence and steady noise, a frame at a time.

use crate::SAMPLE_RATE;
use std::{collections::VecDeque, ops::Range};

/// The samples in one VAD frame, which lasts 16 ms.
pub const FRAME: usize = 256;
/// The noise floor and the peak are those of the last 2 s.
const HISTORY: usize = 125;
/// Energy is averaged over 64 ms, which evens out the beat of mains hum.
const SMOOTHING: usize = 4;
/// Speech stands at least 5 dB over the floor. Hiss and hum never do, however loud they are.
const OVER_FLOOR: f32 = 3.2;
/// Energy below this is silence. It is about one step of 16-bit audio.
const INAUDIBLE: f32 = 2e-9;
/// Audio is amplified towards this level for the VAD's network, so that a quiet speaker is detected like any other.
const LEVEL: f32 = 0.1;
const MAX_GAIN: f32 = 100.0;
const THRESHOLD: f32 = 0.5;

pub const fn frames(milliseconds: usize) -> usize {
    milliseconds * SAMPLE_RATE / 1000 / FRAME
}

/// A frame's energy in two bands. Consonants stand out of a low noise, and vowels out of a hiss.
#[derive(Clone, Copy)]
pub struct Energy {
    pub high: f32,
    pub low: f32,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub is_speech: bool,
    /// The speech score from the VAD's network alone, from 0 to 1.
    pub score: f32,
    pub energy: Energy,
    /// Of the whole band, in dB under full scale.
    pub level_db: f32,
}

/// Which of the frames, whose first begins at the sample `start`, lie within these samples.
pub fn within(frames: &[Frame], start: usize, samples: &Range<usize>) -> Range<usize> {
    let index = |position: usize| (position.saturating_sub(start) / FRAME).min(frames.len());
    index(samples.start)..index(samples.end.max(samples.start))
}

/// The samples in the frames that are speech.
pub fn voiced(frames: &[Frame]) -> usize {
    frames.iter().filter(|frame| frame.is_speech).count() * FRAME
}

/// The middle of the `width` frames in a row that have the least energy.
pub fn quietest(frames: &[Frame], width: usize) -> Option<usize> {
    let energies = frames.windows(width).map(|frames| frames.iter().map(|frame| frame.energy.high).sum::<f32>());
    energies.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).map(|(first, _)| first + width / 2)
}

#[derive(Default)]
struct Band {
    recent: VecDeque<f32>,
    history: VecDeque<f32>,
}

impl Band {
    /// The frame's smoothed energy, and whether it stands over the floor.
    fn measure(&mut self, samples: impl Iterator<Item = f32>) -> (f32, bool) {
        remember(&mut self.recent, samples.map(|sample| sample * sample).sum::<f32>() / FRAME as f32, SMOOTHING);
        let energy = self.recent.iter().sum::<f32>() / self.recent.len() as f32;
        remember(&mut self.history, energy, HISTORY);
        let floor = self.history.iter().copied().fold(energy, f32::min);
        (energy, energy > (OVER_FLOOR * floor).max(INAUDIBLE))
    }
}

/// A constant that a cheap sound card adds to every sample. It can be far larger than a quiet voice.
#[derive(Default)]
struct Offset(VecDeque<f32>);

impl Offset {
    /// The offset is the median of the frames' means over half a second, which a pop or a voice hardly moves.
    fn remove(&mut self, frame: &[f32]) -> [f32; FRAME] {
        const FRAMES: usize = 31;
        remember(&mut self.0, frame.iter().sum::<f32>() / FRAME as f32, FRAMES);
        let mut means = Vec::from(self.0.clone());
        means.sort_by(f32::total_cmp);
        // Means that scatter around zero are the sound's own.
        let is_constant = means[0] * means[means.len() - 1] > 0.0;
        let offset = if is_constant { means[means.len() / 2] } else { 0.0 };
        std::array::from_fn(|i| frame[i] - offset)
    }
}

pub struct Vad {
    network: Box<earshot::Detector>,
    high: Band,
    low: Band,
    whole: Band,
    offset: Offset,
    previous: f32,
    filtered: [f32; 2],
}

impl Vad {
    pub fn new() -> Self {
        let network = earshot::Detector::default_boxed();
        Self {
            network,
            high: Band::default(),
            low: Band::default(),
            whole: Band::default(),
            offset: Offset::default(),
            previous: 0.0,
            filtered: [0.0; 2],
        }
    }

    pub fn judge(&mut self, frame: &[f32]) -> Frame {
        let frame = self.offset.remove(frame);
        // Pre-emphasis keeps rumble out of the energy.
        let emphasised: [f32; FRAME] =
            std::array::from_fn(|i| frame[i] - 0.97 * std::mem::replace(&mut self.previous, frame[i]));
        let (high, high_stands_out) = self.high.measure(emphasised.into_iter());
        // Two poles at about 500 Hz leave the band of the vowels.
        let (low, low_stands_out) = self.low.measure(emphasised.into_iter().map(|sample| {
            let first = 0.82 * self.filtered[0] + sample;
            self.filtered = [first, 0.82 * self.filtered[1] + 0.18 * first];
            self.filtered[1]
        }));
        let energy = Energy { high, low };
        let level_db = 10.0 * self.whole.measure(frame.into_iter()).0.max(f32::MIN_POSITIVE).log10();
        let peak = self.high.history.iter().copied().fold(0.0, f32::max);
        if peak < INAUDIBLE {
            return Frame { is_speech: false, score: 0.0, energy, level_db };
        }
        let gain = (LEVEL / 3.0 / peak.sqrt()).clamp(1.0, MAX_GAIN);
        let levelled: [f32; FRAME] = std::array::from_fn(|i| (frame[i] * gain).clamp(-1.0, 1.0));
        let score = self.network.predict_f32(&levelled);
        Frame { is_speech: score > THRESHOLD && (high_stands_out || low_stands_out), score, energy, level_db }
    }
}

fn remember(values: &mut VecDeque<f32>, value: f32, most: usize) {
    if values.len() == most {
        values.pop_front();
    }
    values.push_back(value);
}
