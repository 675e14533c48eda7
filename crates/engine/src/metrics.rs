//! What the engine counts for Prometheus. No label comes from a request.

use crate::{Engine, KernelChoice, Role, RoleStatus};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use std::sync::atomic::AtomicU64;

/// Histogram buckets, in seconds. One ends at 0.6, which is the target for the wait for an answer's transcript.
const SECONDS: [f64; 15] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.4, 0.6, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0];

type RoleLabel = [(&'static str, &'static str); 1];

pub struct ByRole(Family<RoleLabel, Histogram>);

impl ByRole {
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
    pub queue_seconds: ByRole,
    pub compute_seconds: ByRole,
    pub batch_size: ByRole,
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
            queue_seconds: ByRole::new(|| Histogram::new(SECONDS)),
            compute_seconds: ByRole::new(|| Histogram::new(SECONDS)),
            batch_size: ByRole::new(|| Histogram::new(exponential_buckets(1.0, 2.0, 8))),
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

impl Engine {
    /// Builds the registry for one scrape, with the gauges' current values.
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("vivad");
        let own = &self.shared.metrics;
        let status = self.status();
        for (name, help, histograms) in [
            ("queue_seconds", "A job's wait for its first step", &own.queue_seconds),
            ("compute_seconds", "The time of one step on the device", &own.compute_seconds),
            ("batch_size", "Jobs in one step", &own.batch_size),
        ] {
            // Each series is created at zero, because Prometheus's `rate` needs a sample from before the first
            // observation.
            self.config.roles().for_each(|role| drop(histograms.of(role)));
            registry.register(name, help, histograms.0.clone());
        }
        let help = "From the end of a live answer to its transcript";
        registry.register("answer_wait_seconds", help, own.answer_wait_seconds.clone());
        let help = "From the end of a live answer to its reply's first chosen token";
        registry.register("reply_wait_seconds", help, own.reply_wait_seconds.clone());
        let help = "Damaged audio that could not be read";
        registry.register("unread_audio_seconds", help, own.unread_audio_seconds.clone());
        if self.config.llm.is_some() {
            status.adapters.iter().map(|one| one.name.as_str()).chain([""]).for_each(|name| drop(own.latency(name)));
            let help = "From a generation's arrival to its first chosen token";
            registry.register("time_to_first_token_seconds", help, own.time_to_first_token_seconds.clone());
            registry.register(
                "generation_seconds",
                "From a generation's arrival to its end",
                own.generation_seconds.clone(),
            );
            let help = "0 while the config's adapters are not those being served";
            registry.register(
                "last_reload_successful",
                help,
                ConstGauge::new(i64::from(status.reload_error.is_none())),
            );
        }
        for (name, help, counter) in [
            ("prompt_tokens", "Tokens in the prompts of finished generations", &own.prompt_tokens),
            ("cached_tokens", "Prompt tokens that the prefix cache served", &own.cached_tokens),
            ("completion_tokens", "Tokens that finished generations wrote", &own.completion_tokens),
            ("draft_tokens", "Draft tokens that the LLM computed", &own.draft_tokens),
            ("accepted_draft_tokens", "Draft tokens that the LLM accepted", &own.accepted_draft_tokens),
            ("preemptions", "Times that a generation gave its KV cache up and waited again", &own.preemptions),
            ("dropped_frames", "Live frames that could not be served in time", &own.dropped_frames),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, value) in [
            ("open_interviews", "Live interviews", status.open_interviews as u64),
            ("memory_used_bytes", "The device's memory in use", status.used_bytes),
            ("memory_budget_bytes", "The memory budget", status.budget_bytes),
            ("kv_tokens_used", "KV cache held by running generations", status.kv_tokens_used as u64),
            ("kv_tokens_capacity", "The size of the KV cache", status.kv_tokens_total as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let by_role = |value: fn(&RoleStatus) -> i64| {
            gauges(status.roles.iter().map(|one| (vec![("role", one.role.to_string())], value(one))))
        };
        registry.register("queued", "Jobs that wait for their first step", by_role(|one| one.queued as i64));
        registry.register("ready", "1 once the role's model is loaded", by_role(|one| one.ready.into()));
        registry.register("healthy", "0 while the role keeps failing", by_role(|one| (!one.failing).into()));
        let is_fallback = |one: &RoleStatus| one.kernels.as_ref().is_some_and(KernelChoice::is_fallback).into();
        registry.register(
            "kernel_fallback",
            "1 if a trial turned the role's fastest kernels down",
            by_role(is_fallback),
        );
        if self.speech.get().is_some() {
            let capacity = ConstGauge::new(self.interview_capacity() as i64);
            registry.register("interview_capacity", "The most interviews that admission lets in", capacity);
        }
        let adapters = status
            .adapters
            .into_iter()
            .map(|one| (vec![("name", one.name), ("digest", one.digest), ("default", one.is_default.to_string())], 1));
        registry.register("adapter", "The adapters being served", gauges(adapters));
        registry
    }
}

type Labels = Vec<(&'static str, String)>;

fn gauges(values: impl Iterator<Item = (Labels, i64)>) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    family
}
