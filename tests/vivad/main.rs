//! One test program, because linking takes longer than most of these tests.
//!
//! Expected values in `tests/fixtures` are written by the programs in `scripts/`.

mod adapters;
mod admission;
mod audio;
mod bound_values;
mod commands;
mod config;
mod constraints;
mod containers;
mod damaged_audio;
mod downloads;
mod drafting;
mod embedding;
mod fixtures;
mod foreground;
mod generation;
mod harness;
mod images;
mod interviews;
mod kernels;
mod kv_cache;
mod limits;
mod logits;
mod memory;
mod prompts;
mod quotes;
mod replies;
mod serving;
mod speech;
mod tools;
mod transcripts;
#[cfg(feature = "cuda")]
mod virtual_t4;
mod vision;
