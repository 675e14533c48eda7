//! The file that whisper.cpp or ONNX Runtime reads for itself, and the memory that the engine takes for it.

use crate::{Files, kind::Kind};
use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use vivad_config::{ModelEngine, Role};
use vivad_models::engines::{HAS_ONNX, HAS_WHISPER_CPP};
use vivad_ops::Target;

/// Where Optimum saves a graph, and where repositories on the hub keep it.
const ONNX_FILES: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
/// An estimate of the GPU memory for an external engine's own cuBLAS and cuDNN handles and kernels.
const CUDA_HANDLES_BYTES: usize = 300 << 20;

pub struct ExternalFile {
    pub path: PathBuf,
    pub bytes: usize,
    /// How many times the engine holds each matrix on a CPU.
    cpu_copies: usize,
}

pub fn ensure_built(engine: ModelEngine) -> Result<()> {
    let built = [true, HAS_WHISPER_CPP, HAS_ONNX][engine as usize];
    ensure!(built, "this vivad was built without the `{engine}` engine; build it with `--features {engine}`");
    Ok(())
}

impl ExternalFile {
    pub fn ggml(role: Role, files: &Files, file: Option<&str>) -> Result<Self> {
        let path = match (files.single_file(), file) {
            (Some(path), _) => path.to_owned(),
            (_, Some(file)) => files.path(file)?,
            _ => bail!("name the ggml file within {} in `{role}.file`", files.name),
        };
        Self::new(path, ModelEngine::WhisperCpp, Kind::Ggml)
    }

    pub fn onnx(role: Role, files: &Files, mut file: Option<&str>) -> Result<Self> {
        for usual in ONNX_FILES {
            if file.is_none() && files.find(usual)?.is_some() {
                file = Some(usual);
            }
        }
        let name = file
            .with_context(|| format!("{} has none of {ONNX_FILES:?}; name its graph in `{role}.file`", files.name))?;
        let mut graph = Self::new(files.path(name)?, ModelEngine::Onnx, Kind::Onnx)?;
        // Optimum keeps a large graph's weights beside it.
        if let Some(data) = files.find(&format!("{name}_data"))? {
            graph.bytes += data.metadata()?.len() as usize;
        }
        // It keeps each matrix as it was read, and packed for its matmuls.
        Ok(Self { cpu_copies: 2, ..graph })
    }

    fn new(path: PathBuf, engine: ModelEngine, wanted: Kind) -> Result<Self> {
        let kind = Kind::of(&path)?;
        ensure!(kind == wanted, "`{engine}` cannot run {}: it is {kind}", path.display());
        Ok(Self { bytes: path.metadata()?.len() as usize, path, cpu_copies: 1 })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn weight_bytes(&self, target: Target) -> usize {
        match target {
            Target::Cpu => self.cpu_copies * self.bytes,
            Target::Cuda => self.bytes + CUDA_HANDLES_BYTES,
        }
    }

    /// ONNX Runtime works in f32, keeps attention's scores before and after the softmax, and grows its arena in steps.
    pub fn onnx_workspace_bytes(activation_bytes: usize, scores: usize) -> usize {
        2 * (activation_bytes + 8 * scores)
    }
}
