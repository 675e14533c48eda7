//! Bytes to 16 kHz samples, speech segments and log-mel frames; bytes to pixels.
//!
//! It depends on no other vivad crate. No error here quotes its input.

mod audio;
mod channels;
mod crosstalk;
mod dropouts;
mod foreground;
mod mel;
mod picture;
mod segment;
mod segmenter;
mod voice;

pub use audio::{
    AudioError, AudioFormat, Channels, Cut, FilePlace, LiveAudio, MAX_HEADER_BYTES, Mixing, Pcm, Recording, SampleType,
};
pub use channels::Segmenters;
pub use foreground::{Foreground, Levels, Stretch};
pub use mel::{FRAME_SAMPLES, LogMel};
pub use picture::{Filter, Image, Picture, PictureError, Preprocessor, Region};
pub use segment::{SHORTEST_PAUSE, Segment};
pub use segmenter::Segmenter;

/// Every decoder delivers samples at this rate.
pub const SAMPLE_RATE: usize = 16_000;

pub fn seconds(samples: usize) -> f32 {
    (samples as f64 / SAMPLE_RATE as f64) as f32
}
