//! Passes a WebM or fragmented MP4 file on without its damaged parts. The demuxer would give up at the first.

mod mp4;
mod repeats;
mod webm;

use super::{headers, movie::Index, unread::Unread};
use bytes::{Buf, BytesMut};
use std::io::{self, Read};

/// `start` is the file's first bytes, which `source` still gives. `track` is the number of the audio track that is read.
pub(super) fn repaired<R>(
    start: &[u8],
    source: R,
    track: usize,
    index: &Index,
    unread: &Unread,
) -> Box<dyn Read + Send + Sync>
where
    R: Read + Send + Sync + 'static,
{
    fn boxed<R: Read + Send + Sync + 'static>(format: impl Format + 'static, source: R) -> Box<dyn Read + Send + Sync> {
        Box::new(Repaired {
            format,
            input: Input { source: Box::new(source), bytes: BytesMut::new(), read: 0 },
            output: BytesMut::new(),
        })
    }
    if headers::is_webm(start) {
        boxed(webm::Webm::new(index.clone(), unread.clone()), source)
    } else if headers::is_mp4(start) {
        boxed(mp4::Mp4::new(track, index.clone(), unread.clone()), source)
    } else {
        Box::new(source)
    }
}

trait Format: Send + Sync {
    /// Consumes about one element from `input`, and appends to `output` what the demuxer should see of it. Returns
    /// `None` at the end of the file.
    fn next(&mut self, input: &mut Input, output: &mut BytesMut) -> Option<()>;
}

struct Repaired<F> {
    format: F,
    input: Input,
    output: BytesMut,
}

impl<F: Format> Read for Repaired<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.output.is_empty() && self.format.next(&mut self.input, &mut self.output).is_some() {}
        (&mut self.output).reader().read(buffer)
    }
}

/// Bytes that can be looked at before they are taken. In a live stream, asking for more waits for the next piece.
struct Input {
    source: Box<dyn Read + Send + Sync>,
    bytes: BytesMut,
    read: u64,
}

impl Input {
    /// The offset in the file of the next byte.
    fn position(&self) -> u64 {
        self.read - self.bytes.len() as u64
    }

    /// The next `count` bytes, or `None` if the file ends first.
    fn peek(&mut self, count: usize) -> Option<&[u8]> {
        while self.bytes.len() < count {
            let mut piece = [0; 8192];
            let read = self.source.read(&mut piece).ok().filter(|&read| read > 0)?;
            self.read += read as u64;
            self.bytes.extend_from_slice(&piece[..read]);
        }
        Some(&self.bytes[..count])
    }

    fn take(&mut self, count: usize) -> Option<BytesMut> {
        self.peek(count)?;
        Some(self.bytes.split_to(count))
    }

    /// At least one byte and at most `most`, without waiting for more.
    fn take_some(&mut self, most: u64) -> Option<BytesMut> {
        self.peek(1)?;
        self.take(most.min(self.bytes.len() as u64) as usize)
    }

    fn skip(&mut self, mut count: u64) -> Option<()> {
        while count > 0 {
            count -= self.take_some(count)?.len() as u64;
        }
        Some(())
    }
}
