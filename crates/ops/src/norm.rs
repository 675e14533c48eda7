//! Layer norm and RMS norm.

use crate::{Device, cpu};
use candle_core::{Result, Tensor, bail};

pub struct Norm {
    pub(crate) scale: Tensor,
    /// The bias of a layer norm, which also centres its input. `None` makes this an RMS norm, which does not.
    pub(crate) shift: Option<Tensor>,
    pub(crate) epsilon: f32,
    device: Device,
}

impl Norm {
    pub fn layer(scale: &[f32], shift: &[f32], epsilon: f32, device: &Device) -> Result<Self> {
        let shift = Tensor::new(shift, device.candle())?.reshape(scale.len())?;
        Ok(Self { shift: Some(shift), ..Self::rms(scale, epsilon, device)? })
    }

    pub fn rms(scale: &[f32], epsilon: f32, device: &Device) -> Result<Self> {
        Ok(Self { scale: Tensor::new(scale, device.candle())?, shift: None, epsilon, device: device.clone() })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if x.dims2()?.1 != self.scale.elem_count() {
            bail!("a norm of {:?} was given {:?}", self.scale.shape(), x.shape());
        }
        match &self.device.gpu {
            Some(gpu) => gpu.norm(self, &x.contiguous()?),
            None => cpu::norm(self, &x.contiguous()?),
        }
    }
}
