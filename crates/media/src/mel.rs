//! Whisper's log-mel spectrogram.

use crate::SAMPLE_RATE;
use realfft::{RealFftPlanner, RealToComplex};
use std::{f64::consts::PI, sync::Arc};

/// Samples from one frame to the next.
pub const FRAME_SAMPLES: usize = 160;
const WINDOW: usize = 400;
const FLOOR: f32 = -10.0;

pub struct LogMel {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// For each mel bin, the index of its first FFT bin and its weights from there.
    filters: Vec<(usize, Vec<f32>)>,
}

impl LogMel {
    pub fn new(bins: usize) -> Self {
        let edge = |index: usize| hertz(mel(SAMPLE_RATE as f64 / 2.0) * index as f64 / (bins + 1) as f64);
        let filter = |bin| {
            let low = edge(bin);
            let peak = edge(bin + 1);
            let high = edge(bin + 2);
            let weights = (0..=WINDOW / 2).map(|index| {
                let frequency = (index * SAMPLE_RATE) as f64 / WINDOW as f64;
                let height = ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak));
                (height * 2.0 / (high - low)) as f32
            });
            let first = weights.clone().take_while(|&weight| weight <= 0.0).count();
            (first, weights.skip(first).take_while(|&weight| weight > 0.0).collect())
        };
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(WINDOW),
            hann: (0..WINDOW).map(|i| (PI * i as f64 / WINDOW as f64).sin().powi(2) as f32).collect(),
            filters: (0..bins).map(filter).collect(),
        }
    }

    /// [frames, bins] for `samples` followed by silence.
    pub fn compute(&self, samples: &[f32], frames: usize) -> Vec<f32> {
        let mut values = vec![FLOOR; frames * self.filters.len()];
        let mut input = self.fft.make_input_vec();
        let mut spectrum = self.fft.make_output_vec();
        let mut scratch = self.fft.make_scratch_vec();
        let sounding = (samples.len() + WINDOW / 2).div_ceil(FRAME_SAMPLES);
        for (frame, values) in values.chunks_mut(self.filters.len()).take(sounding).enumerate() {
            for (i, (input, hann)) in input.iter_mut().zip(&self.hann).enumerate() {
                // The signal is mirrored at its start.
                *input = hann * samples.get((frame * FRAME_SAMPLES + i).abs_diff(WINDOW / 2)).unwrap_or(&0.0);
            }
            self.fft.process_with_scratch(&mut input, &mut spectrum, &mut scratch).expect("the plan made the buffers");
            for (value, (first, weights)) in values.iter_mut().zip(&self.filters) {
                let power: f32 = weights.iter().zip(&spectrum[*first..]).map(|(weight, z)| weight * z.norm_sqr()).sum();
                *value = power.log10().max(FLOOR);
            }
        }
        let lowest = values.iter().copied().fold(FLOOR, f32::max) - 8.0;
        values.iter_mut().for_each(|value| *value = (value.max(lowest) + 4.0) / 4.0);
        values
    }
}

/// Slaney's scale: linear up to 1 kHz, which is 15, and logarithmic above.
fn mel(hertz: f64) -> f64 {
    if hertz < 1000.0 { hertz * 0.015 } else { 15.0 + 27.0 * (hertz / 1000.0).log(6.4) }
}

fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel / 0.015 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) }
}
