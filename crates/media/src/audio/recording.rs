//! A whole recording, held as its bytes. It may be several files end to end, as after a page's reload.

use super::{
    AudioError, AudioFormat, Channels, Chunk, Mixing,
    container::Container,
    headers::{self, Search},
    pcm::PcmReader,
    resample::{self, Resampler},
    unread::Unread,
};
use bytes::Bytes;
use std::{collections::VecDeque, io::Cursor};

pub struct Recording {
    /// `None` once the recording has been read to its end.
    reader: Option<Reader>,
    resampler: Resampler,
    unread_s: f32,
}

enum Reader {
    Pcm(PcmReader),
    Files(Files),
}

struct Files {
    current: Option<Box<Container>>,
    later: VecDeque<Bytes>,
    has_audio: bool,
    /// The earliest error. An unreadable file is skipped, so this is reported only if no file has audio.
    first_failure: Option<AudioError>,
    unread: Unread,
}

impl Recording {
    /// Validates the recording by decoding it once and discarding the samples, so that an unreadable or overlong one
    /// costs no model time.
    pub fn open(bytes: Bytes, format: AudioFormat, mixing: Mixing, max_seconds: u64) -> Result<Self, AudioError> {
        Self::open_unless(bytes, format, mixing, max_seconds, || false)
    }

    /// Opens a recording as [`Self::open`] does, but stops with an error as soon as `is_cancelled` returns true.
    pub fn open_unless(
        bytes: Bytes,
        format: AudioFormat,
        mixing: Mixing,
        max_seconds: u64,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Self, AudioError> {
        if bytes.is_empty() {
            return Err(AudioError::Empty);
        }
        let files = if matches!(format, AudioFormat::File) { split_files(bytes) } else { [bytes].into() };
        let unread = Unread::default();
        let mut trial = Reader::open(files.clone(), format, unread.clone())?;
        let mut seconds = 0.0;
        while let Some(chunk) = trial.read()? {
            if is_cancelled() {
                return Err(AudioError::Cancelled);
            }
            resample::output_channels(&chunk, mixing)?;
            seconds += chunk.seconds();
            if seconds > max_seconds as f64 + 1e-3 {
                return Err(AudioError::TooLong { got: seconds as u64, limit: max_seconds });
            }
        }
        let reader = Reader::open(files, format, Unread::default())?;
        Ok(Self { reader: Some(reader), resampler: Resampler::new(mixing), unread_s: unread.take() })
    }

    /// The seconds that cannot be read.
    pub fn unread_s(&self) -> f32 {
        self.unread_s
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

    /// All the samples of the first channel, which is the only one unless channels are kept separate.
    pub fn read_all(mut self) -> Result<Vec<f32>, AudioError> {
        let mut all = Vec::new();
        while let Some(channels) = self.read()? {
            all.extend(channels.into_iter().take(1).flatten());
        }
        Ok(all)
    }
}

fn split_files(mut bytes: Bytes) -> VecDeque<Bytes> {
    /// A recording is split into at most this many files. The rest is read as one, as far as the demuxer gets.
    const MAX_FILES: usize = 4096;
    let mut files = VecDeque::new();
    while let Search::Found(at) = headers::find_file(&bytes, 1)
        && files.len() + 1 < MAX_FILES
    {
        files.push_back(bytes.split_to(at));
    }
    files.push_back(bytes);
    let mend = |file: Bytes| {
        if !file.starts_with(b"RIFF") {
            return file;
        }
        let mut mended = Vec::from(file);
        headers::mend_wav(&mut mended);
        mended.into()
    };
    files.into_iter().map(mend).collect()
}

impl Reader {
    fn open(files: VecDeque<Bytes>, format: AudioFormat, unread: Unread) -> Result<Self, AudioError> {
        let AudioFormat::Pcm(pcm) = format else {
            return Ok(Self::Files(Files {
                current: None,
                later: files,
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
                    self.open(file).and_then(|container| self.current.insert(container.into()).read())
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
                Err(error) => return Err(error),
            }
            self.current = None;
        }
    }

    fn open(&self, file: Bytes) -> Result<Container, AudioError> {
        // Seeking is offered only where it is needed: with it, the demuxer loses the end of a cut-off file.
        if headers::has_index_last(&file) != Some(true) {
            return Container::open_stream(&file.clone(), Cursor::new(file), &self.unread);
        }
        Container::open(Cursor::new(file), &self.unread).map_err(|error| match error {
            AudioError::UnknownFormat => AudioError::Damaged("the MP4 file ends before its index"),
            other => other,
        })
    }
}
