//! Fragmented MP4. A fragment that lacks bytes is filled up, so that the next starts where the demuxer expects it.

use super::{Format, Input, Unread};
use crate::audio::headers::Pattern;
use bytes::{Buf, BufMut, BytesMut};

/// A `moof` box, and the `mfhd` box that opens it.
const FRAGMENT: Pattern = Pattern(b"\0???moof\0\0\0\x10mfhd");
const HEADER_BYTES: usize = 8;
/// Missing bytes are filled in up to this many. A size that asks for more is itself damaged.
const MOST_FILLED: u64 = 4 << 20;

pub struct Mp4 {
    unread: Unread,
    is_fragmented: bool,
    /// The bytes that the current box still has.
    remaining: u64,
}

impl Mp4 {
    pub fn new(unread: Unread) -> Self {
        Self { unread, is_fragmented: false, remaining: 0 }
    }

    /// Passes on some of the current box, unless the next fragment has begun in its place.
    fn pass_contents(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        input.peek(1)?;
        let available = self.remaining.min(input.bytes.len() as u64) as usize;
        let may_start = |at: &usize| self.is_fragmented && FRAGMENT.matches(&input.bytes[*at..]) != Some(false);
        let mut clear = (0..available).find(may_start).unwrap_or(available);
        // The box's last bytes are not held back for a look at what follows them.
        if clear == 0 && self.remaining >= FRAGMENT.0.len() as u64 && at_fragment(input) {
            let missing = std::mem::take(&mut self.remaining).min(MOST_FILLED) as usize;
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

impl Format for Mp4 {
    fn next(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()> {
        if self.remaining > 0 {
            return self.pass_contents(input, output);
        }
        let header = input.peek(HEADER_BYTES)?;
        let size = u64::from((&header[..4]).get_u32());
        let is_box = size >= HEADER_BYTES as u64 && header[4..].iter().all(u8::is_ascii_lowercase);
        self.is_fragmented |= &header[4..] == b"moof";
        if is_box || !self.is_fragmented {
            output.extend_from_slice(&input.take(HEADER_BYTES)?);
            // A size of 0 or 1 is for a box that is longer than any fragment.
            self.remaining = size.checked_sub(HEADER_BYTES as u64).unwrap_or(u64::MAX);
            return Some(());
        }
        let mut skipped = 0;
        while !at_fragment(input) && input.take(1).is_some() {
            skipped += 1;
        }
        self.unread.add_bytes(skipped);
        Some(())
    }
}
