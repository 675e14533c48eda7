//! What the demuxer leaves out of an MP4 file's index: its edit lists, and the times of its fragments.

use bytes::Buf;
use parking_lot::{Mutex, MutexGuard};
use std::{collections::VecDeque, ops::Range, sync::Arc};

/// A packet this near an edit is kept, so that the encoder's delay and padding are the decoder's to drop.
const EDIT_MARGIN_S: f64 = 0.1;
/// Every packet is looked up among the edits, so a longer list is ignored.
const MAX_EDITS: usize = 1000;

/// A `moov` box.
#[derive(Clone)]
pub struct Movie {
    pub audio: Vec<AudioTrack>,
    pub has_video: bool,
}

#[derive(Clone)]
pub struct AudioTrack {
    pub id: u32,
    ticks_a_second: f64,
    edits: Vec<Edit>,
}

#[derive(Clone)]
struct Edit {
    media_s: Range<f64>,
    shown_at_s: f64,
}

/// One track's part of a `moof` box.
pub struct Run {
    pub start_s: f64,
    pub packets: u64,
}

/// What the repair has read of a file's index, for the container that decodes it.
#[derive(Clone, Default)]
pub struct Index(Arc<Mutex<Known>>);

#[derive(Default)]
pub struct Known {
    pub movie: Option<Movie>,
    /// The number of each fragment's first packet, with its time.
    pub fragments: VecDeque<(u64, f64)>,
    /// The offsets of a WebM file's first cluster, and of the one that is being read.
    pub clusters: Option<[u64; 2]>,
}

impl Index {
    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock()
    }
}

/// A box, with the offset of its name among the bytes that were searched.
#[derive(Clone, Copy)]
struct Mp4Box<'a> {
    name: &'a [u8],
    name_at: usize,
    body: &'a [u8],
    body_at: usize,
}

impl<'a> Mp4Box<'a> {
    fn root(bytes: &'a [u8]) -> Self {
        Self { name: b"", name_at: 0, body: bytes, body_at: 0 }
    }

    fn children(self, name: &'static [u8]) -> impl Iterator<Item = Self> {
        let mut at = 0;
        let next = move || {
            let mut rest = self.body.get(at..)?;
            let size = rest.try_get_u32().ok()?;
            let (name, mut rest) = rest.split_at_checked(4)?;
            let (size, header) = match size {
                0 => (self.body.len() - at, 8),
                1 => (usize::try_from(rest.try_get_u64().ok()?).ok()?, 16),
                size => (size as usize, 8),
            };
            let body = rest.get(..size.checked_sub(header)?)?;
            let child = Self { name, name_at: self.body_at + at + 4, body, body_at: self.body_at + at + header };
            at += size;
            Some(child)
        };
        std::iter::from_fn(next).filter(move |child| child.name == name)
    }

    fn child(self, name: &'static [u8]) -> Option<Self> {
        self.children(name).next()
    }

    /// The 32-bit field at this offset.
    fn field(self, at: usize) -> Option<u32> {
        self.body.get(at..)?.try_get_u32().ok()
    }

    /// Version 1 of a box has times of 64 bits.
    fn has_wide_times(self) -> bool {
        self.body.first() == Some(&1)
    }

    /// The field after the times of creation and change: a header's timescale, or a track's id.
    fn field_after_times(self) -> Option<u32> {
        self.field(if self.has_wide_times() { 20 } else { 12 })
    }

    fn handler(self) -> Option<&'a [u8]> {
        self.child(b"mdia")?.child(b"hdlr")?.body.get(8..12)
    }

    fn track_id(self) -> Option<u32> {
        self.child(b"tkhd")?.field_after_times()
    }
}

impl Movie {
    /// Reads the `moov` box among these bytes, if it is whole.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let moov = Mp4Box::root(bytes).child(b"moov")?;
        let movie_ticks = moov.child(b"mvhd")?.field_after_times()?.max(1).into();
        let is_fragmented = moov.child(b"mvex").is_some();
        let audio = moov.children(b"trak").filter(|track| track.handler() == Some(b"soun"));
        Some(Self {
            audio: audio.filter_map(|track| AudioTrack::read(track, movie_ticks, is_fragmented)).collect(),
            has_video: moov.children(b"trak").any(|track| track.handler() == Some(b"vide")),
        })
    }
}

/// Renames the boxes of every other track to `free`. The demuxer reads all tracks in the order of their times, and in a
/// stream it cannot go back over a video's frames for the audio.
pub fn hide_other_tracks(bytes: &mut [u8], kept: u32) {
    let Some(moov) = Mp4Box::root(bytes).child(b"moov") else { return };
    let tracks = moov.children(b"trak").filter(|track| track.track_id() != Some(kept));
    let defaults = moov.children(b"mvex").flat_map(|mvex| mvex.children(b"trex"));
    let others = tracks.chain(defaults.filter(|trex| trex.field(4) != Some(kept)));
    for at in others.map(|other| other.name_at).collect::<Vec<_>>() {
        bytes[at..at + 4].copy_from_slice(b"free");
    }
}

impl AudioTrack {
    fn read(track: Mp4Box, movie_ticks: f64, is_fragmented: bool) -> Option<Self> {
        let ticks_a_second = track.child(b"mdia")?.child(b"mdhd")?.field_after_times()?.max(1).into();
        let list = track.child(b"edts").and_then(|edits| edits.child(b"elst"));
        let mut edits = list.and_then(|list| read_edits(list, movie_ticks, ticks_a_second)).unwrap_or_default();
        // A file that is written as it is recorded does not know its length.
        if let Some(last) = edits.last_mut().filter(|last| is_fragmented || last.media_s.is_empty()) {
            last.media_s.end = f64::INFINITY;
        }
        Some(Self { id: track.track_id()?, ticks_a_second, edits })
    }

    /// When a player plays the packet that has this time in the track. `None` if it was edited out.
    pub fn shown_at(&self, media_s: f64) -> Option<f64> {
        if self.edits.is_empty() {
            return Some(media_s);
        }
        let holds =
            |edit: &&Edit| (edit.media_s.start - EDIT_MARGIN_S..edit.media_s.end + EDIT_MARGIN_S).contains(&media_s);
        self.edits.iter().find(holds).map(|edit| edit.shown_at_s + media_s - edit.media_s.start)
    }

    /// This track's packets in the `moof` box among these bytes. `None` if it has none, or no time for them.
    pub fn run_in(&self, bytes: &[u8]) -> Option<Run> {
        let is_own = |part: &Mp4Box| part.child(b"tfhd").and_then(|header| header.field(4)) == Some(self.id);
        let part = Mp4Box::root(bytes).child(b"moof")?.children(b"traf").find(is_own)?;
        let time = part.child(b"tfdt")?;
        let ticks = if time.has_wide_times() { time.body.get(4..)?.try_get_u64().ok()? } else { time.field(4)?.into() };
        let packets = part.children(b"trun").filter_map(|run| run.field(4)).map(u64::from).sum();
        Some(Run { start_s: ticks as f64 / self.ticks_a_second, packets })
    }
}

fn read_edits(list: Mp4Box, movie_ticks: f64, track_ticks: f64) -> Option<Vec<Edit>> {
    let count = list.field(4).filter(|&count| count as usize <= MAX_EDITS)?;
    let mut entries = list.body.get(8..)?;
    let mut edits = Vec::new();
    let mut shown_at_s = 0.0;
    for _ in 0..count {
        let (length, start) = match list.has_wide_times() {
            true => (entries.try_get_u64().ok()?, entries.try_get_i64().ok()?),
            false => (entries.try_get_u32().ok()?.into(), entries.try_get_i32().ok()?.into()),
        };
        let _rate = entries.try_get_u32().ok()?;
        let length_s = length as f64 / movie_ticks;
        // A start of -1 is an empty edit, which delays what follows.
        if start >= 0 {
            let start_s = start as f64 / track_ticks;
            edits.push(Edit { media_s: start_s..start_s + length_s, shown_at_s });
        }
        shown_at_s += length_s;
    }
    Some(edits)
}
