//! Tells speech from silence and steady noise, a frame at a time.

use std::collections::VecDeque;

/// 16 ms.
pub const FRAME: usize = 256;
/// The noise floor and the peak are those of the last 2 s.
const HISTORY: usize = 125;
/// Energy is averaged over 64 ms, which evens out the beat of mains hum.
const SMOOTHING: usize = 4;
/// Speech stands at least 5 dB over the floor. Hiss and hum never do, however loud they are.
const OVER_FLOOR: f32 = 3.2;
/// About one step of 16-bit audio.
const INAUDIBLE: f32 = 2e-9;
/// The network judges audio at this level, so that a quiet speaker is heard like any other.
const LEVEL: f32 = 0.1;
const MAX_GAIN: f32 = 100.0;
const THRESHOLD: f32 = 0.5;

pub struct Voice {
    network: Box<earshot::Detector>,
    recent: VecDeque<f32>,
    history: VecDeque<f32>,
    previous: f32,
}

impl Voice {
    pub fn new() -> Self {
        Self {
            network: earshot::Detector::default_boxed(),
            recent: VecDeque::new(),
            history: VecDeque::new(),
            previous: 0.0,
        }
    }

    /// Whether the frame sounds like speech, and its energy.
    pub fn judge(&mut self, frame: &[f32]) -> (bool, f32) {
        // Pre-emphasis keeps rumble and any constant offset out of the energy.
        let emphasised = frame.iter().map(|&sample| sample - 0.97 * std::mem::replace(&mut self.previous, sample));
        remember(&mut self.recent, emphasised.map(|sample| sample * sample).sum::<f32>() / FRAME as f32, SMOOTHING);
        let energy = self.recent.iter().sum::<f32>() / self.recent.len() as f32;
        remember(&mut self.history, energy, HISTORY);
        let (floor, peak) = self.history.iter().fold((energy, energy), |(low, high), &e| (low.min(e), high.max(e)));
        if peak < INAUDIBLE {
            return (false, energy);
        }
        let gain = (LEVEL / 3.0 / peak.sqrt()).clamp(1.0, MAX_GAIN);
        let levelled: [f32; FRAME] = std::array::from_fn(|i| (frame[i] * gain).clamp(-1.0, 1.0));
        let score = self.network.predict_f32(&levelled);
        (score > THRESHOLD && energy > (OVER_FLOOR * floor).max(INAUDIBLE), energy)
    }
}

fn remember(values: &mut VecDeque<f32>, value: f32, most: usize) {
    if values.len() == most {
        values.pop_front();
    }
    values.push_back(value);
}
