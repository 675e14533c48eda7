//! A token-bucket rate limiter that keeps live priority for real-time audio. A stream that sends faster runs out of
//! credit and is then served like an upload, so that it does not delay the others.

use tokio::time::Instant;

/// The bucket holds `BURST_S` seconds of audio, and refills at `REFILL_RATE` times real time.
const BURST_S: f32 = 90.0;
const REFILL_RATE: f32 = 1.25;

pub struct RateLimiter {
    credit_s: f32,
    at: Instant,
}

impl RateLimiter {
    pub fn new() -> Self {
        Self { credit_s: BURST_S, at: Instant::now() }
    }

    /// Charges `seconds` of audio, and returns whether the stream is still within its rate limit.
    pub fn spend(&mut self, seconds: f32) -> bool {
        let elapsed = std::mem::replace(&mut self.at, Instant::now()).elapsed().as_secs_f32();
        self.credit_s = ((self.credit_s + REFILL_RATE * elapsed).min(BURST_S) - seconds).max(-BURST_S);
        self.credit_s >= 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_stream_over_90_seconds_ahead_loses_its_priority_until_it_slows_down() {
        let mut limiter = RateLimiter::new();
        assert!(limiter.spend(89.0) && !limiter.spend(30.0));
        limiter.at -= Duration::from_secs(30);
        assert!(limiter.spend(1.0));
    }
}
