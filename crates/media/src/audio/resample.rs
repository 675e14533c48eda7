//! Any rate to 16 kHz, with no delay and the same result however the input is cut.

use super::{AudioError, Chunk};
use crate::SAMPLE_RATE;
use rubato::{Fft, FixedSync, Resampler as _, audioadapter_buffers::direct::InterleavedSlice};

#[derive(Default)]
pub(super) struct Resampler(Option<Conversion>);

struct Conversion {
    rate: u32,
    fft: Fft<f32>,
    waiting: Vec<f32>,
    taken: usize,
    given: usize,
    /// Output that is only the filter's delay.
    delay: usize,
}

impl Resampler {
    pub fn push(&mut self, chunk: Chunk) -> Result<Vec<f32>, AudioError> {
        let same_rate = self.0.as_ref().is_none_or(|conversion| conversion.rate == chunk.rate);
        let mut output = if same_rate { Vec::new() } else { self.flush()? };
        if chunk.rate as usize == SAMPLE_RATE {
            output.extend(chunk.samples);
            return Ok(output);
        }
        let conversion = match &mut self.0 {
            Some(conversion) => conversion,
            none => none.insert(Conversion::new(chunk.rate)?),
        };
        conversion.taken += chunk.samples.len();
        conversion.waiting.extend(chunk.samples);
        conversion.run(&mut output)?;
        Ok(output)
    }

    /// The samples that the filter still holds.
    pub fn flush(&mut self) -> Result<Vec<f32>, AudioError> {
        let mut output = Vec::new();
        if let Some(mut conversion) = self.0.take() {
            let owed = (conversion.taken * SAMPLE_RATE / conversion.rate as usize).saturating_sub(conversion.given);
            while output.len() < owed {
                conversion.waiting.resize(conversion.fft.input_frames_next(), 0.0);
                conversion.run(&mut output)?;
            }
            output.truncate(owed);
        }
        Ok(output)
    }
}

impl Conversion {
    fn new(rate: u32) -> Result<Self, AudioError> {
        let fft = Fft::new(rate as usize, SAMPLE_RATE, rate as usize / 25, 1, FixedSync::Both);
        let fft = fft.map_err(|_| AudioError::Rate(rate))?;
        Ok(Self { rate, delay: fft.output_delay(), fft, waiting: Vec::new(), taken: 0, given: 0 })
    }

    fn run(&mut self, output: &mut Vec<f32>) -> Result<(), AudioError> {
        let (inputs, outputs) = (self.fft.input_frames_next(), self.fft.output_frames_next());
        let mut block = vec![0.0; outputs];
        for input in self.waiting.chunks_exact(inputs) {
            let buffers = InterleavedSlice::new(input, 1, inputs)
                .ok()
                .zip(InterleavedSlice::new_mut(&mut block, 1, outputs).ok());
            let done =
                buffers.and_then(|(input, mut block)| self.fft.process_into_buffer(&input, &mut block, None).ok());
            done.ok_or(AudioError::Rate(self.rate))?;
            let skipped = self.delay.min(outputs);
            output.extend(&block[skipped..]);
            self.delay -= skipped;
            self.given += outputs - skipped;
        }
        self.waiting.drain(..self.waiting.len() / inputs * inputs);
        Ok(())
    }
}
