//! A whole recording, held as its bytes. It may be several files end to end, as after a page's reload.

use super::{
    AudioError, AudioFormat, Channels, MAX_SEPARATE_CHANNELS, Mixing,
    container::Container,
    headers::{self, Search},
    track::Track,
    unread::Unread,
};
use bytes::Bytes;
use std::collections::VecDeque;

/// Several tracks are read this many samples at a time.
const PIECE: usize = 4096;

/// A file with several audio tracks has each as one channel.
pub struct Recording {
    /// Each track, with those of its samples that the others have not reached.
    tracks: Vec<(Track, Vec<f32>)>,
    mixing: Mixing,
    unread_s: f32,
}

impl Recording {
    /// Validates the recording by decoding it once and discarding the samples, so that an unreadable or overlong one
    /// costs no model time.
    pub fn open(bytes: Bytes, format: AudioFormat, mixing: Mixing, max_seconds: u64) -> Result<Self, AudioError> {
        Self::open_unless(bytes, format, mixing, max_seconds, || false)
    }

    /// Opens a recording as [`Self::open`] does, but stops with an error as soon as `is_cancelled` returns true.
    pub fn open_unless(
        bytes: Bytes,
        format: AudioFormat,
        mixing: Mixing,
        max_seconds: u64,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Self, AudioError> {
        if bytes.is_empty() {
            return Err(AudioError::Empty);
        }
        let files = if matches!(format, AudioFormat::File) { split_files(bytes) } else { [bytes].into() };
        let count = count_tracks(&files[0], format)?;
        let own_mixing = if count > 1 { Mixing::Mono } else { mixing };
        let open = |number, unread: &Unread| Track::open(files.clone(), format, number, own_mixing, unread);
        let mut tracks = Vec::new();
        let mut unread_s = 0.0;
        for number in 0..count {
            let lost = Unread::default();
            match open(number, &lost)?.validate(max_seconds, &is_cancelled) {
                // A phone stores its sound a second time, in a spatial format.
                Err(AudioError::Codec | AudioError::AacChannels(_)) if number > 0 => continue,
                validated => validated?,
            }
            unread_s = lost.take().max(unread_s);
            tracks.push((open(number, &Unread::default())?, Vec::new()));
        }
        Ok(Self { tracks, mixing, unread_s })
    }

    /// The seconds that cannot be read.
    pub fn unread_s(&self) -> f32 {
        self.unread_s
    }

    /// The next samples, or `None` at the end.
    pub fn read(&mut self) -> Result<Option<Channels>, AudioError> {
        if let [(only, _)] = &mut self.tracks[..] {
            return only.read();
        }
        for (track, waiting) in &mut self.tracks {
            while waiting.len() < PIECE
                && let Some(samples) = track.read()?
            {
                waiting.extend(samples.concat());
            }
        }
        let length = self.tracks.iter().map(|(_, waiting)| waiting.len().min(PIECE)).max().unwrap_or(0);
        let take = |(_, waiting): &mut (Track, Vec<f32>)| {
            waiting.resize(waiting.len().max(length), 0.0);
            waiting.drain(..length).collect()
        };
        let channels: Channels = self.tracks.iter_mut().map(take).collect();
        let mean = |at: usize| channels.iter().map(|samples| samples[at]).sum::<f32>() / channels.len() as f32;
        Ok(match self.mixing {
            _ if length == 0 => None,
            Mixing::Mono => Some(vec![(0..length).map(mean).collect()]),
            Mixing::Separate => Some(channels),
        })
    }

    /// All the samples of the first channel, which is the only one unless channels are kept separate.
    pub fn read_all(mut self) -> Result<Vec<f32>, AudioError> {
        let mut all = Vec::new();
        while let Some(channels) = self.read()? {
            all.extend(channels.into_iter().take(1).flatten());
        }
        Ok(all)
    }
}

/// A file that cannot be opened counts as one track, whose reading then says why.
fn count_tracks(file: &Bytes, format: AudioFormat) -> Result<usize, AudioError> {
    let opened = matches!(format, AudioFormat::File).then(|| Container::open_file(file.clone(), 0, &Unread::default()));
    match opened.and_then(Result::ok).map_or(1, |container| container.tracks().max(1)) {
        count if count > MAX_SEPARATE_CHANNELS => Err(AudioError::Tracks(count)),
        count => Ok(count),
    }
}

fn split_files(mut bytes: Bytes) -> VecDeque<Bytes> {
    /// A recording is split into at most this many files. The rest is read as one, as far as the demuxer gets.
    const MAX_FILES: usize = 4096;
    let mut files = VecDeque::new();
    while let Search::Found(at) = headers::find_file(&bytes, 1)
        && files.len() + 1 < MAX_FILES
    {
        files.push_back(bytes.split_to(at));
    }
    files.push_back(bytes);
    for mut file in std::mem::take(&mut files) {
        while let Some(at) = headers::find_sequel(&file).filter(|_| files.len() + 1 < MAX_FILES) {
            files.push_back(file.split_to(at));
        }
        files.push_back(file);
    }
    let mend = |file: Bytes| {
        if !file.starts_with(b"RIFF") {
            return file;
        }
        let mut mended = Vec::from(file);
        headers::mend_wav(&mut mended);
        mended.into()
    };
    files.into_iter().map(mend).collect()
}
