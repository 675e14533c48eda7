//! Named tensors, from any of the files that models come in. Names are those of transformers.

mod gguf;
mod seeded;

pub use gguf::Gguf;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use candle_core::DType;
use safetensors::{Dtype, SafeTensors};
use seeded::Seeded;
use std::{collections::HashMap, path::Path};
use vivad_ops::{Weight, WeightType, map_file};

#[derive(Default)]
pub struct Checkpoint {
    tensors: HashMap<String, Stored>,
    seeded: Option<Seeded>,
}

struct Stored {
    dtype: WeightType,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Checkpoint {
    /// Maps safetensors files, or reads PyTorch's `.bin` files.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut this = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            match path.extension().is_some_and(|extension| extension == "bin") {
                true => this.add_pickle(path),
                false => map(path).and_then(|file| this.add_safetensors(file)),
            }
            .with_context(|| damaged(path))?;
        }
        Ok(this)
    }

    /// A safetensors file that is already in memory.
    pub fn from_safetensors(file: Bytes) -> Result<Self> {
        let mut this = Self::default();
        this.add_safetensors(file)?;
        Ok(this)
    }

    /// Random weights of whatever shape is asked for. `Q4K` gives the mixture that llama.cpp calls Q4_K_M.
    pub fn seeded(matrices: WeightType, layers: usize) -> Self {
        Self { seeded: Some(Seeded { matrices, layers, has_qkv_biases: false, gains: Vec::new() }), ..Self::default() }
    }

    /// Seeded weights that have biases on an LLM's queries, keys and values, as Qwen2's do.
    pub fn with_qkv_biases(mut self) -> Self {
        self.seeded.iter_mut().for_each(|seeded| seeded.has_qkv_biases = true);
        self
    }

    /// Seeded weights in which each tensor whose name ends in one of these is multiplied by its factor.
    pub fn with_gains(mut self, gains: &[(&'static str, f32)]) -> Self {
        if let Some(seeded) = &mut self.seeded {
            seeded.gains.extend(gains);
        }
        self
    }

    fn add_safetensors(&mut self, file: Bytes) -> Result<()> {
        for (name, view) in SafeTensors::deserialize(&file)?.iter() {
            let dtype = match view.dtype() {
                Dtype::F32 => WeightType::F32,
                Dtype::F16 => WeightType::F16,
                Dtype::BF16 => WeightType::BF16,
                // Buffers such as `position_ids`.
                Dtype::I64 => continue,
                other => bail!("`{name}` is {other:?}; only f32, f16 and bf16 are read from safetensors"),
            };
            let stored = Stored { dtype, shape: view.shape().to_vec(), bytes: file.slice_ref(view.data()) };
            self.tensors.insert(name.to_owned(), stored);
        }
        Ok(())
    }

    fn add_pickle(&mut self, path: &Path) -> Result<()> {
        map(path)?;
        for (name, tensor) in candle_core::pickle::read_all(path)? {
            let values = tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
            let bytes = Bytes::copy_from_slice(bytemuck::cast_slice(&values));
            self.tensors.insert(name, Stored { dtype: WeightType::F32, shape: tensor.dims().to_vec(), bytes });
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.seeded.as_ref().is_some_and(|seeded| seeded.has_optional(name))
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, stored)| (name.as_str(), stored.shape.as_slice()))
    }

    /// The type of a tensor, once it is known to be there with this shape.
    pub fn dtype(&self, name: &str, shape: [usize; 2]) -> Result<WeightType> {
        match &self.seeded {
            Some(seeded) => Ok(seeded.dtype(name, shape)),
            None => Ok(self.stored(name, shape)?.dtype),
        }
    }

    /// A tensor as a matrix. Dimensions after the first are joined, and a vector is one row.
    pub fn get(&self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        if let Some(seeded) = &self.seeded {
            return seeded.get(name, shape);
        }
        let stored = self.stored(name, shape)?;
        Ok(Weight::new(stored.dtype, shape[0], shape[1], stored.bytes.clone())?)
    }

    fn stored(&self, name: &str, [rows, columns]: [usize; 2]) -> Result<&Stored> {
        let stored = self.tensors.get(name).with_context(|| {
            format!("the weights have no tensor `{name}`, so they are not those of the model that the config describes")
        })?;
        let first = stored.shape.iter().find(|&&size| size != 1);
        ensure!(
            stored.shape.iter().product::<usize>() == rows * columns && (rows == 1 || first == Some(&rows)),
            "tensor `{name}` has the shape {:?}, but the model's config calls for [{rows}, {columns}]",
            stored.shape
        );
        Ok(stored)
    }
}

fn map(path: &Path) -> Result<Bytes> {
    let file = map_file(path)?;
    ensure!(!file.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull` in its folder");
    Ok(file)
}

fn damaged(path: &Path) -> String {
    format!("cannot read the weights in {}; if the file is incomplete, delete it and fetch it again", path.display())
}
