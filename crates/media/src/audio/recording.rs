//! A whole recording, held as its bytes.

use super::{AudioError, AudioFormat, Chunk, container::Container, headers, pcm::PcmReader, resample::Resampler};
use bytes::Bytes;
use std::io::Cursor;
use symphonia::core::io::ReadOnlySource;

pub struct Recording {
    reader: Option<Reader>,
    resampler: Resampler,
}

enum Reader {
    Pcm(PcmReader),
    File(Box<Container>),
}

impl Recording {
    /// Decodes it once and keeps nothing, so that one which is unreadable or too long costs no model any time.
    pub fn open(bytes: Bytes, format: AudioFormat, max_seconds: u64) -> Result<Self, AudioError> {
        if bytes.is_empty() {
            return Err(AudioError::Empty);
        }
        let mut bytes = bytes;
        if matches!(format, AudioFormat::File) && bytes.starts_with(b"RIFF") {
            let mut mended = Vec::from(bytes);
            headers::mend_wav(&mut mended).ok_or(AudioError::Damaged("the WAV file has no data chunk"))?;
            bytes = mended.into();
        }
        let (mut trial, mut seconds) = (Reader::open(bytes.clone(), format)?, 0.0);
        while let Some(chunk) = trial.read()? {
            seconds += chunk.samples.len() as f64 / f64::from(chunk.rate);
            if seconds > max_seconds as f64 + 1e-3 {
                return Err(AudioError::TooLong { got: seconds as u64, limit: max_seconds });
            }
        }
        Ok(Self { reader: Some(Reader::open(bytes, format)?), resampler: Resampler::default() })
    }

    /// The next samples, or `None` at the end.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>, AudioError> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        match reader.read()? {
            Some(chunk) => self.resampler.push(chunk).map(Some),
            None => {
                self.reader = None;
                self.resampler.flush().map(Some)
            }
        }
    }

    pub fn read_all(mut self) -> Result<Vec<f32>, AudioError> {
        let mut all = Vec::new();
        while let Some(samples) = self.read()? {
            all.extend(samples);
        }
        Ok(all)
    }
}

impl Reader {
    fn open(bytes: Bytes, format: AudioFormat) -> Result<Self, AudioError> {
        if let AudioFormat::Pcm(pcm) = format {
            let mut reader = PcmReader::new(pcm)?;
            reader.feed(bytes);
            return Ok(Self::Pcm(reader));
        }
        // Seeking is offered only where it is needed: with it, the demuxer loses the end of a cut-off file.
        let container = match headers::has_index_last(&bytes) {
            Some(true) => Container::open(Cursor::new(bytes)).map_err(|error| match error {
                AudioError::UnknownFormat => AudioError::Damaged("the MP4 file ends before its index"),
                other => other,
            }),
            _ => Container::open(ReadOnlySource::new(Cursor::new(bytes))),
        };
        Ok(Self::File(Box::new(container?)))
    }

    fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        match self {
            Self::Pcm(reader) => reader.read(),
            Self::File(container) => container.read(),
        }
    }
}
