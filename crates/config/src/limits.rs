//! What one call may ask for.

use super::Size;
use serde::Deserialize;
use std::num::NonZeroUsize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub request_size: Size,
    pub recording_seconds: u64,
    pub image_megapixels: f64,
    pub crops: usize,
    pub texts: usize,
    pub passages: usize,
    pub schema_size: Size,
    pub schema_depth: usize,
    pub sources_size: Size,
    /// The most tokens in one reply. `None` leaves it the rest of the context.
    pub reply_tokens: Option<NonZeroUsize>,
    pub idle_seconds: u64,
    /// The most calls that each role may have open, whether running or waiting.
    pub open_calls: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_size: Size(64 << 20),
            recording_seconds: 7200,
            image_megapixels: 40.0,
            crops: 256,
            texts: 2048,
            passages: 16_384,
            schema_size: Size(256 << 10),
            schema_depth: 64,
            sources_size: Size(256 << 10),
            reply_tokens: None,
            idle_seconds: 300,
            open_calls: 256,
        }
    }
}
