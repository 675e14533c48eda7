//! Any rate to 16 kHz, with no delay and the same result however the input is cut.

use super::{AudioError, Channels, Chunk, MAX_SEPARATE_CHANNELS, Mixing, mixer::Mixer};
use crate::SAMPLE_RATE;
use rubato::{Fft, FixedSync, Resampler as _, audioadapter_buffers::direct::InterleavedSlice};

pub(super) struct Resampler {
    mixing: Mixing,
    mixer: Mixer,
    rate: u32,
    /// One conversion for each channel, or none if the input is already at 16 kHz.
    conversions: Vec<Conversion>,
}

struct Conversion {
    rate: u32,
    fft: Fft<f32>,
    waiting: Vec<f32>,
    taken: usize,
    given: usize,
    /// The output samples still to drop, because they are only the filter's delay.
    delay: usize,
}

pub(super) fn output_channels(chunk: &Chunk, mixing: Mixing) -> Result<usize, AudioError> {
    match mixing {
        Mixing::Mono => Ok(1),
        Mixing::Separate if chunk.channels <= MAX_SEPARATE_CHANNELS => Ok(chunk.channels),
        Mixing::Separate => Err(AudioError::SeparateChannels(chunk.channels)),
    }
}

impl Resampler {
    pub fn new(mixing: Mixing) -> Self {
        Self { mixing, mixer: Mixer::default(), rate: 0, conversions: Vec::new() }
    }

    pub fn push(&mut self, mut chunk: Chunk) -> Result<Channels, AudioError> {
        self.mixer.level(&mut chunk);
        let count = output_channels(&chunk, self.mixing)?;
        let mut output =
            if (self.rate, self.conversions.len()) == (chunk.rate, count) { Vec::new() } else { self.flush()? };
        let flushed = output.first().map_or(0, Vec::len);
        output.resize(count, vec![0.0; flushed]);
        self.rate = chunk.rate;
        if self.conversions.is_empty() && chunk.rate as usize != SAMPLE_RATE {
            self.conversions = (0..count).map(|_| Conversion::new(chunk.rate)).collect::<Result<_, _>>()?;
        }
        for (channel, output) in output.iter_mut().enumerate() {
            let samples = chunk.samples.chunks_exact(chunk.channels).map(|frame| match self.mixing {
                Mixing::Mono => self.mixer.mix(frame),
                Mixing::Separate => frame[channel],
            });
            match self.conversions.get_mut(channel) {
                Some(conversion) => {
                    conversion.taken += samples.len();
                    conversion.waiting.extend(samples);
                    conversion.run(output)?;
                }
                None => output.extend(samples),
            }
        }
        Ok(output)
    }

    /// The samples that the filters still hold.
    pub fn flush(&mut self) -> Result<Channels, AudioError> {
        self.conversions.drain(..).map(Conversion::finish).collect()
    }
}

impl Conversion {
    fn new(rate: u32) -> Result<Self, AudioError> {
        let fft = Fft::new(rate as usize, SAMPLE_RATE, rate as usize / 25, 1, FixedSync::Both);
        let fft = fft.map_err(|_| AudioError::Rate(rate))?;
        Ok(Self { rate, delay: fft.output_delay(), fft, waiting: Vec::new(), taken: 0, given: 0 })
    }

    fn finish(mut self) -> Result<Vec<f32>, AudioError> {
        let owed = (self.taken * SAMPLE_RATE / self.rate as usize).saturating_sub(self.given);
        let mut output = Vec::new();
        while output.len() < owed {
            self.waiting.resize(self.fft.input_frames_next(), 0.0);
            self.run(&mut output)?;
        }
        output.truncate(owed);
        Ok(output)
    }

    fn run(&mut self, output: &mut Vec<f32>) -> Result<(), AudioError> {
        let inputs = self.fft.input_frames_next();
        let outputs = self.fft.output_frames_next();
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
