//! Audio in any supported format, decoded a little at a time.

mod container;
mod demuxer;
mod headers;
mod live;
mod mixer;
mod movie;
mod pcm;
mod places;
mod recording;
mod repair;
mod resample;
mod track;
mod unread;

pub use live::LiveAudio;
pub use pcm::{Pcm, SampleType};
pub use places::{Cut, FilePlace, MAX_HEADER_BYTES};
pub use recording::Recording;

/// A longer jump in a file's times is taken for a damaged timestamp, and is ignored.
const LONGEST_GAP_S: f64 = 600.0;
const RATES: std::ops::RangeInclusive<u32> = 4_000..=384_000;
const MAX_CHANNELS: usize = 64;
const MAX_SEPARATE_CHANNELS: usize = 8;

/// The samples of each channel, all of one length.
pub type Channels = Vec<Vec<f32>>;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mixing {
    /// The channels are averaged into one.
    #[default]
    Mono,
    Separate,
}

#[derive(Clone, Copy, Default)]
pub enum AudioFormat {
    /// A container, which its bytes identify.
    #[default]
    File,
    Pcm(Pcm),
}

#[derive(Debug, thiserror::Error)]
pub enum AudioError {
    #[error("the audio has no bytes")]
    Empty,
    #[error("the audio is not WAV, FLAC, MP3, Ogg, WebM or MP4; for raw PCM, name its encoding")]
    UnknownFormat,
    #[error("the audio is a WebM, MP4, Ogg or FLAC file, and was sent as raw PCM; name no encoding or sample rate")]
    NotPcm,
    #[error("the file has no audio track")]
    NoTrack,
    #[error("the audio's codec is not supported; use PCM, FLAC, ALAC, MP3, Vorbis, Opus or AAC-LC")]
    Codec,
    #[error("the audio is AAC with {0} channels, and AAC is read only in mono or stereo")]
    AacChannels(usize),
    #[error("a file with {0} audio tracks cannot be streamed; send one track, or use Transcribe")]
    StreamedTracks(usize),
    #[error("the file has {0} audio tracks, and the limit is {MAX_SEPARATE_CHANNELS}")]
    Tracks(usize),
    #[error("the audio is damaged: {0}")]
    Damaged(&'static str),
    #[error("an MP4 file with its index last cannot be streamed; send fragmented MP4, or use Transcribe")]
    NeedsSeeking,
    #[error("a sample rate of {0} Hz is outside {RATES:?} Hz")]
    Rate(u32),
    #[error("{0} channels are outside 1..={MAX_CHANNELS}")]
    Channels(usize),
    #[error("the audio has {0} channels, and `separate_channels` takes at most {MAX_SEPARATE_CHANNELS}")]
    SeparateChannels(usize),
    #[error("the audio has samples that are NaN or infinite")]
    NotFinite,
    #[error("the recording runs past {got} s, and `limits.recording_seconds` is {limit}")]
    TooLong { got: u64, limit: u64 },
    #[error("the call was cancelled")]
    Cancelled,
}

/// Interleaved samples at their own rate.
struct Chunk {
    samples: Vec<f32>,
    channels: usize,
    rate: u32,
}

impl Chunk {
    fn new(samples: Vec<f32>, channels: usize, rate: u32) -> Result<Self, AudioError> {
        check_layout(channels, rate)?;
        if !samples.iter().all(|sample| sample.is_finite()) {
            return Err(AudioError::NotFinite);
        }
        Ok(Self { samples, channels, rate })
    }

    fn seconds(&self) -> f64 {
        (self.samples.len() / self.channels) as f64 / f64::from(self.rate)
    }
}

fn check_layout(channels: usize, rate: u32) -> Result<(), AudioError> {
    match (RATES.contains(&rate), (1..=MAX_CHANNELS).contains(&channels)) {
        (false, _) => Err(AudioError::Rate(rate)),
        (_, false) => Err(AudioError::Channels(channels)),
        _ => Ok(()),
    }
}
