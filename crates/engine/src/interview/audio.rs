//! Decodes an interview's bytes to samples, and tracks the position of each piece in its file.

use crate::{AudioFormat, Error, Result};
use tokio::task::spawn_blocking;
use vivad_media::{AudioError, Channels, LiveAudio, Mixing, SAMPLE_RATE};

pub struct Audio {
    /// `None` while it decodes on another thread, and after an error.
    decoder: Option<LiveAudio>,
    place: FilePlace,
    /// Samples still to skip in the first file, because the stream that this one resumes has already answered them.
    skip: usize,
}

#[derive(Clone, Copy, Default)]
pub struct FilePlace {
    /// The stream's bytes before the file.
    pub offset: u64,
    /// The file's samples before this place.
    pub samples: usize,
}

/// About a second of audio.
pub struct Decoded {
    pub pieces: Vec<(FilePlace, Channels)>,
    pub unread_s: f32,
    /// Whether there may be more. The pieces before an error are good.
    pub has_more: Result<bool>,
}

impl Audio {
    pub fn new(format: AudioFormat, mixing: Mixing, skip: usize) -> Result<Self> {
        Ok(Self { decoder: Some(LiveAudio::new(format, mixing)?), place: FilePlace::default(), skip })
    }

    /// Applies `first` to the decoder, and then decodes about a second of audio.
    pub async fn decode(&mut self, first: Option<impl FnOnce(&mut LiveAudio) + Send + 'static>) -> Result<Decoded> {
        let Some(mut decoder) = self.decoder.take() else {
            return Ok(Decoded { pieces: Vec::new(), unread_s: 0.0, has_more: Ok(false) });
        };
        let (pieces, has_more, mut decoder) = spawn_blocking(move || {
            first.into_iter().for_each(|first| first(&mut decoder));
            let mut pieces = Vec::new();
            let has_more = read_a_second(&mut decoder, &mut pieces);
            (pieces, has_more, decoder)
        })
        .await?;
        let unread_s = decoder.take_unread_s();
        self.decoder = has_more.is_ok().then_some(decoder);
        let pieces = pieces.into_iter().map(|(offset, channels)| self.place(offset, channels)).collect();
        Ok(Decoded {
            pieces,
            unread_s: if self.skip > 0 { 0.0 } else { unread_s },
            has_more: has_more.map_err(Error::from),
        })
    }

    fn place(&mut self, file_offset: u64, mut channels: Channels) -> (FilePlace, Channels) {
        if file_offset != self.place.offset {
            self.place = FilePlace { offset: file_offset, samples: 0 };
            self.skip = 0;
        }
        let length = channels.first().map_or(0, Vec::len);
        let skipped = self.skip.min(length);
        channels.iter_mut().for_each(|samples| drop(samples.drain(..skipped)));
        let place = FilePlace { samples: self.place.samples + skipped, ..self.place };
        self.skip -= skipped;
        self.place.samples += length;
        (place, channels)
    }

    /// Nothing more is decoded.
    pub fn abandon(&mut self) {
        self.decoder = None;
    }
}

/// Decodes about a second of audio into `pieces`, each with its file's offset. Returns whether there may be more.
fn read_a_second(decoder: &mut LiveAudio, pieces: &mut Vec<(u64, Channels)>) -> Result<bool, AudioError> {
    let mut samples = 0;
    while samples < SAMPLE_RATE {
        let Some(channels) = decoder.read()? else { return Ok(false) };
        samples += channels.first().map_or(0, Vec::len);
        pieces.push((decoder.file_offset(), channels));
    }
    Ok(true)
}
