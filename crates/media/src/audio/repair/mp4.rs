//! MP4 with its index first. A fragment that lacks bytes is filled up, so that the next starts where the demuxer expects
//! it, and one that comes twice is dropped.

use super::{Format, Input, Unread, repeats::Seen};
use crate::audio::{
    headers::Pattern,
    movie::{AudioTrack, Index, Movie, Run, hide_other_tracks},
};
use bytes::{Buf, BufMut, BytesMut};

/// A `moof` box, and the `mfhd` box that opens it.
const FRAGMENT: Pattern = Pattern(b"\0???moof\0\0\0\x10mfhd");
const HEADER_BYTES: usize = 8;
/// Missing bytes are filled in up to this many. A size that asks for more is itself damaged.
const MAX_FILLED: u64 = 4 << 20;
/// A larger `moof` box, or a larger jump in the fragments' numbers, is damage too.
const LARGEST_MOOF: u64 = 1 << 20;
const LARGEST_MOOV: u64 = 64 << 20;
const MAX_MISSING_FRAGMENTS: u32 = 1000;

pub struct Mp4 {
    unread: Unread,
    /// The number of the audio track that is read, and that track once the index has come.
    number: usize,
    track: Option<AudioTrack>,
    index: Index,
    packets: u64,
    seen: Seen,
    /// Whether the current fragment has come before.
    is_repeat: bool,
    /// Of all tracks together, once two fragments have shown it.
    bytes_a_second: Option<f64>,
    is_fragmented: bool,
    /// The bytes that the current box still has.
    remaining: u64,
    last_fragment: Option<Fragment>,
    /// The bytes skipped since `last_fragment` began.
    skipped: usize,
}

struct Fragment {
    number: u32,
    data_bytes: usize,
    run: Option<Run>,
}

impl Mp4 {
    pub fn new(number: usize, index: Index, unread: Unread) -> Self {
        Self {
            unread,
            number,
            track: None,
            index,
            packets: 0,
            seen: Seen::default(),
            is_repeat: false,
            bytes_a_second: None,
            is_fragmented: false,
            remaining: 0,
            last_fragment: None,
            skipped: 0,
        }
    }

    fn read_index(&mut self, moov: &mut [u8]) {
        let movie = Movie::read(moov);
        self.track = movie.as_ref().and_then(|movie| movie.audio.get(self.number).cloned());
        self.track.iter().for_each(|track| hide_other_tracks(moov, track.id));
        self.index.known().movie = movie;
    }

    /// Counts the fragments that are missing before this one, each as long as the last that was read.
    fn begin(&mut self, fragment: Fragment) {
        if let Some(last) = self.last_fragment.take() {
            let missing = fragment.number.wrapping_sub(last.number).wrapping_sub(1);
            if missing <= MAX_MISSING_FRAGMENTS {
                let missing_bytes = missing as usize * last.data_bytes;
                let seconds = fragment.run.as_ref().zip(last.run).map(|(run, last)| run.start_s - last.start_s);
                let rate = seconds.map(|seconds| (last.data_bytes + missing_bytes) as f64 / seconds);
                self.bytes_a_second = rate.filter(|rate| rate.is_finite() && *rate > 0.0).or(self.bytes_a_second);
                self.lose(missing_bytes.saturating_sub(self.skipped));
            }
        }
        if let Some(run) = &fragment.run {
            self.index.known().fragments.push_back((self.packets, run.start_s));
            self.packets += run.packets;
        }
        self.last_fragment = Some(fragment);
        self.skipped = 0;
    }

    /// Most lost bytes may be a video's, so the audio's own bit rate is only the second choice.
    fn lose(&self, bytes: usize) {
        match self.bytes_a_second {
            Some(rate) => self.unread.add_seconds(bytes as f64 / rate),
            None => self.unread.add_bytes(bytes),
        }
    }

    /// The fragment whose `moof` box of this size comes next. `None` unless its `mdat` box follows: the demuxer would take
    /// other bytes for the sizes of its packets, and skip the rest of the file.
    fn whole_fragment(&self, input: &mut Input, size: u64) -> Option<Fragment> {
        if !(FRAGMENT.0.len() as u64 + 8..=LARGEST_MOOF).contains(&size) {
            return None;
        }
        let (moof, mut mdat) = input.peek(size as usize + HEADER_BYTES)?.split_at(size as usize);
        let data_bytes = u64::from(mdat.get_u32()).min(MAX_FILLED) as usize;
        let number = (&moof[FRAGMENT.0.len() + 4..]).get_u32();
        (mdat == b"mdat").then(|| Fragment {
            number,
            data_bytes,
            run: self.track.as_ref().and_then(|track| track.run_in(moof)),
        })
    }

    fn skip_to_next_fragment(&mut self, input: &mut Input) {
        let mut skipped = 0;
        while input.take(1).is_some() {
            skipped += 1;
            if at_fragment(input) {
                break;
            }
        }
        self.skipped += skipped;
        self.lose(skipped);
    }

    /// Passes on some of the current box, unless the next fragment has begun in its place.
    fn pass_contents(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        input.peek(1)?;
        let available = self.remaining.min(input.bytes.len() as u64) as usize;
        let may_start = |at: &usize| self.is_fragmented && FRAGMENT.matches(&input.bytes[*at..]) != Some(false);
        let mut clear = (0..available).find(may_start).unwrap_or(available);
        // The box's last bytes are not held back for a look at what follows them.
        if clear == 0 && self.remaining >= FRAGMENT.0.len() as u64 && at_fragment(input) {
            let missing = std::mem::take(&mut self.remaining).min(MAX_FILLED) as usize;
            if !self.is_repeat {
                self.lose(missing);
                output.put_bytes(0, missing);
            }
            return Some(());
        }
        clear = clear.max(1);
        self.pass(&input.take(clear)?, output);
        self.remaining -= clear as u64;
        Some(())
    }

    fn pass(&self, bytes: &[u8], output: &mut BytesMut) {
        if !self.is_repeat {
            output.extend_from_slice(bytes);
        }
    }
}

fn at_fragment(input: &mut Input) -> bool {
    input.peek(FRAGMENT.0.len()).is_some_and(|bytes| FRAGMENT.matches(bytes) == Some(true))
}

impl Format for Mp4 {
    fn next(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        if self.remaining > 0 {
            return self.pass_contents(input, output);
        }
        let mut header = input.peek(HEADER_BYTES)?;
        let size = u64::from(header.get_u32());
        let is_moof = header == b"moof";
        let is_moov = header == b"moov";
        let mut is_box =
            header == b"mdat" || (size >= HEADER_BYTES as u64 && header.iter().all(u8::is_ascii_lowercase));
        if is_moov && !self.is_fragmented && (HEADER_BYTES as u64..=LARGEST_MOOV).contains(&size) {
            let mut moov = input.take(size as usize)?;
            self.read_index(&mut moov);
            output.extend_from_slice(&moov);
            return Some(());
        }
        if is_moof {
            self.is_fragmented = true;
            match self.whole_fragment(input, size) {
                Some(fragment) => {
                    // The box holds the fragment's number, so no two are alike.
                    self.is_repeat = !self.seen.insert(input.peek(size as usize)?);
                    if !self.is_repeat {
                        self.begin(fragment);
                    }
                }
                None => is_box = false,
            }
        }
        if self.is_fragmented && !is_box {
            self.skip_to_next_fragment(input);
            return Some(());
        }
        // A size of 1 says that the real one follows in 64 bits, and 0 that the box runs to the end of the file.
        let (size, header_bytes) = match size {
            1 => ((&input.peek(2 * HEADER_BYTES)?[HEADER_BYTES..]).get_u64(), 2 * HEADER_BYTES),
            _ => (size, HEADER_BYTES),
        };
        self.pass(&input.take(header_bytes)?, output);
        self.remaining = size.checked_sub(header_bytes as u64).unwrap_or(u64::MAX);
        Some(())
    }
}
