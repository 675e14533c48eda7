//! A model that an external engine (whisper.cpp or ONNX Runtime) runs: its file, and the memory that the engine takes.

use crate::{
    Architecture, Files, Role,
    config::{ModelEngine, Runner},
    device::Model,
    files::Kind,
};
use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use vivad_models::engines::{HAS_ONNX, HAS_WHISPER_CPP, Placement, Source};
use vivad_ops::{Device, Target};
use vivad_scheduler::{MAX_CROPS, MAX_TEXT_TOKENS};

/// Where Optimum saves a graph, and where repositories on the hub keep it.
const ONNX_FILES: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
/// An estimate of the GPU memory for an external engine's own cuBLAS and cuDNN handles and kernels.
const CUDA_HANDLES_BYTES: usize = 300 << 20;

pub struct ExternalModel {
    pub engine: ModelEngine,
    pub path: PathBuf,
    file_bytes: usize,
}

pub fn ensure_built(engine: ModelEngine) -> Result<()> {
    let name = engine.name();
    let built = [true, HAS_WHISPER_CPP, HAS_ONNX][engine as usize];
    ensure!(built, "this vivad was built without the `{name}` engine; build it with `--features {name}`");
    Ok(())
}

impl ExternalModel {
    pub fn find(role: Role, files: &Files, Runner { engine, file, .. }: Runner) -> Result<Self> {
        let (path, data) = match (files.single_file(), file, engine) {
            (Some(path), ..) => (path.to_owned(), None),
            (_, Some(file), ModelEngine::WhisperCpp) => (files.path(file)?, None),
            (_, None, ModelEngine::WhisperCpp) => bail!("name the ggml file within {} in `{role}.file`", files.name),
            _ => {
                let name = match file {
                    Some(file) => file,
                    None => usual_graph(files)?.with_context(|| {
                        format!("{} has none of {ONNX_FILES:?}; name its graph in `{role}.file`", files.name)
                    })?,
                };
                // Optimum keeps a large graph's weights beside it.
                (files.path(name)?, files.find(&format!("{name}_data"))?)
            }
        };
        let kind = Kind::of(&path)?;
        let wanted = if engine == ModelEngine::Onnx { Kind::Onnx } else { Kind::Ggml };
        ensure!(kind == wanted, "`{}` cannot run {}: it is {kind}", engine.name(), path.display());
        let sizes = data.iter().chain([&path]).map(|path| Ok(path.metadata()?.len() as usize));
        Ok(Self { engine, file_bytes: sizes.sum::<Result<_>>()?, path })
    }

    pub fn weight_bytes(&self, target: Target) -> usize {
        match (self.engine, target) {
            // ONNX Runtime holds each matrix twice: as it was read, and packed for its matmuls.
            (ModelEngine::Onnx, Target::Cpu) => 2 * self.file_bytes,
            (_, Target::Cpu) => self.file_bytes,
            (_, Target::Cuda) => self.file_bytes + CUDA_HANDLES_BYTES,
        }
    }

    pub fn load(&self, architecture: &Architecture, device: &Device) -> Result<Model> {
        let source = Source::File(&self.path);
        let placement = Placement { device, bytes: self.file_bytes + workspace_bytes(architecture) };
        match architecture {
            Architecture::Ggml(header) => source.whisper_cpp(header, device).map(Model::ExternalSpeech),
            Architecture::Vision(config) => source.onnx_vit(config, placement).map(Model::Vision),
            Architecture::Embedding(_, pooling) => source.onnx_sentences(*pooling, placement).map(Model::Embedding),
            Architecture::Speech(_) | Architecture::Llm(_) => bail!("only candle runs this architecture"),
        }
    }
}

fn usual_graph(files: &Files) -> Result<Option<&'static str>> {
    ONNX_FILES.into_iter().find_map(|name| files.find(name).map(|path| path.map(|_| name)).transpose()).transpose()
}

/// The workspace that an external engine allocates for itself. It cannot share candle's.
pub fn workspace_bytes(architecture: &Architecture) -> usize {
    // ONNX Runtime works in f32, keeps attention's scores before and after the softmax, and grows its arena in steps.
    let onnx = |activations: usize, scores: usize| 2 * (activations + 8 * scores);
    match architecture {
        Architecture::Ggml(header) => header.workspace_bytes(),
        Architecture::Vision(config) => onnx(
            config.workspace_bytes(MAX_CROPS, Target::Cpu),
            MAX_CROPS * config.stack.heads * config.tokens().pow(2),
        ),
        Architecture::Embedding(config, _) => onnx(
            config.workspace_bytes(MAX_TEXT_TOKENS, Target::Cpu),
            MAX_TEXT_TOKENS * config.stack.heads * config.max_tokens(),
        ),
        Architecture::Speech(_) | Architecture::Llm(_) => 0,
    }
}
