//! Brings samples to their usual range, and channels to one.

use super::Chunk;

/// Lossy codecs overshoot a little. Far larger values would overflow the spectrum.
const LOUDEST: f32 = 4.0;
/// A channel is another's negative if their correlation is below this, over at least `LEAST_FRAMES` of sound.
const OPPOSED: f64 = -0.9;
const LEAST_FRAMES: usize = 256;

#[derive(Default)]
pub(super) struct Mixer {
    /// What floats are divided by, once they have shown that they count as integers do, to 32,768 or beyond.
    full_scale: Option<f32>,
    /// For each channel, its sum of squares and its sum of products with the first.
    sums: Vec<[f64; 2]>,
    frames_of_sound: usize,
}

impl Mixer {
    pub fn level(&mut self, chunk: &mut Chunk) {
        let too_loud = chunk.samples.iter().filter(|sample| sample.abs() > LOUDEST).count();
        // A few such samples are a glitch, which must not turn the rest of the recording down.
        if 4 * too_loud > chunk.samples.len() {
            let peak = chunk.samples.iter().fold(0.0, |peak, sample| sample.abs().max(peak));
            self.full_scale = Some(peak.max(self.full_scale.unwrap_or(0.0)));
        }
        if let Some(full_scale) = &mut self.full_scale {
            for sample in &mut chunk.samples {
                *full_scale = full_scale.max(sample.abs());
                *sample /= *full_scale;
            }
        }
        chunk.samples.iter_mut().for_each(|sample| *sample = sample.clamp(-LOUDEST, LOUDEST));
    }

    /// The channels' mean. One that is the first's negative, as a miswired cable makes it, is turned over first.
    pub fn mix(&mut self, frame: &[f32]) -> f32 {
        if let [only] = frame {
            return *only;
        }
        self.sums.resize(frame.len(), [0.0; 2]);
        self.frames_of_sound += usize::from(frame[0] != 0.0);
        for (sums, &sample) in self.sums.iter_mut().zip(frame) {
            sums[0] += f64::from(sample * sample);
            sums[1] += f64::from(sample * frame[0]);
        }
        let is_opposed = |&[squares, products]: &[f64; 2]| {
            products < 0.0
                && self.frames_of_sound >= LEAST_FRAMES
                && products < OPPOSED * (squares * self.sums[0][0]).sqrt()
        };
        let aligned =
            frame.iter().zip(&self.sums).map(|(&sample, sums)| if is_opposed(sums) { -sample } else { sample });
        aligned.sum::<f32>() / frame.len() as f32
    }
}
