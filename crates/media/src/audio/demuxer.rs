//! One file of a live stream.
//!
//! The demuxer pulls its bytes, so it runs on a thread of its own and takes turns with the caller: it stops when it has
//! used up a piece, and the caller waits for that. What a piece yields thus never depends on timing.

use super::{AudioError, Chunk, container::Container, headers, unread::Unread};
use bytes::{Buf, Bytes};
use std::{
    io::{self, Read},
    sync::{
        Mutex,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
};

enum Event {
    Opened,
    Chunk(Chunk, Option<[u64; 2]>),
    Failed(AudioError),
    Hungry,
}

pub(super) struct Demuxer {
    pieces: SyncSender<Bytes>,
    events: Receiver<Event>,
    running: bool,
    opened: bool,
    /// A WebM file has no end of its own, so its demuxer must go on until it is closed.
    must_go_on: bool,
    /// The bytes fed since the last samples came out.
    undecoded_bytes: usize,
    /// As [`Container::clusters`].
    pub clusters: Option<[u64; 2]>,
}

impl Demuxer {
    pub fn start(first: Bytes, unread: &Unread) -> Result<Self, AudioError> {
        let (pieces, receiver) = sync_channel(1);
        let (sender, events) = sync_channel(1);
        let undecoded_bytes = first.len();
        let must_go_on = headers::is_webm(&first);
        let source =
            Source { pieces: Mutex::new(receiver), events: sender.clone(), piece: first.clone(), ended: false };
        let unread = unread.clone();
        let run = move || -> Result<(), AudioError> {
            let events = source.events.clone();
            let mut container = Container::open_stream(&first, source, 0, &unread)?;
            if container.tracks() > 1 {
                return Err(AudioError::StreamedTracks(container.tracks()));
            }
            drop(first);
            let mut event = Some(Event::Opened);
            while event.is_some_and(|event| events.send(event).is_ok()) {
                event = container.read()?.map(|chunk| Event::Chunk(chunk, container.clusters()));
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("vivad-demux".into());
        let started = thread.spawn(move || run().or_else(|error| sender.send(Event::Failed(error))).ok());
        started.map_err(|_| AudioError::Damaged("no thread could be started to read it"))?;
        Ok(Self { pieces, events, running: true, opened: false, must_go_on, undecoded_bytes, clusters: None })
    }

    /// The piece must not be empty. Bytes after a file's own end are ignored.
    pub fn feed(&mut self, piece: Bytes) {
        self.undecoded_bytes += piece.len();
        self.running = self.pieces.send(piece).is_ok();
    }

    pub fn close(&mut self) {
        self.must_go_on = false;
        self.running = self.pieces.send(Bytes::new()).is_ok();
    }

    pub fn has_opened(&self) -> bool {
        self.opened
    }

    pub fn undecoded_bytes(&self) -> usize {
        self.undecoded_bytes
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        while self.running {
            match self.events.recv() {
                Ok(Event::Opened) => self.opened = true,
                Ok(Event::Chunk(chunk, clusters)) => {
                    self.clusters = clusters;
                    self.undecoded_bytes = 0;
                    return Ok(Some(chunk));
                }
                Ok(Event::Failed(error)) => return Err(error),
                Err(_) if self.must_go_on => return Err(AudioError::Damaged("its packets cannot be found")),
                Ok(Event::Hungry) | Err(_) => self.running = false,
            }
        }
        Ok(None)
    }
}

struct Source {
    /// The mutex is there only because Symphonia requires a `Sync` source.
    pieces: Mutex<Receiver<Bytes>>,
    events: SyncSender<Event>,
    piece: Bytes,
    ended: bool,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.is_empty() && !self.ended {
            let pieces = self.pieces.get_mut().ok().filter(|_| self.events.send(Event::Hungry).is_ok());
            self.piece = pieces.and_then(|pieces| pieces.recv().ok()).unwrap_or_default();
            self.ended = self.piece.is_empty();
        }
        (&mut self.piece).reader().read(buffer)
    }
}
