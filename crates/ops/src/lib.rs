//! Fused tensor operations for CUDA and the CPU, with a plain reference for each.
//!
//! All of vivad's unsafe code is here. It depends on candle and on no other vivad crate.
//! Activations are matrices, `[tokens, width]`, with the sequences packed end to end.

#![allow(unsafe_code)]

mod attention;
mod cpu;
mod device;
mod gpu;
mod linear;
mod low_rank;
mod norm;
mod prefixes;
pub mod reference;
mod rotary;
mod spans;
mod weight;

pub use attention::{HEAD_WIDTHS, KvCache, self_attention};
pub use candle_core::quantized::GgmlDType as WeightType;
pub use device::{Device, Target};
pub use linear::{Arithmetic, Linear, swiglu};
pub use low_rank::{Factors, LowRank, LowRankBatch};
pub use norm::Norm;
pub use rotary::Rotation;
pub use spans::{BLOCK_TOKENS, Keys, Spans};
pub use weight::{Weight, map_file};
