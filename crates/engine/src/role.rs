//! What the four roles have in common.

use serde::Serialize;
use std::{
    fmt,
    ops::Range,
    time::{Duration, Instant},
};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Speech,
    Vision,
    Embedding,
    Llm,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Speech, Self::Vision, Self::Embedding, Self::Llm];

    pub fn name(self) -> &'static str {
        ["speech", "vision", "embedding", "llm"][self as usize]
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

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
    pub(crate) fn start() -> Self {
        Self { arrived: Instant::now(), compute_span: None }
    }

    pub(crate) fn add(&mut self, span: Range<Instant>) {
        let so_far = self.compute_span.take().unwrap_or(span.clone());
        self.compute_span = Some(so_far.start.min(span.start)..so_far.end.max(span.end));
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    pub(crate) fn started(&self) -> Option<Instant> {
        self.compute_span.as_ref().map(|compute_span| compute_span.start)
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
