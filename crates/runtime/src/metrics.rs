//! What the server counts for Prometheus. No label comes from a request.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use std::sync::atomic::AtomicU64;
use vivad_config::{Config, Role};

/// Histogram buckets, in seconds. One ends at 0.6, which is the target for the wait for an answer's transcript.
const SECONDS: [f64; 15] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.4, 0.6, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0];

type RoleLabel = [(&'static str, &'static str); 1];

pub struct RoleHistograms(Family<RoleLabel, Histogram>);

impl RoleHistograms {
    fn new(histogram: fn() -> Histogram) -> Self {
        Self(Family::new_with_constructor(histogram))
    }

    pub fn of(&self, role: Role) -> Histogram {
        self.0.get_or_create_owned(&[("role", role.name())])
    }
}

type ByAdapter = Family<[(&'static str, String); 1], Histogram>;

/// One adapter's latency histograms, measured from a call's arrival.
pub struct Latency {
    pub first_token: Histogram,
    pub whole_call: Histogram,
}

pub struct Metrics {
    pub queue_seconds: RoleHistograms,
    pub compute_seconds: RoleHistograms,
    pub batch_size: RoleHistograms,
    pub answer_wait_seconds: Histogram,
    pub reply_wait_seconds: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub completion_tokens: Counter,
    pub draft_tokens: Counter,
    pub accepted_draft_tokens: Counter,
    pub preemptions: Counter,
    pub dropped_frames: Counter,
    pub unread_audio_seconds: Counter<f64, AtomicU64>,
    time_to_first_token_seconds: ByAdapter,
    generation_seconds: ByAdapter,
}

impl Metrics {
    /// An empty name is the base model.
    pub fn latency(&self, adapter: &str) -> Latency {
        let label = [("adapter", if adapter.is_empty() { "base" } else { adapter }.to_owned())];
        Latency {
            first_token: self.time_to_first_token_seconds.get_or_create_owned(&label),
            whole_call: self.generation_seconds.get_or_create_owned(&label),
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            queue_seconds: RoleHistograms::new(|| Histogram::new(SECONDS)),
            compute_seconds: RoleHistograms::new(|| Histogram::new(SECONDS)),
            batch_size: RoleHistograms::new(|| Histogram::new(exponential_buckets(1.0, 2.0, 8))),
            answer_wait_seconds: Histogram::new(SECONDS),
            reply_wait_seconds: Histogram::new(SECONDS),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            completion_tokens: Counter::default(),
            draft_tokens: Counter::default(),
            accepted_draft_tokens: Counter::default(),
            preemptions: Counter::default(),
            dropped_frames: Counter::default(),
            unread_audio_seconds: Counter::default(),
            time_to_first_token_seconds: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            generation_seconds: Family::new_with_constructor(|| Histogram::new(SECONDS)),
        }
    }
}

impl Metrics {
    /// `adapters` are the names of those being served.
    pub fn register<'a>(&self, registry: &mut Registry, config: &Config, adapters: impl Iterator<Item = &'a str>) {
        for (name, help, histograms) in [
            ("queue_seconds", "A job's wait for its first step", &self.queue_seconds),
            ("compute_seconds", "The time of one step on the device", &self.compute_seconds),
            ("batch_size", "Jobs in one step", &self.batch_size),
        ] {
            // Each series is created at zero, because Prometheus's `rate` needs a sample from before the first
            // observation.
            for role in config.roles() {
                histograms.of(role);
            }
            registry.register(name, help, histograms.0.clone());
        }
        let help = "From the end of a live answer to its transcript";
        registry.register("answer_wait_seconds", help, self.answer_wait_seconds.clone());
        let help = "From the end of a live answer to its reply's first chosen token";
        registry.register("reply_wait_seconds", help, self.reply_wait_seconds.clone());
        let help = "Damaged audio that could not be read";
        registry.register("unread_audio_seconds", help, self.unread_audio_seconds.clone());
        if config.llm.is_some() {
            for name in adapters.chain([""]) {
                self.latency(name);
            }
            let help = "From a generation's arrival to its first chosen token";
            registry.register("time_to_first_token_seconds", help, self.time_to_first_token_seconds.clone());
            registry.register(
                "generation_seconds",
                "From a generation's arrival to its end",
                self.generation_seconds.clone(),
            );
        }
        for (name, help, counter) in [
            ("prompt_tokens", "Tokens in the prompts of finished generations", &self.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache served", &self.cached_tokens),
            ("completion_tokens", "Tokens that finished generations wrote", &self.completion_tokens),
            ("draft_tokens", "Draft tokens that the LLM computed", &self.draft_tokens),
            ("accepted_draft_tokens", "Draft tokens that the LLM accepted", &self.accepted_draft_tokens),
            ("preemptions", "Times that a generation gave its KV cache up and waited again", &self.preemptions),
            ("dropped_frames", "Live frames that could not be served in time", &self.dropped_frames),
        ] {
            registry.register(name, help, counter.clone());
        }
    }
}
