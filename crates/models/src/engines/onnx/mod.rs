//! Encoders through ONNX Runtime, whose library is loaded when a config first asks for it.

mod sentences;
mod vit;

pub use sentences::Sentences;
pub use vit::Vit;

use super::{Placement, Source};
use anyhow::{Context, Result, anyhow};
use ort::{
    environment::Environment,
    ep::{ArenaExtendStrategy, CUDA, cuda::ConvAlgorithmSearch},
    session::{Session, builder::BuilderResult},
    value::Outlet,
};
use std::sync::{Arc, LazyLock};
use vivad_ops::Target;

const LIBRARY_ADVICE: &str = "install it with `pip install onnxruntime` (for a GPU, `onnxruntime-gpu`), and set \
                              ORT_DYLIB_PATH to the package's capi/libonnxruntime.so.*";

static ENVIRONMENT: LazyLock<Result<Environment>> = LazyLock::new(|| {
    let path = std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty());
    let builder = ort::init_from(path.unwrap_or("libonnxruntime.so".into()))
        .map_err(|error| anyhow!("ONNX Runtime is missing ({error}); {LIBRARY_ADVICE}"))?;
    // Only vivad's own lines are logged.
    Ok(builder.with_telemetry(false).with_logger(Arc::new(|_, _, _, _, _| ())).build()?)
});

fn open(source: Source, Placement { device, bytes }: Placement) -> Result<Session> {
    let plain = |built: BuilderResult| built.map_err(|error| anyhow!("{error}"));
    let builder = Session::builder(ENVIRONMENT.as_ref().map_err(|error| anyhow!("{error}"))?)?;
    // Spinning is off, because idle threads would take the cores that the next step needs. Memory patterns are off,
    // because ONNX Runtime would keep one for every batch shape.
    let builder = plain(plain(builder.with_intra_threads(device.cpu_threads()))?.with_intra_op_spinning(false))?;
    let mut builder = plain(builder.with_memory_pattern(false))?;
    if device.target() == Target::Cuda {
        let cuda = CUDA::default()
            .with_memory_limit(bytes)
            .with_arena_extend_strategy(ArenaExtendStrategy::SameAsRequested)
            .with_conv_algorithm_search(ConvAlgorithmSearch::Heuristic);
        builder = plain(builder.with_execution_providers([cuda.build().error_on_failure()]))
            .context("ONNX Runtime cannot use the GPU; it needs the library of `onnxruntime-gpu`, and cuDNN")?;
    }
    let session = match source {
        Source::File(path) => builder.commit_from_file(path),
        Source::Memory(bytes) => builder.commit_from_memory(bytes),
    };
    session.context("ONNX Runtime cannot read it; it may be cut off or damaged")
}

/// The name of the first input or output that has this rank, and whose name `passes` accepts.
fn find(outlets: &[Outlet], rank: usize, passes: impl Fn(&str) -> bool) -> Option<String> {
    let has_rank = |outlet: &&Outlet| outlet.dtype().tensor_shape().is_some_and(|shape| shape.len() == rank);
    outlets.iter().filter(has_rank).map(Outlet::name).find(|name| passes(name)).map(Into::into)
}

fn names(outlets: &[Outlet]) -> Vec<&str> {
    outlets.iter().map(Outlet::name).collect()
}
