//! Raw samples, in pieces that may be cut anywhere.

use super::{AudioError, Chunk, check_layout, headers};
use bytes::Bytes;

const CHUNK_FRAMES: usize = 8192;

#[derive(Clone, Copy)]
pub enum SampleType {
    S16Le,
    F32Le,
    /// G.711 µ-law.
    MuLaw,
    /// G.711 A-law.
    ALaw,
}

impl SampleType {
    fn bytes(self) -> usize {
        match self {
            Self::S16Le => 2,
            Self::F32Le => 4,
            Self::MuLaw | Self::ALaw => 1,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Pcm {
    pub sample: SampleType,
    pub rate: u32,
    pub channels: usize,
}

pub(super) struct PcmReader {
    format: Pcm,
    unread: Bytes,
    pub bytes_read: u64,
}

impl PcmReader {
    pub fn new(format: Pcm) -> Result<Self, AudioError> {
        check_layout(format.channels, format.rate)?;
        Ok(Self { format, unread: Bytes::new(), bytes_read: 0 })
    }

    pub fn feed(&mut self, piece: Bytes) {
        self.unread = if self.unread.is_empty() { piece } else { [&self.unread[..], &piece].concat().into() };
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        let Pcm { sample, rate, channels } = self.format;
        let is_a_file = headers::is_webm(&self.unread) || headers::is_mp4(&self.unread);
        if self.bytes_read == 0 && (is_a_file || [b"OggS", b"fLaC"].iter().any(|name| self.unread.starts_with(*name))) {
            return Err(AudioError::NotPcm);
        }
        let frame = channels * sample.bytes();
        let bytes = self.unread.split_to((self.unread.len() / frame).min(CHUNK_FRAMES) * frame);
        self.bytes_read += bytes.len() as u64;
        let samples: Vec<_> = match sample {
            SampleType::S16Le => {
                bytes.as_chunks().0.iter().map(|&b| f32::from(i16::from_le_bytes(b)) / 32768.0).collect()
            }
            SampleType::F32Le => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
            SampleType::MuLaw => bytes.iter().map(|&code| f32::from(expand_mu_law(code)) / 32768.0).collect(),
            SampleType::ALaw => bytes.iter().map(|&code| f32::from(expand_a_law(code)) / 32768.0).collect(),
        };
        (!samples.is_empty()).then(|| Chunk::new(samples, channels, rate)).transpose()
    }
}

/// A code is a sign, 3 bits of exponent and 4 of mantissa, all inverted.
fn expand_mu_law(code: u8) -> i16 {
    const BIAS: i16 = 0x84;
    let code = !code;
    let exponent = (code >> 4) & 7;
    let mantissa = i16::from(code & 0x0f);
    let magnitude = (((mantissa << 3) + BIAS) << exponent) - BIAS;
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// A code is a sign, 3 bits of exponent and 4 of mantissa, with every other bit inverted.
fn expand_a_law(code: u8) -> i16 {
    let code = code ^ 0x55;
    let exponent = (code >> 4) & 7;
    let mantissa = i16::from(code & 0x0f);
    let magnitude = match exponent {
        0 => (mantissa << 4) + 8,
        _ => ((mantissa << 4) + 0x108) << (exponent - 1),
    };
    if code & 0x80 == 0 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g711_codes_expand_to_the_samples_that_ffmpeg_gives() {
        let codes = [0x00, 0x11, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77, 0x88, 0xaa, 0xd5, 0xff];
        assert_eq!(
            codes.map(expand_mu_law),
            [-32124, -15484, -7420, -3516, -1628, -716, -276, -64, 23932, 5372, 716, 0]
        );
        assert_eq!(codes.map(expand_a_law), [-5504, -2624, -24064, -11520, -280, -8, -1248, -592, 7552, 32256, 8, 848]);
    }
}
