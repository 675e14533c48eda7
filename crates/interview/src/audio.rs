//! Decodes an interview's bytes to samples, and tracks the position of each piece in its file.

use crate::Checkpoint;
use bytes::Bytes;
use tokio::task::spawn_blocking;
use vivad_media::{AudioError, AudioFormat, Channels, FilePlace, LiveAudio, Mixing, SAMPLE_RATE};
use vivad_runtime::{Error, Result};

pub struct Audio {
    /// The interview's audio bytes so far, counted over all of its streams.
    pub offset: u64,
    /// `None` while it decodes on another thread, and after an error.
    decoder: Option<LiveAudio>,
    /// Turns the decoder's offsets, which begin at the checkpoint's header, into the interview's.
    first_offset: u64,
    /// The samples of the first file that earlier streams have answered.
    skip: usize,
    /// Where an earlier stream's caller ended an answer, until that byte has come again.
    ended_at_offset: Option<u64>,
}

pub fn samples(seconds: f64) -> usize {
    (seconds * SAMPLE_RATE as f64).round() as usize
}

/// About a second of audio.
pub struct Decoded {
    pub pieces: Vec<(FilePlace, Channels)>,
    pub unread_s: f32,
    /// Whether there may be more. The pieces before an error are good.
    pub has_more: Result<bool>,
}

impl Audio {
    pub fn new(format: AudioFormat, mixing: Mixing, checkpoint: &Checkpoint) -> Result<Self> {
        let start = &checkpoint.open_answer;
        let mut decoder = LiveAudio::new(format, mixing)?;
        decoder.feed(start.header.clone());
        Ok(Self {
            offset: checkpoint.audio_offset,
            decoder: Some(decoder),
            first_offset: checkpoint.audio_offset.wrapping_sub(start.header.len() as u64),
            skip: samples(start.skip_s),
            ended_at_offset: start.ended_at_offset,
        })
    }

    /// Counts the piece, and gives what feeds it to the decoder.
    pub fn feeding(&mut self, mut piece: Bytes) -> impl FnOnce(&mut LiveAudio) + Send + use<> {
        let start = self.offset;
        self.offset = start.saturating_add(piece.len() as u64);
        let ended_at = self.ended_at_offset.take_if(|at| *at <= self.offset);
        move |decoder| {
            if let Some(at) = ended_at {
                decoder.feed(piece.split_to(at.saturating_sub(start) as usize));
                decoder.end_answer();
            }
            decoder.feed(piece);
        }
    }

    /// Applies `first` to the decoder, and then decodes about a second of audio.
    pub async fn decode(&mut self, first: Option<impl FnOnce(&mut LiveAudio) + Send + 'static>) -> Result<Decoded> {
        let Some(mut decoder) = self.decoder.take() else {
            return Ok(Decoded { pieces: Vec::new(), unread_s: 0.0, has_more: Ok(false) });
        };
        let (pieces, has_more, mut decoder) = spawn_blocking(move || {
            if let Some(first) = first {
                first(&mut decoder);
            }
            let mut pieces = Vec::new();
            let has_more = read_a_second(&mut decoder, &mut pieces);
            (pieces, has_more, decoder)
        })
        .await?;
        let unread_s = decoder.take_unread_s();
        self.decoder = has_more.is_ok().then_some(decoder);
        let pieces = pieces.into_iter().map(|(place, channels)| self.without_skipped(place, channels)).collect();
        Ok(Decoded {
            pieces,
            unread_s: if self.skip > 0 || self.ended_at_offset.is_some() { 0.0 } else { unread_s },
            has_more: has_more.map_err(Error::from),
        })
    }

    fn without_skipped(&mut self, mut place: FilePlace, mut channels: Channels) -> (FilePlace, Channels) {
        if place.file_offset > 0 {
            self.skip = 0;
        }
        let skipped = self.skip.min(channels.first().map_or(0, Vec::len));
        for samples in &mut channels {
            samples.drain(..skipped);
        }
        self.skip -= skipped;
        place.samples += skipped;
        place.cut.offset = place.cut.offset.wrapping_add(self.first_offset);
        (place, channels)
    }

    /// Nothing more is decoded.
    pub fn abandon(&mut self) {
        self.decoder = None;
    }
}

/// Decodes about a second of audio into `pieces`, each with its place. Returns whether there may be more.
fn read_a_second(decoder: &mut LiveAudio, pieces: &mut Vec<(FilePlace, Channels)>) -> Result<bool, AudioError> {
    let mut samples = 0;
    while samples < SAMPLE_RATE {
        let Some(channels) = decoder.read()? else { return Ok(false) };
        samples += channels.first().map_or(0, Vec::len);
        pieces.push((decoder.place().clone(), channels));
    }
    Ok(true)
}
