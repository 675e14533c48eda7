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

/// Where a second FLAC or MP3 file begins in one of the same kind. Other containers hold these signatures too, so only
/// such a file is searched. A demuxer stops at the length that the first file states.
pub fn find_sequel(file: &[u8]) -> Option<usize> {
    /// The first metadata block, of 34 bytes.
    const FLAC: Pattern = Pattern(b"fLaC?\0\0\x22");
    let start = id3_bytes(file);
    let audio = file.get(start..)?;
    let starts: fn(&[u8]) -> bool = match audio {
        [b'f', b'L', b'a', b'C', ..] => |bytes| FLAC.matches(bytes) == Some(true),
        [0xff, ..] => is_length_frame,
        _ => return None,
    };
    let sequel = start + (1..audio.len()).find(|&at| starts(&audio[at..]))?;
    // The second file's tag may hold a picture, which must not be read as the first file's audio.
    let is_its_tag = |&at: &usize| at + id3_bytes(&file[at..]) == sequel;
    Some((start + 1..sequel).find(is_its_tag).unwrap_or(sequel))
}

/// The length of the ID3 tag at the start, or 0.
fn id3_bytes(bytes: &[u8]) -> usize {
    match bytes {
        [b'I', b'D', b'3', _, _, _, a, b, c, d, ..] => {
            10 + [a, b, c, d].iter().fold(0, |size, &&byte| size << 7 | usize::from(byte))
        }
        _ => 0,
    }
}

/// Whether this is the silent first frame in which an MP3 encoder states its file's length.
fn is_length_frame(bytes: &[u8]) -> bool {
    let has_tag_after = |side_information: usize| {
        let zeros = bytes.get(6..4 + side_information).is_some_and(|bytes| bytes.iter().all(|&byte| byte == 0));
        zeros && matches!(field(bytes, 4 + side_information).as_ref(), Some(b"Xing" | b"Info"))
    };
    matches!(bytes, [0xff, 0xe0..=0xff, ..]) && [9, 17, 32].into_iter().any(has_tag_after)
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
