//! Keeps live priority for what a person could be saying now. A stream that sends faster runs out of credit and is then
//! served like an upload, so that it does not delay the others.

use tokio::time::Instant;
use vivad_scheduler::policy::Stage;

/// A token bucket.
struct Bucket {
    size: f32,
    refill_a_second: f32,
    credit: f32,
}

impl Bucket {
    fn full(size: f32, refill_a_second: f32) -> Self {
        Self { size, refill_a_second, credit: size }
    }

    fn spend(&mut self, amount: f32, elapsed_s: f32) -> bool {
        self.credit = ((self.credit + self.refill_a_second * elapsed_s).min(self.size) - amount).max(-self.size);
        self.credit >= 0.0
    }
}

pub struct RateLimiter {
    audio_s: Bucket,
    /// Segments, answers and replies, each of which costs something however short it is. Someone who says one word a
    /// second makes three.
    requests: Bucket,
    at: Instant,
}

impl RateLimiter {
    pub fn new() -> Self {
        Self { audio_s: Bucket::full(90.0, 1.25), requests: Bucket::full(60.0, 4.0), at: Instant::now() }
    }

    /// Charges one request, and gives the stage that its work is served at.
    pub fn serve(&mut self, audio_s: f32, stage: Stage) -> Stage {
        if self.spend(audio_s) { stage } else { Stage::Flooding }
    }

    pub fn has_credit(&self) -> bool {
        self.audio_s.credit >= 0.0 && self.requests.credit >= 0.0
    }

    /// Charges one request with `audio_s` of audio, and returns whether the stream is still within its rate limit.
    fn spend(&mut self, audio_s: f32) -> bool {
        let elapsed_s = std::mem::replace(&mut self.at, Instant::now()).elapsed().as_secs_f32();
        let has_audio = self.audio_s.spend(audio_s, elapsed_s);
        self.requests.spend(1.0, elapsed_s) && has_audio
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

    #[test]
    fn short_answers_stay_live_in_real_time_and_not_in_a_flood() {
        let mut limiter = RateLimiter::new();
        for _ in 0..3600 {
            limiter.at -= Duration::from_secs(1);
            assert!(limiter.spend(1.0) && limiter.spend(0.0) && limiter.spend(0.0));
        }
        assert!(!(0..100).all(|_| limiter.spend(0.0)));
    }
}
