//! Audio in any supported format, decoded a little at a time.

mod container;
mod headers;
mod live;
mod pcm;
mod recording;
mod resample;

pub use live::LiveAudio;
pub use pcm::{Pcm, SampleType};
pub use recording::Recording;

const RATES: std::ops::RangeInclusive<u32> = 4_000..=384_000;
const MAX_CHANNELS: usize = 64;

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
    #[error("the file has no audio track")]
    NoTrack,
    #[error("the audio's codec is not supported; use PCM, FLAC, MP3, Vorbis, Opus or AAC-LC")]
    Codec,
    #[error("the audio is damaged: {0}")]
    Damaged(&'static str),
    #[error("an MP4 file with its index last cannot be streamed; send fragmented MP4, or use Transcribe")]
    NeedsSeeking,
    #[error("a sample rate of {0} Hz is outside {RATES:?} Hz")]
    Rate(u32),
    #[error("{0} channels are outside 1..={MAX_CHANNELS}")]
    Channels(usize),
    #[error("the audio has samples that are NaN or infinite")]
    NotFinite,
    #[error("the recording runs past {got} s, and `limits.recording_seconds` is {limit}")]
    TooLong { got: u64, limit: u64 },
}

/// Mono samples at their own rate.
struct Chunk {
    samples: Vec<f32>,
    rate: u32,
}

impl Chunk {
    fn mix(interleaved: &[f32], channels: usize, rate: u32) -> Result<Self, AudioError> {
        check_layout(channels, rate)?;
        if !interleaved.iter().all(|sample| sample.is_finite()) {
            return Err(AudioError::NotFinite);
        }
        // Lossy codecs overshoot a little. Far larger values would overflow the spectrum.
        let mean = |frame: &[f32]| frame.iter().map(|sample| sample.clamp(-4.0, 4.0)).sum::<f32>() / channels as f32;
        Ok(Self { samples: interleaved.chunks_exact(channels).map(mean).collect(), rate })
    }
}

fn check_layout(channels: usize, rate: u32) -> Result<(), AudioError> {
    match (RATES.contains(&rate), (1..=MAX_CHANNELS).contains(&channels)) {
        (false, _) => Err(AudioError::Rate(rate)),
        (_, false) => Err(AudioError::Channels(channels)),
        _ => Ok(()),
    }
}
