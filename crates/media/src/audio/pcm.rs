//! Raw samples, in pieces that may be cut anywhere.

use super::{AudioError, Chunk, check_layout};
use bytes::Bytes;

const CHUNK_FRAMES: usize = 8192;

#[derive(Clone, Copy)]
pub enum SampleType {
    S16Le,
    F32Le,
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
}

impl PcmReader {
    pub fn new(format: Pcm) -> Result<Self, AudioError> {
        check_layout(format.channels, format.rate)?;
        Ok(Self { format, unread: Bytes::new() })
    }

    pub fn feed(&mut self, piece: Bytes) {
        self.unread = if self.unread.is_empty() { piece } else { [&self.unread[..], &piece].concat().into() };
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        let Pcm { sample, rate, channels } = self.format;
        let frame = channels * if matches!(sample, SampleType::S16Le) { 2 } else { 4 };
        let bytes = self.unread.split_to((self.unread.len() / frame).min(CHUNK_FRAMES) * frame);
        let samples: Vec<_> = match sample {
            SampleType::S16Le => {
                bytes.as_chunks().0.iter().map(|&b| f32::from(i16::from_le_bytes(b)) / 32768.0).collect()
            }
            SampleType::F32Le => bytes.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect(),
        };
        (!samples.is_empty()).then(|| Chunk::new(samples, channels, rate)).transpose()
    }
}
