//! The parts of a model whose kernels are chosen apart, and the paths that each could take.

use crate::{
    Architecture, ModelSpec,
    config::{Kernels, ModelEngine},
};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use vivad_models::{llm, sentence, vit, whisper};
use vivad_ops::{
    KernelPath::{self, Fused, FusedGraphs, Plain},
    KvType,
};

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
    /// The model's parts, in the order of [`ModelSpec::set_kernels`]. A model on an external engine has none.
    pub fn of(spec: &ModelSpec, allowed: Kernels) -> Result<Vec<Self>> {
        let part = |name, subject, paths: &[KernelPath], obstacle: Option<&'static str>| {
            let limit = if allowed == Kernels::Plain { Some("`device.kernels` says so") } else { obstacle };
            Self { name, subject, paths: if limit.is_some() { vec![Plain] } else { paths.into() }, limit }
        };
        let misaligned = |depths: &[usize]| {
            let is_misaligned = depths.iter().any(|depth| !depth.is_multiple_of(8));
            is_misaligned.then_some("the fused matmuls take only widths that are multiples of 8")
        };
        let is_w8a8 = spec.precision.is_eight_bit();
        let with_graphs = &[FusedGraphs, Fused, Plain];
        Ok(match &spec.architecture {
            _ if spec.engine() != ModelEngine::Candle => Vec::new(),
            Architecture::Ggml(_) => Vec::new(),
            Architecture::Speech(model) => {
                let obstacle = misaligned(&model.matmul_depths());
                let encoder = Subject::SpeechEncoder { model: model.clone(), is_w8a8 };
                let decoder = Subject::SpeechDecoder { model: model.clone(), is_w8a8 };
                vec![
                    part("encoder", encoder, &[Fused, Plain], obstacle),
                    part("decoder", decoder, with_graphs, obstacle),
                ]
            }
            Architecture::Vision(model) => {
                let subject = Subject::Vision { model: model.with_layers(model.stack.layers), is_w8a8 };
                vec![part("ViT", subject, with_graphs, misaligned(&model.matmul_depths()))]
            }
            Architecture::Embedding(model, _) => {
                let subject = Subject::Embedding { model: model.clone(), is_w8a8 };
                vec![part("embedder", subject, &[Fused, Plain], misaligned(&[model.stack.intermediate_size]))]
            }
            Architecture::Llm(model) => {
                let checkpoint = spec.checkpoint()?;
                let types = llm::matrix_types(model, checkpoint)?.iter().map(|dtype| format!("{dtype:?}")).collect();
                let subject =
                    Subject::Llm { model: model.clone(), int8_kv: spec.llm_options.kv_type == KvType::Int8, types };
                vec![part("LLM", subject, with_graphs, llm::fused_obstacle(model, &spec.llm_options, checkpoint))]
            }
        })
    }
}
