//! What kind of model file this is, by its first bytes.

use anyhow::{Context, Result};
use std::{fmt, fs::File, io::Read, path::Path};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ggml,
    Gguf,
    Onnx,
    Safetensors,
    Zip,
    LfsPointer,
    Unknown,
}

impl Kind {
    pub fn of(path: &Path) -> Result<Self> {
        let mut head = Vec::new();
        let read = File::open(path).and_then(|file| file.take(32).read_to_end(&mut head));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(match head[..] {
            [b'l', b'm', b'g', b'g', ..] => Self::Ggml,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [b'P', b'K', ..] => Self::Zip,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            // The protobuf tag of ONNX's first field, `ir_version`.
            [8, ..] => Self::Onnx,
            _ if head.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            _ => Self::Unknown,
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Ggml => "a ggml file, for `engine = \"whisper-cpp\"`",
            Self::Gguf => "a GGUF file, for [llm]",
            Self::Onnx => "an ONNX file, for `engine = \"onnx\"`",
            Self::Safetensors => "a safetensors file, for `engine = \"candle\"`",
            Self::Zip => "a PyTorch checkpoint or another zip file",
            Self::LfsPointer => "a Git LFS pointer, which `git lfs pull` would replace",
            Self::Unknown => "not a model file that vivad knows",
        })
    }
}
