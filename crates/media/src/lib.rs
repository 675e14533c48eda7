//! Bytes to 16 kHz samples, speech segments and log-mel frames; bytes to pixels.
//!
//! It depends on no other vivad crate. No error here quotes its input.

mod audio;
mod mel;
mod picture;
mod segments;
mod voice;

pub use audio::{AudioError, AudioFormat, LiveAudio, Pcm, Recording, SampleType};
pub use mel::{FRAME_SAMPLES, LogMel};
pub use picture::{Filter, PictureError, Preprocessor, Region};
pub use segments::{Segment, Segmenter};

/// Every decoder delivers mono samples at this rate.
pub const SAMPLE_RATE: usize = 16_000;

pub fn seconds(samples: usize) -> f32 {
    (samples as f64 / SAMPLE_RATE as f64) as f32
}
