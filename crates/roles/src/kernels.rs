//! The parts of a model whose kernels are chosen apart, and the paths that each could take.

use serde::{Deserialize, Serialize};
use vivad_models::{llm, sentence, vit, whisper};
use vivad_ops::KernelPath::{self, Fused, FusedGraphs, Plain};

/// All that a trial needs to build a part's shapes with seeded weights.
#[derive(Clone, Deserialize, Serialize)]
pub enum Subject {
    SpeechEncoder {
        model: whisper::Config,
        is_w8a8: bool,
    },
    SpeechDecoder {
        model: whisper::Config,
        is_w8a8: bool,
    },
    Vision {
        model: vit::Config,
        is_w8a8: bool,
    },
    Embedding {
        model: sentence::Config,
        is_w8a8: bool,
    },
    /// `types` names the types that the matrices are stored in, as ggml does.
    Llm {
        model: llm::Config,
        int8_kv: bool,
        types: Vec<String>,
    },
}

pub struct Part {
    pub name: &'static str,
    pub subject: Subject,
    /// The fastest first.
    pub paths: Vec<KernelPath>,
    /// Why the plain path is the only one.
    pub limit: Option<&'static str>,
}

impl Part {
    pub(crate) fn new(name: &'static str, subject: Subject, has_graphs: bool, limit: Option<&'static str>) -> Self {
        let paths = if has_graphs { vec![FusedGraphs, Fused, Plain] } else { vec![Fused, Plain] };
        Self { name, subject, paths, limit }
    }
}

/// Why dense matmuls of these depths cannot be fused, if they cannot.
pub(crate) fn misaligned(depths: &[usize]) -> Option<&'static str> {
    let is_misaligned = depths.iter().any(|depth| !depth.is_multiple_of(8));
    is_misaligned.then_some("the fused matmuls take only widths that are multiples of 8")
}
