//! What a turn costs outside the device's steps.

/// Times in milliseconds. The host is taken to have a core free for each piece of this work.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The log-mel frames of a second of speech.
    pub mel_ms: f64,
    /// Word times from the attention of a segment of 20 s. They grow with the square of its length.
    pub word_times_ms: f64,
    /// From a transcript to its reply's job, for a prompt of no length, and for each 1,000 tokens.
    pub reply_ms: [f64; 2],
    /// A sampled token's trip to the thread that follows its grammar, and back. It is charged to every reply.
    pub token_trip_ms: f64,
    /// Finding the face in a frame of 640 by 480 pixels. An EPYC takes 9 ms, and the rest allows for a slower host.
    pub face_ms: f64,
    /// One segment in this many is decoded twice, as a retry or for speech that was skipped.
    pub segments_for_a_retry: usize,
}

impl Host {
    /// `cargo bench --bench host` on a Xeon at 2.6 GHz. Turbo decoded 2 of 67 segments of read speech twice.
    pub const MEASURED: Self = Self {
        mel_ms: 0.5,
        word_times_ms: 14.0,
        reply_ms: [4.0, 0.15],
        token_trip_ms: 0.2,
        face_ms: 15.0,
        segments_for_a_retry: 33,
    };
}
