//! The ViT on candle, and on ONNX Runtime.

use super::{
    faces::FaceDetector,
    front::{DECODING_BYTES_A_MEGAPIXEL, Vision},
    runner::VisionRunner,
};
use crate::{
    Loaded, Part, Setup, Subject,
    kernels::misaligned,
    model::{Model, provenance},
};
use anyhow::Result;
use std::sync::Arc;
use vivad_config::{Config, ModelEngine, ModelTable, Role};
use vivad_models::{
    engines::{ImageEncoder, Placement, Source},
    vit::{self, Vit},
};
use vivad_ops::{Device, KernelPath, Target};
use vivad_runtime::{Footprint, Provenance};
use vivad_scheduler::MAX_CROPS;
use vivad_store::{ExternalFile, Files, Weights};

pub fn read(files: &Files, table: ModelTable, _: &Config) -> Result<Box<dyn Model>> {
    let config = files.config(&["vit"], &["preprocessor_config.json"], ModelEngine::Onnx)?;
    if table.engine == ModelEngine::Onnx {
        return Ok(Box::new(OnnxVit { config, file: ExternalFile::onnx(Role::Vision, files, table.file)? }));
    }
    Ok(Box::new(CandleVit { config, weights: Weights::open(files, table.precision)?, kernels: KernelPath::Plain }))
}

fn footprint(config: &Config, parts: Vec<(&'static str, usize)>, shared_workspace: usize) -> Footprint {
    let decoding_bytes = (config.limits.image_megapixels.min(1e9) * DECODING_BYTES_A_MEGAPIXEL) as usize;
    Footprint { parts, shared_workspace, host_parts: vec![("image decoding", decoding_bytes)], ..Footprint::default() }
}

fn loaded(encoder: Box<dyn ImageEncoder>, files: &Files, provenance: Provenance, setup: Setup) -> Result<Loaded> {
    if !encoder.gives_vectors() {
        tracing::warn!("{} gives no hidden state, so features have probabilities and an empty vector", files.name);
    }
    let detector = FaceDetector::open(&setup.inbox.runtime.config, setup.progress)?;
    let front = Arc::new(Vision::new(files, encoder.config(), provenance, detector, setup.inbox)?);
    Ok(Loaded { front, runner: Box::new(|| Ok(Box::new(VisionRunner(encoder)))) })
}

pub struct CandleVit {
    pub config: vit::Config,
    pub weights: Weights,
    kernels: KernelPath,
}

impl CandleVit {
    pub fn build(&self, device: &Device) -> Result<Vit> {
        Vit::load(&self.config, &self.weights.loader(device, self.kernels))
    }
}

impl Model for CandleVit {
    fn provenance(&self, target: Target) -> Provenance {
        provenance(ModelEngine::Candle, self.weights.arithmetic(target, self.kernels).name(target))
    }

    fn footprint(&self, config: &Config, target: Target) -> Result<Footprint> {
        let loader = self.weights.measuring(target, self.kernels);
        Vit::load(&self.config, &loader)?;
        Ok(footprint(config, vec![("weights", loader.bytes())], self.config.workspace_bytes(MAX_CROPS, target)))
    }

    fn parts(&self) -> Result<Vec<Part>> {
        let model = self.config.with_layers(self.config.stack.layers);
        let subject = Subject::Vision { model, is_w8a8: self.weights.precision.is_eight_bit() };
        Ok(vec![Part::new("ViT", subject, true, misaligned(&self.config.matmul_depths()))])
    }

    fn set_kernels(&mut self, paths: &[KernelPath]) {
        self.kernels = paths[0];
    }

    fn load(&self, files: &Files, provenance: Provenance, setup: Setup) -> Result<Loaded> {
        loaded(Box::new(self.build(&setup.inbox.runtime.device)?), files, provenance, setup)
    }
}

pub struct OnnxVit {
    config: vit::Config,
    file: ExternalFile,
}

impl OnnxVit {
    pub fn build(&self, device: &Device) -> Result<Box<dyn ImageEncoder>> {
        let placement = Placement { device, bytes: self.file.bytes + self.workspace_bytes() };
        Source::File(&self.file.path).onnx_vit(&self.config, placement)
    }

    fn workspace_bytes(&self) -> usize {
        let scores = MAX_CROPS * self.config.stack.heads * self.config.tokens().pow(2);
        ExternalFile::onnx_workspace_bytes(self.config.workspace_bytes(MAX_CROPS, Target::Cpu), scores)
    }
}

impl Model for OnnxVit {
    fn provenance(&self, _: Target) -> Provenance {
        provenance(ModelEngine::Onnx, self.file.name())
    }

    fn footprint(&self, config: &Config, target: Target) -> Result<Footprint> {
        Ok(footprint(
            config,
            vec![("weights", self.file.weight_bytes(target)), ("own workspace", self.workspace_bytes())],
            0,
        ))
    }

    fn load(&self, files: &Files, provenance: Provenance, setup: Setup) -> Result<Loaded> {
        loaded(self.build(&setup.inbox.runtime.device)?, files, provenance, setup)
    }
}
