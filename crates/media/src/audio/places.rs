//! Where a live file's samples lie in its bytes, so that a stream can be sent again from near one of them.

use crate::SAMPLE_RATE;
use bytes::Bytes;
use std::collections::VecDeque;

/// A file whose header is longer is sent again from its start.
pub const MAX_HEADER_BYTES: usize = 16 << 10;

/// A byte from which a file can be read again, after its header.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    /// Among all of the stream's bytes.
    pub offset: u64,
    /// The file's samples before it.
    pub samples: usize,
    pub header: Bytes,
}

#[derive(Clone, Debug, Default)]
pub struct FilePlace {
    /// The stream's bytes before the file. 0 for PCM.
    pub file_offset: u64,
    /// The file's samples before this place.
    pub samples: usize,
    /// The last cut that is no later.
    pub cut: Cut,
}

#[derive(Default)]
pub(super) struct Places {
    /// The start of the samples that were given last.
    pub latest: FilePlace,
    given_samples: usize,
    decoded_s: f64,
    first_bytes: Vec<u8>,
    /// Cuts that have been decoded, and that the resampler has not reached.
    ahead: VecDeque<Cut>,
}

impl Places {
    pub fn of_file_at(file_offset: u64) -> Self {
        let cut = Cut { offset: file_offset, ..Cut::default() };
        Self { latest: FilePlace { file_offset, samples: 0, cut }, ..Self::default() }
    }

    pub fn note_bytes(&mut self, bytes: &[u8]) {
        self.first_bytes.extend(bytes.iter().take(MAX_HEADER_BYTES - self.first_bytes.len()));
    }

    /// Notes the next chunk. `cut` is the length of the file's header, and the last offset in the file from which the
    /// chunk could be read again.
    pub fn note_chunk(&mut self, seconds: f64, cut: Option<[u64; 2]>) {
        if let Some([header_bytes, offset]) = cut
            && let Some(header) = self.first_bytes.get(..header_bytes as usize)
            && let offset = self.latest.file_offset + offset
            && offset > self.ahead.back().unwrap_or(&self.latest.cut).offset
        {
            let samples = (self.decoded_s * SAMPLE_RATE as f64).round() as usize;
            self.ahead.push_back(Cut { offset, samples, header: Bytes::copy_from_slice(header) });
        }
        self.decoded_s += seconds;
    }

    pub fn note_samples(&mut self, count: usize) {
        self.latest.samples = self.given_samples;
        self.given_samples += count;
        while let Some(cut) = self.ahead.pop_front_if(|cut| cut.samples <= self.latest.samples) {
            self.latest.cut = cut;
        }
    }
}
