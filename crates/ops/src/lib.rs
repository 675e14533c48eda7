//! Fused tensor operations for CUDA and the CPU, with a plain reference for each.
//!
//! All of vivad's unsafe code is here, except one call into whisper.cpp. The crate depends on candle and on no other
//! vivad crate. Activations are matrices, `[tokens, width]`, with the sequences packed end to end.

#![allow(unsafe_code)]

mod attention;
mod cpu;
mod device;
mod gpu;
mod kv_cache;
mod linear;
mod llm;
mod lora;
mod norm;
mod pooling;
mod recorded_passes;
pub mod reference;
mod rope;
mod sampler;
mod spans;
mod threads;
mod w8a8;
mod weight;

pub use attention::{HEAD_DIMS, self_attention};
pub use candle_core::quantized::GgmlDType as WeightType;
pub use cpu::conv::{Depthwise, Pointwise};
pub use device::{Device, KernelPath, Target};
pub use gpu::{
    DeviceProperties, GpuCounts, PTX,
    fused::{FusedLogits, FusedOps, FusedStep, MAX_LOGIT_ROWS, StepShape, padded_tokens},
};
pub use kv_cache::{KvCache, KvType};
pub use linear::{Arithmetic, Linear, swiglu};
pub use llm::{EagerStep, LlmBatch, LlmOps, Projection, ProjectionPart, QkNorm, Sequence};
pub use lora::{Lora, LoraBatch, LoraWeights};
pub use norm::Norm;
pub use pooling::Pooling;
pub use recorded_passes::{DecoderGraphs, DecoderShape, EncoderGraphs};
pub use rope::Rope;
pub use sampler::{LogprobOf, MAX_PENALTIES, Penalty, Sample, SamplerRow, log_sum_exp, sample_rows};
pub use spans::{BLOCK_TOKENS, Keys, Spans};
pub use threads::lower_thread_priority;
pub use weight::{Weight, map_file};
