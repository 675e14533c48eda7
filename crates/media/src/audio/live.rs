//! Audio that arrives in pieces. A new file may begin at any byte, and damage costs only the part that is damaged.

use super::{
    AudioError, AudioFormat, Channels, Chunk, Mixing,
    demuxer::Demuxer,
    headers::{self, Search},
    pcm::PcmReader,
    places::{FilePlace, Places},
    resample::Resampler,
    unread::Unread,
};
use bytes::Bytes;
use std::collections::VecDeque;

/// A header that is not complete after this many bytes is handed to the demuxer as it is.
const MAX_HEADER_BYTES: usize = 1 << 20;
/// A browser's header is shorter than this. A file that ends within it has lost no audio.
const USUAL_HEADER_BYTES: usize = 1024;

pub struct LiveAudio {
    pcm: Option<PcmReader>,
    /// The last bytes fed, held back while they could be the start of a new file's signature.
    held: Bytes,
    follows_an_answer: bool,
    steps: VecDeque<Step>,
    file: File,
    /// Whether any bytes have been recognised as a file. From then on, unreadable bytes count as damage, not as an
    /// unknown format.
    has_had_a_file: bool,
    /// The number of bytes read so far.
    offset: u64,
    places: Places,
    resampler: Resampler,
    unread: Unread,
}

/// What [`LiveAudio::read`] still has to do, in order.
enum Step {
    Read(Bytes),
    CloseFile,
    /// Gives the samples that the resampler holds, so that they count as their own file's.
    Flush,
    NewFile,
    EndAnswer,
}

enum File {
    /// The file's first bytes, buffered until they are enough to start the demuxer.
    Header(Vec<u8>),
    Open(Demuxer),
    /// Nothing more can be read before the next file.
    Lost,
}

impl LiveAudio {
    pub fn new(format: AudioFormat, mixing: Mixing) -> Result<Self, AudioError> {
        let pcm = match format {
            AudioFormat::Pcm(pcm) => Some(PcmReader::new(pcm)?),
            AudioFormat::File => None,
        };
        Ok(Self {
            pcm,
            held: Bytes::new(),
            follows_an_answer: true,
            steps: VecDeque::new(),
            file: File::Header(Vec::new()),
            has_had_a_file: false,
            offset: 0,
            places: Places::default(),
            resampler: Resampler::new(mixing),
            unread: Unread::default(),
        })
    }

    /// Queues more bytes. After `feed`, `end_answer` or `close`, call [`Self::read`] until it gives `None`.
    pub fn feed(&mut self, piece: Bytes) {
        if let Some(pcm) = &mut self.pcm {
            return pcm.feed(piece);
        }
        self.held = if self.held.is_empty() { piece } else { [&self.held[..], &piece].concat().into() };
        let mut from = 0;
        // Short signatures are trusted only at the start of an answer, because they occur by chance within audio.
        if self.follows_an_answer {
            if self.held.len() < headers::SIGNATURE_BYTES {
                return;
            }
            self.follows_an_answer = false;
            if headers::starts_a_file(&self.held) {
                // The old file is not read to its end, because its incomplete packet belongs to the previous answer.
                self.steps.push_back(Step::NewFile);
                from = 1;
            }
        }
        loop {
            match headers::find_file(&self.held, from) {
                Search::Found(at) => {
                    self.steps.extend([Step::Read(self.held.split_to(at)), Step::CloseFile, Step::Flush, Step::NewFile])
                }
                Search::NoneBefore(at) => return self.steps.push_back(Step::Read(self.held.split_to(at))),
            }
            from = 1;
        }
    }

    /// Flushes the samples still buffered. The next piece may continue this file, or begin another.
    pub fn end_answer(&mut self) {
        self.steps.extend([Step::Read(std::mem::take(&mut self.held)), Step::EndAnswer]);
        self.follows_an_answer = true;
    }

    /// No more bytes will come.
    pub fn close(&mut self) {
        self.steps.extend([Step::Read(std::mem::take(&mut self.held)), Step::CloseFile, Step::EndAnswer]);
    }

    /// Where the samples that were read last begin.
    pub fn place(&self) -> &FilePlace {
        &self.places.latest
    }

    /// The seconds that could not be read since the last call.
    pub fn take_unread_s(&mut self) -> f32 {
        self.unread.take()
    }

    /// The next samples, or `None` when more bytes are needed.
    pub fn read(&mut self) -> Result<Option<Channels>, AudioError> {
        let channels = self.read_samples()?;
        if let Some(channels) = &channels {
            self.places.note_samples(channels.first().map_or(0, Vec::len));
        }
        Ok(channels)
    }

    fn read_samples(&mut self) -> Result<Option<Channels>, AudioError> {
        loop {
            let pcm_cut = self.pcm.as_ref().map(|pcm| [0, pcm.bytes_read]);
            if let Some(chunk) = self.read_chunk()? {
                let cut = if let File::Open(demuxer) = &self.file { demuxer.clusters } else { pcm_cut };
                self.places.note_chunk(chunk.seconds(), cut);
                return self.resampler.push(chunk).map(Some);
            }
            match self.steps.pop_front() {
                None => return Ok(None),
                Some(Step::Read(bytes)) => {
                    self.offset += bytes.len() as u64;
                    self.places.note_bytes(&bytes);
                    self.pass(bytes)?;
                }
                Some(Step::CloseFile) => {
                    if let File::Open(demuxer) = &mut self.file {
                        demuxer.close();
                    }
                }
                Some(Step::Flush) => return self.resampler.flush().map(Some),
                Some(Step::NewFile) => {
                    self.file = File::Header(Vec::new());
                    self.has_had_a_file = true;
                    self.places = Places::of_file_at(self.offset);
                }
                Some(Step::EndAnswer) if self.has_had_a_file || !matches!(self.file, File::Open(_)) => {
                    return self.resampler.flush().map(Some);
                }
                Some(Step::EndAnswer) => return Err(AudioError::UnknownFormat),
            }
        }
    }

    fn read_chunk(&mut self) -> Result<Option<Chunk>, AudioError> {
        let demuxer = match (&mut self.pcm, &mut self.file) {
            (Some(pcm), _) => return pcm.read(),
            (_, File::Open(demuxer)) => demuxer,
            _ => return Ok(None),
        };
        let read = demuxer.read();
        self.has_had_a_file |= demuxer.has_opened();
        let has_file = self.has_had_a_file || self.steps.iter().any(|step| matches!(step, Step::NewFile));
        match read {
            Err(AudioError::Damaged(_) | AudioError::UnknownFormat) if has_file => {
                if demuxer.has_opened() || demuxer.undecoded_bytes() > USUAL_HEADER_BYTES {
                    self.unread.add_bytes(demuxer.undecoded_bytes());
                }
                self.file = File::Lost;
                Ok(None)
            }
            read => read,
        }
    }

    fn pass(&mut self, bytes: Bytes) -> Result<(), AudioError> {
        match &mut self.file {
            _ if bytes.is_empty() => {}
            File::Open(demuxer) => demuxer.feed(bytes),
            File::Lost => self.unread.add_bytes(bytes.len()),
            File::Header(header) => {
                header.extend(bytes);
                let is_long_enough = (header.len() >= headers::SIGNATURE_BYTES).then_some(());
                match is_long_enough.and_then(|()| headers::mend_wav(header)).and(headers::has_index_last(header)) {
                    None if header.len() < MAX_HEADER_BYTES => {}
                    Some(true) => return Err(AudioError::NeedsSeeking),
                    _ => self.file = File::Open(Demuxer::start(std::mem::take(header).into(), &self.unread)?),
                }
            }
        }
        Ok(())
    }
}
