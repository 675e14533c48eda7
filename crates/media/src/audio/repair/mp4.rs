//! Fragmented MP4. A fragment that lacks bytes is filled up, so that the next starts where the demuxer expects it.

use super::{Format, Input, Unread};
use crate::audio::headers::Pattern;
use bytes::{Buf, BufMut, BytesMut};

/// A `moof` box, and the `mfhd` box that opens it.
const FRAGMENT: Pattern = Pattern(b"\0???moof\0\0\0\x10mfhd");
const HEADER_BYTES: usize = 8;
/// Missing bytes are filled in up to this many. A size that asks for more is itself damaged.
const MAX_FILLED: u64 = 4 << 20;
/// A larger `moof` box, or a larger jump in the fragments' numbers, is damage too.
const LARGEST_MOOF: u64 = 1 << 20;
const MAX_MISSING_FRAGMENTS: u32 = 1000;

pub struct Mp4 {
    unread: Unread,
    is_fragmented: bool,
    /// The bytes that the current box still has.
    remaining: u64,
    last_fragment: Option<Fragment>,
    /// The bytes skipped since `last_fragment` began.
    skipped: usize,
}

struct Fragment {
    number: u32,
    audio_bytes: usize,
}

impl Mp4 {
    pub fn new(unread: Unread) -> Self {
        Self { unread, is_fragmented: false, remaining: 0, last_fragment: None, skipped: 0 }
    }

    /// Counts the fragments that are missing before this one, each as long as the last that was read.
    fn begin(&mut self, fragment: Fragment) {
        if let Some(last) = &self.last_fragment {
            let missing = fragment.number.wrapping_sub(last.number).wrapping_sub(1);
            if missing <= MAX_MISSING_FRAGMENTS {
                self.unread.add_bytes((missing as usize * last.audio_bytes).saturating_sub(self.skipped));
            }
        }
        self.last_fragment = Some(fragment);
        self.skipped = 0;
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
        self.unread.add_bytes(skipped);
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
            self.unread.add_bytes(missing);
            output.put_bytes(0, missing);
            return Some(());
        }
        clear = clear.max(1);
        output.extend_from_slice(&input.take(clear)?);
        self.remaining -= clear as u64;
        Some(())
    }
}

fn at_fragment(input: &mut Input) -> bool {
    input.peek(FRAGMENT.0.len()).is_some_and(|bytes| FRAGMENT.matches(bytes) == Some(true))
}

/// The fragment whose `moof` box of this size comes next. `None` unless its `mdat` box follows: the demuxer would take
/// other bytes for the sizes of its packets, and skip the rest of the file.
fn whole_fragment(input: &mut Input, size: u64) -> Option<Fragment> {
    if !(FRAGMENT.0.len() as u64 + 8..=LARGEST_MOOF).contains(&size) {
        return None;
    }
    let (moof, mut mdat) = input.peek(size as usize + HEADER_BYTES)?.split_at(size as usize);
    let audio_bytes = u64::from(mdat.get_u32()).min(MAX_FILLED) as usize;
    (mdat == b"mdat").then(|| Fragment { number: (&moof[FRAGMENT.0.len() + 4..]).get_u32(), audio_bytes })
}

impl Format for Mp4 {
    fn next(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        if self.remaining > 0 {
            return self.pass_contents(input, output);
        }
        let mut header = input.peek(HEADER_BYTES)?;
        let size = u64::from(header.get_u32());
        let is_moof = header == b"moof";
        let mut is_box =
            header == b"mdat" || (size >= HEADER_BYTES as u64 && header.iter().all(u8::is_ascii_lowercase));
        if is_moof {
            self.is_fragmented = true;
            match whole_fragment(input, size) {
                Some(fragment) => self.begin(fragment),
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
        output.extend_from_slice(&input.take(header_bytes)?);
        self.remaining = size.checked_sub(header_bytes as u64).unwrap_or(u64::MAX);
        Some(())
    }
}
