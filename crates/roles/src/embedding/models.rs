//! The embedder on candle, and on ONNX Runtime.

use super::{front::Embedder, modules::Modules, runner::EmbeddingRunner};
use crate::{
    Loaded, Part, Setup, Subject,
    kernels::misaligned,
    model::{Model, provenance},
};
use anyhow::Result;
use std::sync::Arc;
use vivad_config::{Config, ModelEngine, ModelTable, Role};
use vivad_models::{
    engines::{Placement, Source, TextEncoder},
    sentence::{self, Pooling, SentenceEncoder},
};
use vivad_ops::{Device, KernelPath, Target};
use vivad_runtime::{Footprint, Provenance};
use vivad_scheduler::MAX_TEXT_TOKENS;
use vivad_store::{ExternalFile, Files, Weights};

pub fn read(files: &Files, table: ModelTable, _: &Config) -> Result<Box<dyn Model>> {
    let others = ["sentence_bert_config.json", "tokenizer_config.json", "tokenizer.json"];
    let config = files.config(&["bert", "roberta", "xlm-roberta"], &others, ModelEngine::Onnx)?;
    let pooling = Modules::read(files)?.pooling;
    if table.engine == ModelEngine::Onnx {
        return Ok(Box::new(OnnxEmbedder {
            config,
            pooling,
            file: ExternalFile::onnx(Role::Embedding, files, table.file)?,
        }));
    }
    let weights = Weights::open(files, table.precision)?;
    Ok(Box::new(CandleEmbedder { config, pooling, weights, kernels: KernelPath::Plain }))
}

fn loaded(front: Embedder, encoder: Box<dyn TextEncoder>) -> Loaded {
    Loaded { front: Arc::new(front), runner: Box::new(|| Ok(Box::new(EmbeddingRunner(encoder)))) }
}

pub struct CandleEmbedder {
    pub config: sentence::Config,
    pub weights: Weights,
    pooling: Pooling,
    kernels: KernelPath,
}

impl CandleEmbedder {
    pub fn build(&self, device: &Device) -> Result<SentenceEncoder> {
        SentenceEncoder::load(&self.config, self.pooling, &self.weights.loader(device, self.kernels))
    }
}

impl Model for CandleEmbedder {
    fn provenance(&self, target: Target) -> Provenance {
        provenance(ModelEngine::Candle, self.weights.arithmetic(target, self.kernels).name(target))
    }

    fn footprint(&self, _: &Config, target: Target) -> Result<Footprint> {
        let loader = self.weights.measuring(target, self.kernels);
        SentenceEncoder::load(&self.config, self.pooling, &loader)?;
        let shared_workspace = self.config.workspace_bytes(MAX_TEXT_TOKENS, target);
        Ok(Footprint { parts: vec![("weights", loader.bytes())], shared_workspace, ..Footprint::default() })
    }

    fn parts(&self) -> Result<Vec<Part>> {
        let subject = Subject::Embedding { model: self.config.clone(), is_w8a8: self.weights.precision.is_eight_bit() };
        Ok(vec![Part::new("embedder", subject, false, misaligned(&[self.config.stack.intermediate_size]))])
    }

    fn set_kernels(&mut self, paths: &[KernelPath]) {
        self.kernels = paths[0];
    }

    fn load(&self, files: &Files, provenance: Provenance, Setup { inbox, .. }: Setup) -> Result<Loaded> {
        let encoder = Box::new(self.build(&inbox.runtime.device)?);
        Ok(loaded(Embedder::new(files, &self.config, provenance, inbox)?, encoder))
    }
}

pub struct OnnxEmbedder {
    config: sentence::Config,
    pooling: Pooling,
    file: ExternalFile,
}

impl OnnxEmbedder {
    pub fn build(&self, device: &Device) -> Result<Box<dyn TextEncoder>> {
        let placement = Placement { device, bytes: self.file.bytes + self.workspace_bytes() };
        Source::File(&self.file.path).onnx_sentences(self.pooling, placement)
    }

    fn workspace_bytes(&self) -> usize {
        let scores = MAX_TEXT_TOKENS * self.config.stack.heads * self.config.max_tokens();
        ExternalFile::onnx_workspace_bytes(self.config.workspace_bytes(MAX_TEXT_TOKENS, Target::Cpu), scores)
    }
}

impl Model for OnnxEmbedder {
    fn provenance(&self, _: Target) -> Provenance {
        provenance(ModelEngine::Onnx, self.file.name())
    }

    fn footprint(&self, _: &Config, target: Target) -> Result<Footprint> {
        let parts = vec![("weights", self.file.weight_bytes(target)), ("own workspace", self.workspace_bytes())];
        Ok(Footprint { parts, ..Footprint::default() })
    }

    fn load(&self, files: &Files, provenance: Provenance, Setup { inbox, .. }: Setup) -> Result<Loaded> {
        let encoder = self.build(&inbox.runtime.device)?;
        Ok(loaded(Embedder::new(files, &self.config, provenance, inbox)?, encoder))
    }
}
