//! Moves a checkpoint's tensors to a device, and counts the bytes.

use crate::Checkpoint;
use anyhow::Result;
use candle_core::Tensor;
use std::{cell::Cell, rc::Rc};
use vivad_ops::{Arithmetic, Device, Linear, Norm, ProjectionPart, Target, Weight, WeightType};

#[derive(Clone)]
pub struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    device: Device,
    target: Target,
    arithmetic: Arithmetic,
    measuring: bool,
    bytes: Rc<Cell<usize>>,
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, arithmetic: Arithmetic, device: &Device) -> Self {
        Self {
            checkpoint,
            device: device.clone(),
            target: device.target(),
            arithmetic,
            measuring: false,
            bytes: Rc::default(),
        }
    }

    /// A loader that checks and counts every tensor but reads no matrix. The model that it builds cannot run.
    /// The memory plan uses it, so that the plan and the load cannot drift apart.
    pub fn measuring(checkpoint: &'a Checkpoint, arithmetic: Arithmetic, target: Target) -> Self {
        Self { target, measuring: true, ..Self::new(checkpoint, arithmetic, &Device::cpu()) }
    }

    /// A loader for the layer that reads raw input, which W8A8 leaves out. Neighbouring pixels are alike, so the
    /// rotation gathers them into one large value where it should spread them, and the detail is rounded away.
    pub(crate) fn for_raw_input(&self) -> Self {
        let arithmetic = if self.arithmetic == Arithmetic::W8a8 { Arithmetic::Int16 } else { self.arithmetic };
        Self { arithmetic, ..self.clone() }
    }

    /// The bytes of device memory that the tensors loaded so far take.
    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.checkpoint.has(name)
    }

    /// The prefix under which `name` is stored, which depends on the class that saved the model.
    pub(crate) fn prefix(&self, prefixes: &[&'static str], name: &str) -> &'static str {
        prefixes.iter().find(|prefix| self.has(&format!("{prefix}{name}"))).unwrap_or(&prefixes[0])
    }

    fn count(&self, bytes: usize) {
        self.bytes.set(self.bytes.get() + bytes);
    }

    pub(crate) fn values(&self, name: &str, shape: [usize; 2]) -> Result<Vec<f32>> {
        Ok(self.checkpoint.get(name, shape)?.values()?)
    }

    pub(crate) fn bias(&self, layer: &str, width: usize) -> Result<Vec<f32>> {
        self.values(&format!("{layer}.bias"), [1, width])
    }

    /// Uploads a matrix that is added to activations, such as position embeddings, and counts its bytes.
    pub(crate) fn matrix(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        self.count(values.len() * self.target.dtype().size_in_bytes());
        Ok(self.device.matrix(values, width)?)
    }

    /// An embedding table. It stays on the host, because a step needs only a few of its rows.
    pub(crate) fn table(&self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        let dtype = self.checkpoint.dtype(name, shape)?;
        if self.target == Target::Cpu {
            self.count(Weight::stored_bytes(dtype, shape[0] * shape[1]));
        }
        // Copied, so that replacing the file cannot fault a running server.
        if self.measuring { stand_in() } else { Ok(self.checkpoint.get(name, shape)?.select(0..shape[0])) }
    }

    /// A layer with a bias. `shape` is [outputs, inputs].
    pub(crate) fn linear(&self, layer: &str, shape: [usize; 2]) -> Result<Linear> {
        self.joined_linear(&[layer], shape, Some(self.bias(layer, shape[0])?), Ok)
    }

    /// Fuses layers of one shape into a single matmul. Their stacked weights pass through `arrange` first.
    pub(crate) fn joined_linear(
        &self,
        layers: &[impl AsRef<str>],
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        arrange: impl FnOnce(Weight) -> Result<Weight>,
    ) -> Result<Linear> {
        let names: Vec<_> = layers.iter().map(|layer| format!("{}.weight", layer.as_ref())).collect();
        for name in &names {
            self.count(Linear::footprint(self.checkpoint.dtype(name, shape)?, shape, self.arithmetic, self.target));
        }
        self.count(bias.as_ref().map_or(0, |bias| size_of_val(&bias[..])));
        if self.measuring {
            return Ok(Linear::new(&stand_in()?, None, self.arithmetic, &self.device)?);
        }
        let mut parts = names.iter().map(|name| self.checkpoint.get(name, shape)).collect::<Result<Vec<_>>>()?;
        let weight = if parts.len() == 1 { parts.remove(0) } else { Weight::stack(&parts)? };
        Ok(Linear::new(&arrange(weight)?, bias, self.arithmetic, &self.device)?)
    }

    /// One of an LLM's matrices, with its bias if it has one, passed through `arrange`.
    pub(crate) fn projection_part(
        &self,
        layer: &str,
        shape: [usize; 2],
        arrange: impl FnOnce(ProjectionPart) -> Result<ProjectionPart>,
    ) -> Result<ProjectionPart> {
        let name = format!("{layer}.weight");
        let bias = self.has(&format!("{layer}.bias")).then(|| self.bias(layer, shape[0])).transpose()?;
        self.count(Linear::footprint(self.checkpoint.dtype(&name, shape)?, shape, Arithmetic::Float, self.target));
        self.count(bias.as_ref().map_or(0, |bias| size_of_val(&bias[..])));
        if self.measuring {
            return Ok(ProjectionPart { weight: stand_in()?, bias: None });
        }
        arrange(ProjectionPart { weight: self.checkpoint.get(&name, shape)?, bias })
    }

    pub(crate) fn layer_norm(&self, layer: &str, width: usize, epsilon: f32) -> Result<Norm> {
        self.count(2 * width * size_of::<f32>());
        // Early BERT checkpoints have TensorFlow's names.
        let names = if self.has(&format!("{layer}.gamma")) { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [scale, shift] = names.map(|name| self.values(&format!("{layer}.{name}"), [1, width]));
        Ok(Norm::layer(&scale?, &shift?, epsilon, &self.device)?)
    }

    pub(crate) fn rms_norm(&self, layer: &str, width: usize, epsilon: f32) -> Result<Norm> {
        self.count(width * size_of::<f32>());
        Ok(Norm::rms(&self.values(&format!("{layer}.weight"), [1, width])?, epsilon, &self.device)?)
    }
}

fn stand_in() -> Result<Weight> {
    Ok(Weight::from_values(vec![0.0], 1, WeightType::F32)?)
}
