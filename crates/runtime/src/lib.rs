//! The device thread, and what all roles share around it: health, the memory plan, errors and metrics.
//!
//! It knows a role only as a [`Runner`] and the [`Task`]s that are sent to it.

mod calibration;
mod done;
mod error;
mod health;
mod inbox;
mod job;
mod memory_budget;
mod metrics;
mod plan;
mod preparation;
mod runner;
mod runtime;
#[cfg(test)]
mod tests;
mod thread;

pub use calibration::Calibration;
pub use done::{Done, Provenance, Timing};
pub use error::{Error, Result};
pub use health::Readiness;
pub use inbox::{DeviceThread, Inbox};
pub use job::{Call, Job, JobOutcome, Pending, Responder, Task, Urgency, tasks};
pub use memory_budget::{BODY_COPIES, MemoryBudget, Reservation};
pub use metrics::Latency;
pub use plan::{CUDA_RUNTIME_BYTES, Footprint, Plan};
pub use preparation::{cores, prepare, prepare_at, prepare_cancellable, spawn_preparation};
pub use runner::{BuildRunner, Runner, ensure_finite, is_finite};
pub use runtime::{Runtime, SchedulerState};
pub use tracing;

/// The span of a call or a reply, with empty fields that the roles fill in.
#[macro_export]
macro_rules! call_span {
    ($name:literal, $($own:tt)*) => {{
        use $crate::tracing::field::Empty;
        $crate::tracing::error_span!(
            $name, $($own)*, model = Empty, adapter = Empty, adapter_digest = Empty, prompt_tokens = Empty,
            cached_tokens = Empty, completion_tokens = Empty
        )
    }};
}
