//! Wire types to the engine's, and back.

mod checkpoint;
pub mod embedding;
pub mod generation;
pub mod interview;
pub mod speech;
pub mod vision;

use vivad_engine::{Done, Error, Priority, Provenance, Result, Span};
use vivad_proto as proto;

pub fn provenance(provenance: &Provenance) -> proto::Provenance {
    let Provenance { model, revision, precision, adapter, adapter_digest, engine, kv_cache } = provenance.clone();
    proto::Provenance {
        model,
        revision,
        adapter,
        adapter_digest,
        precision,
        engine: engine.into(),
        kv_cache: kv_cache.into(),
    }
}

pub fn origin<T>(done: &Done<T>) -> (Option<proto::Provenance>, Option<proto::Timing>) {
    (
        Some(provenance(&done.provenance)),
        Some(proto::Timing { queue_ms: done.timing.queue_ms(), compute_ms: done.timing.compute_ms() }),
    )
}

pub fn priority(value: i32) -> Result<Priority> {
    Ok(match known(value, "priority")? {
        proto::Priority::Unspecified => Priority::Normal,
        proto::Priority::Background => Priority::Background,
    })
}

/// A value from a later version of the interface is refused, rather than read as the default.
fn known<T: TryFrom<i32>>(value: i32, field: &str) -> Result<T> {
    T::try_from(value).map_err(|_| Error::Invalid(format!("`{field}` has the unknown value {value}")))
}

/// Its start and end in code points, and then in UTF-16.
fn offsets(Span { points, utf16 }: &Span) -> [u32; 4] {
    [points.start, points.end, utf16.start, utf16.end].map(|offset| offset as u32)
}

fn unless_zero(value: u32) -> Option<usize> {
    (value > 0).then_some(value as usize)
}
