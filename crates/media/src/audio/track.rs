//! One audio track of a recording, through all of its files.

use super::{
    AudioError, AudioFormat, Channels, Chunk, Mixing,
    container::Container,
    pcm::PcmReader,
    resample::{self, Resampler},
    unread::Unread,
};
use bytes::Bytes;
use std::collections::VecDeque;

pub(super) struct Track {
    /// `None` once the track has been read to its end.
    reader: Option<Reader>,
    mixing: Mixing,
    resampler: Resampler,
}

impl Track {
    pub fn open(
        files: VecDeque<Bytes>,
        format: AudioFormat,
        number: usize,
        mixing: Mixing,
        unread: &Unread,
    ) -> Result<Self, AudioError> {
        let reader = Some(Reader::open(files, format, number, unread.clone())?);
        Ok(Self { reader, mixing, resampler: Resampler::new(mixing) })
    }

    /// Decodes the whole track, and discards the samples.
    pub fn validate(mut self, max_seconds: u64, is_cancelled: impl Fn() -> bool) -> Result<(), AudioError> {
        let mut seconds = 0.0;
        while let Some(chunk) = self.reader.as_mut().map_or(Ok(None), Reader::read)? {
            if is_cancelled() {
                return Err(AudioError::Cancelled);
            }
            resample::output_channels(&chunk, self.mixing)?;
            seconds += chunk.seconds();
            if seconds > max_seconds as f64 + 1e-3 {
                return Err(AudioError::TooLong { got: seconds as u64, limit: max_seconds });
            }
        }
        Ok(())
    }

    /// The next samples, or `None` at the end.
    pub fn read(&mut self) -> Result<Option<Channels>, AudioError> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        match reader.read()? {
            Some(chunk) => self.resampler.push(chunk).map(Some),
            None => {
                self.reader = None;
                self.resampler.flush().map(Some)
            }
        }
    }
}

enum Reader {
    Pcm(PcmReader),
    Files(Files),
}

struct Files {
    current: Option<Box<Container>>,
    later: VecDeque<Bytes>,
    /// Which of each file's audio tracks is read.
    number: usize,
    has_audio: bool,
    /// The earliest error. An unreadable file is skipped, so this is reported only if no file has audio.
    first_failure: Option<AudioError>,
    unread: Unread,
}

impl Reader {
    fn open(files: VecDeque<Bytes>, format: AudioFormat, number: usize, unread: Unread) -> Result<Self, AudioError> {
        let AudioFormat::Pcm(pcm) = format else {
            return Ok(Self::Files(Files {
                current: None,
                later: files,
                number,
                has_audio: false,
                first_failure: None,
                unread,
            }));
        };
        let mut reader = PcmReader::new(pcm)?;
        files.into_iter().for_each(|bytes| reader.feed(bytes));
        Ok(Self::Pcm(reader))
    }

    fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        match self {
            Self::Pcm(reader) => reader.read(),
            Self::Files(files) => files.read(),
        }
    }
}

impl Files {
    fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        loop {
            let mut bytes = 0;
            let read = match &mut self.current {
                Some(container) => container.read(),
                None => {
                    let Some(file) = self.later.pop_front() else {
                        return self.first_failure.take().filter(|_| !self.has_audio).map_or(Ok(None), Err);
                    };
                    bytes = file.len();
                    Container::open_file(file, self.number, &self.unread)
                        .and_then(|container| self.current.insert(container.into()).read())
                }
            };
            match read {
                Ok(Some(chunk)) => {
                    self.has_audio = true;
                    return Ok(Some(chunk));
                }
                // Leftover bytes count as lost audio only in WebM, whose tags the repair has dropped. Other formats may
                // have tags after their audio.
                Ok(None) => {
                    let webm = self.current.take().filter(|container| container.is_webm());
                    self.unread.add_bytes(webm.map_or(0, |container| container.skip_rest()));
                }
                Err(failure @ (AudioError::Damaged(_) | AudioError::UnknownFormat)) => {
                    self.unread.add_bytes(bytes + self.current.take().map_or(0, |container| container.skip_rest()));
                    self.first_failure.get_or_insert(failure);
                }
                // A later file need not have every track of the first.
                Err(AudioError::NoTrack) if self.number > 0 => {}
                Err(error) => return Err(error),
            }
            self.current = None;
        }
    }
}
