//! Silences a voice in the channels that it only leaks into.
//!
//! A leak is known by its loudness, which rises and falls with a louder channel's. That holds through a delay or a room,
//! where the waveforms differ. A channel is silenced only while it has no more sound than that leak explains, so a person
//! who talks over the other is kept.

use crate::voice::FRAME;
use std::collections::VecDeque;

/// Loudness is compared over about 0.4 s.
const WINDOW: usize = 24;
/// A leak may come this many frames late, or ring on for them.
const ECHO: usize = 8;
const CORRELATED: f32 = 0.9;
/// A frame with up to this many times the leak's expected energy is taken for the leak.
const MARGIN: f32 = 4.0;
/// A window whose peak is less than this many times its least energy holds no speech, and says nothing about leaks.
const SPEECH_CONTRAST: f32 = 30.0;
/// Evidence fades over about 5 s of speech.
const MEMORY: f32 = 0.997;

#[derive(Default)]
pub struct Crosstalk {
    /// Each channel's latest energies.
    energies: Vec<VecDeque<f32>>,
    /// `leaks[into][from]`
    leaks: Vec<Vec<Leak>>,
}

#[derive(Clone, Default)]
struct Leak {
    /// The windows in which the source was the louder channel, and those in which the other followed it.
    windows: f32,
    followed: f32,
    /// The energies of the source and of the other channel in the latter.
    sent: f32,
    received: f32,
}

impl Crosstalk {
    /// Takes one frame of each channel.
    pub fn suppress(&mut self, frames: &mut [[f32; FRAME]]) {
        let count = frames.len();
        if self.energies.len() != count {
            self.energies = vec![VecDeque::from([0.0; WINDOW]); count];
            self.leaks = vec![vec![Leak::default(); count]; count];
        }
        for (energies, frame) in self.energies.iter_mut().zip(&*frames) {
            energies.pop_front();
            // Differences leave rumble and any constant offset out.
            energies.push_back(frame.windows(2).map(|pair| (pair[1] - pair[0]).powi(2)).sum());
        }
        for (into, frame) in frames.iter_mut().enumerate() {
            let own = &self.energies[into];
            let mut expected = 0.0;
            for (from, source) in self.energies.iter().enumerate().filter(|(from, _)| *from != into) {
                let leak = &mut self.leaks[into][from];
                // Of two channels that are about as loud, the first is the source.
                leak.observe(source, own, if from < into { 0.5 } else { 2.0 });
                expected += leak.gain() * source.iter().rev().take(ECHO).copied().fold(0.0, f32::max);
            }
            if own[WINDOW - 1] < MARGIN * expected {
                frame.fill(0.0);
            }
        }
    }
}

impl Leak {
    /// The source counts as the louder if it has `least_ratio` times the other's energy.
    fn observe(&mut self, source: &VecDeque<f32>, other: &VecDeque<f32>, least_ratio: f32) {
        let [sent, received] = [source, other].map(|energies| energies.iter().sum::<f32>());
        let peak = source.iter().copied().fold(0.0, f32::max);
        let least = source.iter().copied().fold(peak, f32::min);
        if sent < least_ratio * received || peak <= SPEECH_CONTRAST * least {
            return;
        }
        let follows = f32::from(correlation(source, other) > CORRELATED);
        *self = Self {
            windows: MEMORY * self.windows + 1.0,
            followed: MEMORY * self.followed + follows,
            sent: MEMORY * self.sent + follows * sent,
            received: MEMORY * self.received + follows * received,
        };
    }

    /// The share of the source's energy that arrives. It is 0 unless the other channel follows most of the time.
    fn gain(&self) -> f32 {
        if 2.0 * self.followed > self.windows { self.received / self.sent } else { 0.0 }
    }
}

/// NaN if either is constant.
fn correlation(a: &VecDeque<f32>, b: &VecDeque<f32>) -> f32 {
    let centred = |values: &VecDeque<f32>| {
        let mean = values.iter().sum::<f32>() / WINDOW as f32;
        std::array::from_fn::<_, WINDOW, _>(|index| f64::from(values[index] - mean))
    };
    let [a, b] = [a, b].map(centred);
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    (dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()) as f32
}
