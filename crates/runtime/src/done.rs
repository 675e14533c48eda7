//! A result, with the weights that produced it and the time that it took.

use serde::Serialize;
use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// Which weights produced a result.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Provenance {
    pub model: String,
    pub revision: String,
    pub precision: String,
    pub adapter: String,
    pub adapter_digest: String,
    pub engine: &'static str,
    /// The type of the LLM's KV cache. Empty for the other roles.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub kv_cache: &'static str,
}

/// When a call arrived, and from when to when the device worked on it.
#[derive(Clone, Debug)]
pub struct Timing {
    arrived: Instant,
    compute_span: Option<Range<Instant>>,
}

impl Timing {
    pub fn start() -> Self {
        Self { arrived: Instant::now(), compute_span: None }
    }

    pub fn add(&mut self, span: Range<Instant>) {
        let so_far = self.compute_span.take().unwrap_or(span.clone());
        self.compute_span = Some(so_far.start.min(span.start)..so_far.end.max(span.end));
    }

    pub fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn queue_ms(&self) -> f32 {
        self.compute_span
            .as_ref()
            .map_or(0.0, |compute_span| (compute_span.start - self.arrived).as_secs_f32() * 1000.0)
    }

    pub fn compute_ms(&self) -> f32 {
        self.compute_span
            .as_ref()
            .map_or(0.0, |compute_span| (compute_span.end - compute_span.start).as_secs_f32() * 1000.0)
    }
}

#[derive(Debug)]
pub struct Done<T> {
    pub value: T,
    pub provenance: Provenance,
    pub timing: Timing,
}
