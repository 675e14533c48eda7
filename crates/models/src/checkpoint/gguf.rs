//! llama.cpp's file format: settings, tokenizer and tensors in one file.

use super::{Checkpoint, Stored, damaged, map};
use anyhow::{Context, Result, ensure};
use candle_core::quantized::gguf_file::{Content, Value};
use serde::de::DeserializeOwned;
use std::{collections::HashMap, io::Cursor, path::Path};
use vivad_ops::Weight;

/// Each part of a GGUF tensor's name that transformers calls something else.
const NAMES: [(&str, &str); 15] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

pub struct Gguf {
    pub checkpoint: Checkpoint,
    metadata: HashMap<String, serde_json::Value>,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| damaged(path))
    }

    fn read(path: &Path) -> Result<Self> {
        let file = map(path)?;
        ensure!(file.starts_with(b"GGUF"), "it is not a GGUF file");
        let content = Content::read(&mut Cursor::new(&file[..]))?;
        let mut checkpoint = Checkpoint::default();
        for (name, info) in content.tensor_infos {
            let start = (content.tensor_data_offset + info.offset) as usize;
            let end = start + Weight::stored_bytes(info.ggml_dtype, info.shape.elem_count());
            ensure!(end <= file.len(), "it ends after {} bytes, before tensor `{name}` does", file.len());
            let stored =
                Stored { dtype: info.ggml_dtype, shape: info.shape.into_dims(), bytes: file.slice(start..end) };
            checkpoint.tensors.insert(Self::transformers_name(&name), stored);
        }
        let metadata = content.metadata.into_iter().map(|(key, value)| (key, to_json(value))).collect();
        Ok(Self { checkpoint, metadata })
    }

    pub fn transformers_name(name: &str) -> String {
        let parts = name.split('.').map(|part| NAMES.iter().find(|pair| pair.0 == part).map_or(part, |pair| pair.1));
        parts.collect::<Vec<_>>().join(".")
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.metadata.get(key).map(T::deserialize).transpose();
        value.with_context(|| format!("the GGUF file's `{key}` is of an unexpected type"))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("the GGUF file has no `{key}`"))
    }

    /// llama.cpp's name for the file's mixture of types.
    pub fn precision(&self) -> Option<&'static str> {
        const TYPES: [&str; 19] = [
            "f32", "f16", "Q4_0", "Q4_1", "", "", "", "Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L",
            "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K",
        ];
        TYPES.get(self.required::<usize>("general.file_type").ok()?).copied().filter(|name| !name.is_empty())
    }
}

fn to_json(value: Value) -> serde_json::Value {
    match value {
        Value::U8(value) => value.into(),
        Value::I8(value) => value.into(),
        Value::U16(value) => value.into(),
        Value::I16(value) => value.into(),
        Value::U32(value) => value.into(),
        Value::I32(value) => value.into(),
        Value::U64(value) => value.into(),
        Value::I64(value) => value.into(),
        Value::F32(value) => value.into(),
        Value::F64(value) => value.into(),
        Value::Bool(value) => value.into(),
        Value::String(value) => value.into(),
        Value::Array(values) => values.into_iter().map(to_json).collect(),
    }
}
