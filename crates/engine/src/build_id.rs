//! What tells two builds of one version apart.

use sha2::{Digest, Sha256};
use std::{fs::File, io::Read, sync::LazyLock};
use vivad_models::engines::{HAS_ONNX, HAS_WHISPER_CPP};

/// Such as `cuda, onnx, 3fa10c52d7e9`. The start of a program's file holds the linker's own hash of all of it.
pub static BUILD: LazyLock<String> = LazyLock::new(|| {
    let mut head = Vec::new();
    std::env::current_exe().and_then(File::open).and_then(|file| file.take(64 << 10).read_to_end(&mut head)).ok();
    let mut parts = vec![if vivad_ops::PTX.is_some() { "cuda" } else { "cpu" }];
    parts.extend(HAS_ONNX.then_some("onnx"));
    parts.extend(HAS_WHISPER_CPP.then_some("whisper-cpp"));
    format!("{}, {}", parts.join(", "), vivad_store::hex(&Sha256::digest(head)[..6]))
});
