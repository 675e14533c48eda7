//! candle-transformers' own models, on the weights that vivad loads.

use anyhow::{Result, bail};
use candle_core::{
    DType, Device, Shape, Tensor,
    quantized::gguf_file::{Content, TensorInfo, Value, VersionedMagic},
};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_transformers::models::{bert, llama, quantized_qwen3, qwen3, vit, whisper};
use serde_json::json;
use std::io::{self, Read, Seek, SeekFrom};
use vivad_engine::Files;
use vivad_models::{Checkpoint, Gguf, llm};
use vivad_ops::Weight;

struct Weights<'a>(&'a Checkpoint);

impl SimpleBackend for Weights<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let sizes: Vec<_> = shape.dims().iter().filter(|&&size| size > 1).collect();
        let rows = if sizes.len() > 1 { *sizes[0] } else { 1 };
        let weight = self.0.get(name, [rows, shape.elem_count() / rows]).map_err(candle_core::Error::msg)?;
        weight.to_tensor(dtype, device)?.reshape(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("`{name}` was asked for without its shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.has(name)
    }
}

pub struct Baseline<'a> {
    pub files: &'a Files,
    pub checkpoint: &'a Checkpoint,
    pub device: &'a Device,
    pub dtype: DType,
}

/// Takes tokens and their first position, which restarts the sequence if it is 0. Gives the last token's logits.
pub type Decoder = Box<dyn FnMut(&[u32], usize) -> Result<Tensor>>;

impl<'a> Baseline<'a> {
    fn weights(&self) -> VarBuilder<'a> {
        VarBuilder::from_backend(Box::new(Weights(self.checkpoint)), self.dtype, self.device.clone())
    }

    /// The model's config, over defaults for what candle needs and files may lack.
    fn config<T: serde::de::DeserializeOwned>(&self, mut defaults: serde_json::Value) -> Result<T> {
        let stated: serde_json::Map<_, _> = self.files.json("config.json")?;
        // transformers 5 moved `rope_theta` into `rope_parameters`.
        if let Some(theta) = stated.get("rope_parameters").and_then(|rope| rope.get("rope_theta")) {
            defaults["rope_theta"] = theta.clone();
        }
        stated.into_iter().filter(|field| !field.1.is_null()).for_each(|(key, value)| defaults[key] = value);
        Ok(serde_json::from_value(defaults)?)
    }

    pub fn input(&self, values: &[f32], shape: impl Into<Shape>) -> Result<Tensor> {
        Ok(Tensor::from_slice(values, shape.into(), self.device)?.to_dtype(self.dtype)?)
    }

    pub fn ids(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(Tensor::new(tokens, self.device)?.unsqueeze(0)?)
    }

    pub fn whisper(&self) -> Result<whisper::model::Whisper> {
        Ok(whisper::model::Whisper::load(&self.weights(), self.config(json!({}))?)?)
    }

    pub fn vit(&self, labels: usize) -> Result<vit::Model> {
        Ok(vit::Model::new(&self.config(json!({"qkv_bias": true}))?, labels, self.weights())?)
    }

    /// candle has no RoBERTa encoder of this layout. BERT does the same arithmetic.
    pub fn bert(&self) -> Result<bert::BertModel> {
        Ok(bert::BertModel::load(self.weights(), &self.config(json!({}))?)?)
    }

    pub fn dense_llm(&self) -> Result<Decoder> {
        let device = self.device.clone();
        let dtype = self.dtype;
        let ids = |tokens: &[u32], device: &Device| Tensor::new(tokens, device)?.unsqueeze(0);
        if self.config::<serde_json::Value>(json!({}))?["model_type"] == "qwen3" {
            let defaults = json!({"attention_bias": false, "max_window_layers": 0, "use_sliding_window": false});
            let mut model = qwen3::ModelForCausalLM::new(&self.config(defaults)?, self.weights())?;
            return Ok(Box::new(move |tokens, past| {
                if past == 0 {
                    model.clear_kv_cache();
                }
                Ok(model.forward(&ids(tokens, &device)?, past)?)
            }));
        }
        let config = self.config::<llama::LlamaConfig>(json!({}))?.into_config(false);
        let model = llama::Llama::load(self.weights(), &config)?;
        let empty = llama::Cache::new(true, dtype, &config, &device)?;
        let mut cache = empty.clone();
        Ok(Box::new(move |tokens, past| {
            if past == 0 {
                cache = empty.clone();
            }
            Ok(model.forward(&ids(tokens, &device)?, past, &mut cache)?)
        }))
    }

    /// candle reads quantised models only from a GGUF file, so the checkpoint is presented as one.
    pub fn quantised_qwen3(&self, config: &llm::Config) -> Result<Decoder> {
        let table = [config.vocabulary, config.hidden_size];
        let mut tensors = vec![
            ("token_embd".to_owned(), table),
            ("output".into(), table),
            ("output_norm".into(), [1, config.hidden_size]),
        ];
        let names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
            .into_iter()
            .zip(config.shapes());
        let norms = [
            ("attn_norm", config.hidden_size),
            ("ffn_norm", config.hidden_size),
            ("attn_q_norm", config.head_dim),
            ("attn_k_norm", config.head_dim),
        ];
        for (name, shape) in names.chain(norms.map(|(name, width)| (name, [1, width]))) {
            tensors.extend((0..config.layers).map(|layer| (format!("blk.{layer}.{name}"), shape)));
        }
        let checkpoint = self.checkpoint;
        let mut tensor_infos = std::collections::HashMap::new();
        let mut listed = Vec::new();
        for (offset, (name, shape)) in (0..).zip(tensors) {
            let own = Gguf::transformers_name(&format!("{name}.weight"));
            let dimensions = Shape::from_dims(&shape[usize::from(shape[0] == 1)..]);
            tensor_infos.insert(
                format!("{name}.weight"),
                TensorInfo { ggml_dtype: checkpoint.dtype(&own, shape)?, shape: dimensions, offset },
            );
            listed.push((own, shape));
        }
        let sizes = [
            ("attention.head_count", config.heads),
            ("attention.head_count_kv", config.kv_heads),
            ("attention.key_length", config.head_dim),
            ("block_count", config.layers),
            ("embedding_length", config.hidden_size),
            ("context_length", config.context),
        ];
        let metadata = sizes.map(|(key, size)| (key, Value::U32(size as u32))).into_iter();
        let metadata = metadata
            .chain([("attention.layer_norm_rms_epsilon", Value::F32(1e-6)), ("rope.freq_base", Value::F32(1e6))]);
        let metadata = metadata.map(|(key, value)| (format!("qwen3.{key}"), value)).collect();
        let content = Content { magic: VersionedMagic::GgufV3, metadata, tensor_infos, tensor_data_offset: 0 };
        let mut file = Indexed { checkpoint, listed, current: None };
        let mut model = quantized_qwen3::ModelWeights::from_gguf(content, &mut file, self.device)?;
        let device = self.device.clone();
        Ok(Box::new(move |tokens, past| {
            match past {
                0 => model.clear_kv_cache(),
                _ if tokens.len() > 1 => bail!("candle's Qwen3 takes only one token after its prompt"),
                _ => {}
            }
            Ok(model.forward(&Tensor::new(tokens, &device)?.unsqueeze(0)?, past)?)
        }))
    }
}

/// A virtual GGUF file, in which seeking to offset n selects the n-th tensor of `listed`.
struct Indexed<'a> {
    checkpoint: &'a Checkpoint,
    listed: Vec<(String, [usize; 2])>,
    current: Option<(Weight, usize)>,
}

impl Seek for Indexed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(number) = to else { return Ok(u64::MAX / 2) };
        if let Some((name, shape)) = self.listed.get(number as usize) {
            self.current = Some((self.checkpoint.get(name, *shape).map_err(io::Error::other)?, 0));
        }
        Ok(number)
    }
}

impl Read for Indexed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some((weight, at)) = &mut self.current else { return Ok(0) };
        (&weight.bytes()[*at..]).read(buffer).inspect(|count| *at += count)
    }
}
