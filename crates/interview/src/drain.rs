//! After SIGTERM, an interview reads the backlog that its caller has already sent, but stops at real-time audio.

use std::time::Duration;
use tokio::time::Instant;

/// How long the next message is waited for, at most.
const TIMEOUT: Duration = Duration::from_millis(300);
/// Audio that comes this many times as fast as it was spoken is a backlog.
const BACKLOG_SPEED: f32 = 4.0;
/// The share of `server.drain_seconds` after which reading stops, so that what was read can still be answered.
const READING_SHARE: f32 = 0.7;

pub struct Drain {
    patience: Duration,
    deadline: Instant,
}

impl Drain {
    pub fn start(drain_seconds: u64) -> Self {
        let drain = Duration::from_secs(drain_seconds.min(u32::MAX.into()));
        Self { patience: TIMEOUT, deadline: Instant::now() + drain.mul_f32(READING_SHARE) }
    }

    /// When to give up on the next message.
    pub fn until(&self) -> Instant {
        self.deadline.min(Instant::now() + self.patience)
    }

    pub fn is_over(&self) -> bool {
        self.patience.is_zero() || Instant::now() >= self.deadline
    }

    /// Records a message that came after `waited` and held `audio_s` of audio. Waiting uses up patience, and audio
    /// restores it.
    pub fn count(&mut self, waited: Duration, audio_s: f32) {
        self.patience =
            (self.patience + Duration::from_secs_f32(audio_s / BACKLOG_SPEED)).saturating_sub(waited).min(TIMEOUT);
    }
}
