//! Audio that arrives in pieces.
//!
//! The demuxer pulls its bytes, so it runs on a thread of its own and takes turns with the caller: it stops when it
//! has used up a piece, and the caller waits for that. What a piece yields thus never depends on timing.

use super::{AudioError, AudioFormat, Chunk, container::Container, headers, pcm::PcmReader, resample::Resampler};
use bytes::{Buf, Bytes};
use std::{
    io::{self, Read},
    sync::{
        Mutex,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
};
use symphonia::core::io::ReadOnlySource;

/// A header that is not complete after this many bytes is handed to the demuxer as it is.
const MAX_HEADER_BYTES: usize = 1 << 20;

pub struct LiveAudio {
    pcm: Option<PcmReader>,
    demuxer: Option<Demuxer>,
    /// Bytes held until it is clear what they begin.
    held: Vec<u8>,
    new_file_may_begin: bool,
    resampler: Resampler,
}

impl LiveAudio {
    pub fn new(format: AudioFormat) -> Result<Self, AudioError> {
        let pcm = match format {
            AudioFormat::Pcm(pcm) => Some(PcmReader::new(pcm)?),
            AudioFormat::File => None,
        };
        Ok(Self { pcm, demuxer: None, held: Vec::new(), new_file_may_begin: true, resampler: Resampler::default() })
    }

    /// Call [`Self::read`] until it gives `None` before the next piece.
    pub fn feed(&mut self, piece: Bytes) -> Result<(), AudioError> {
        match (&mut self.pcm, &mut self.demuxer) {
            _ if piece.is_empty() => {}
            (Some(pcm), _) => pcm.feed(piece),
            (_, Some(demuxer)) if !self.new_file_may_begin => demuxer.feed(piece),
            _ => {
                self.held.extend(piece);
                self.release_held()?;
            }
        }
        Ok(())
    }

    fn release_held(&mut self) -> Result<(), AudioError> {
        if self.held.len() < headers::SIGNATURE_BYTES {
            return Ok(());
        }
        if self.demuxer.is_none() || headers::starts_a_file(&self.held) {
            match headers::mend_wav(&mut self.held).and(headers::has_index_last(&self.held)) {
                None if self.held.len() < MAX_HEADER_BYTES => return Ok(()),
                Some(true) => return Err(AudioError::NeedsSeeking),
                _ => self.demuxer = Some(Demuxer::start()?),
            }
        }
        self.new_file_may_begin = false;
        if let Some(demuxer) = &mut self.demuxer {
            demuxer.feed(std::mem::take(&mut self.held).into());
        }
        Ok(())
    }

    /// The next samples, or `None` when more bytes are needed.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>, AudioError> {
        let chunk = match (&mut self.pcm, &mut self.demuxer) {
            (Some(pcm), _) => pcm.read()?,
            (_, Some(demuxer)) => demuxer.read()?,
            _ => None,
        };
        chunk.map(|chunk| self.resampler.push(chunk)).transpose()
    }

    /// Gives the samples still held. The next piece may go on with this file, or begin another.
    pub fn end_answer(&mut self) -> Result<Vec<f32>, AudioError> {
        self.new_file_may_begin = true;
        match &self.demuxer {
            Some(demuxer) if !demuxer.opened => Err(AudioError::UnknownFormat),
            _ => self.resampler.flush(),
        }
    }

    /// No more bytes will come. [`Self::read`] then gives the last packets.
    pub fn close(&mut self) {
        if let Some(demuxer) = &mut self.demuxer {
            demuxer.feed(Bytes::new());
        }
    }
}

enum Event {
    Opened,
    Chunk(Chunk),
    Failed(AudioError),
    Hungry,
}

struct Demuxer {
    pieces: SyncSender<Bytes>,
    events: Receiver<Event>,
    running: bool,
    opened: bool,
}

impl Demuxer {
    fn start() -> Result<Self, AudioError> {
        let ((pieces, receiver), (sender, events)) = (sync_channel(1), sync_channel(1));
        let source = Source {
            pieces: Mutex::new(receiver),
            events: sender.clone(),
            piece: Bytes::new(),
            fed: false,
            ended: false,
        };
        let run = move || -> Result<(), AudioError> {
            let events = source.events.clone();
            let mut container = Container::open(ReadOnlySource::new(source))?;
            let mut event = Some(Event::Opened);
            while event.is_some_and(|event| events.send(event).is_ok()) {
                event = container.read()?.map(Event::Chunk);
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("vivad-demux".into());
        let started = thread.spawn(move || run().or_else(|error| sender.send(Event::Failed(error))).ok());
        started.map_err(|_| AudioError::Damaged("no thread could be started to read it"))?;
        Ok(Self { pieces, events, running: false, opened: false })
    }

    /// An empty piece ends the file. Bytes after a file's own end are ignored.
    fn feed(&mut self, piece: Bytes) {
        self.running = self.pieces.send(piece).is_ok();
    }

    fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        while self.running {
            match self.events.recv() {
                Ok(Event::Opened) => self.opened = true,
                Ok(Event::Chunk(chunk)) => return Ok(Some(chunk)),
                Ok(Event::Failed(error)) => return Err(error),
                Ok(Event::Hungry) | Err(_) => self.running = false,
            }
        }
        Ok(None)
    }
}

struct Source {
    /// The demuxer wants a `Sync` source.
    pieces: Mutex<Receiver<Bytes>>,
    events: SyncSender<Event>,
    piece: Bytes,
    fed: bool,
    ended: bool,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() && !self.ended {
            let listening = !std::mem::replace(&mut self.fed, true) || self.events.send(Event::Hungry).is_ok();
            let pieces = self.pieces.get_mut().ok().filter(|_| listening);
            self.piece = pieces.and_then(|pieces| pieces.recv().ok()).unwrap_or_default();
            self.ended = self.piece.is_empty();
        }
        (&mut self.piece).reader().read(buffer)
    }
}
