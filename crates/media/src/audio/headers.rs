//! Where a file starts, and what recorders leave in its first bytes that the demuxer would trip over.

/// How many bytes [`starts_a_file`] looks at.
pub const SIGNATURE_BYTES: usize = 8;

pub fn starts_a_file(bytes: &[u8]) -> bool {
    const SIGNATURES: [&[u8]; 4] = [b"RIFF", b"OggS\0\x02", b"fLaC", b"ID3"];
    is_webm(bytes) || is_mp4(bytes) || SIGNATURES.iter().any(|signature| bytes.starts_with(signature))
}

/// A byte pattern in which `?` matches any byte.
pub struct Pattern(pub &'static [u8]);

impl Pattern {
    /// Whether the bytes start with the pattern, or `None` if they are too few to tell.
    pub fn matches(&self, bytes: &[u8]) -> Option<bool> {
        let agrees = self.0.iter().zip(bytes).all(|(expected, byte)| *expected == b'?' || expected == byte);
        (!agrees || bytes.len() >= self.0.len()).then_some(agrees)
    }
}

pub enum Search {
    Found(usize),
    /// No file starts before this offset, and the bytes from it on are too few to tell.
    NoneBefore(usize),
}

/// Looks for the start of a WebM, WAV or MP4 file. Their signatures are too long to occur by chance.
pub fn find_file(bytes: &[u8], from: usize) -> Search {
    const STARTS: [Pattern; 4] = [
        Pattern(b"\x1a\x45\xdf\xa3?\x42"),
        Pattern(b"\x1a\x45\xdf\xa3\x01\0\0\0\0\0\0?\x42"),
        Pattern(b"RIFF????WAVE"),
        Pattern(b"\0\0\0?ftyp"),
    ];
    for at in (from..bytes.len()).filter(|&at| STARTS.iter().any(|start| start.0[0] == bytes[at])) {
        match STARTS.iter().map(|start| start.matches(&bytes[at..])).find(|found| *found != Some(false)) {
            Some(Some(_)) => return Search::Found(at),
            Some(None) => return Search::NoneBefore(at),
            None => {}
        }
    }
    Search::NoneBefore(bytes.len())
}

pub fn is_webm(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x1a\x45\xdf\xa3")
}

pub fn is_mp4(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"ftyp")
}

fn field(bytes: &[u8], at: usize) -> Option<[u8; 4]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Whether an MP4 file's samples come before its index. `None` until enough bytes are there to say.
pub fn has_index_last(bytes: &[u8]) -> Option<bool> {
    let mut at = 0;
    while is_mp4(bytes) {
        match &field(bytes, at + 4)? {
            b"mdat" => return Some(true),
            b"moov" => break,
            _ => at += (u32::from_be_bytes(field(bytes, at)?) as usize).max(8),
        }
    }
    Some(false)
}

/// Marks a WAV file's lengths as unknown, so that it is read to its end: a recorder that streams or dies leaves them
/// zero or stale. The length of the samples stands only where another chunk begins right after it.
/// `None` until enough bytes are there.
pub fn mend_wav(bytes: &mut [u8]) -> Option<()> {
    if !bytes.starts_with(b"RIFF") {
        return Some(());
    }
    let chunk_end = |at: usize| Some(at + 8 + (u32::from_le_bytes(field(bytes, at + 4)?) as usize).next_multiple_of(2));
    let mut at = 12;
    while &field(bytes, at)? != b"data" {
        at = chunk_end(at)?;
    }
    let next = chunk_end(at)?;
    let named = field(bytes, next).is_some_and(|name| name.iter().all(|c| c.is_ascii_alphanumeric() || *c == b' '));
    if !named || chunk_end(next).is_none_or(|end| end > bytes.len() + 1) {
        bytes[at + 4..at + 8].fill(0xff);
    }
    bytes[4..8].fill(0xff);
    Some(())
}
