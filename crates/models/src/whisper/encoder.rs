//! Log-mel frames to audio features. A window may be shorter than the 30 s of training.

use super::{Config, EPSILON, FRAMES_PER_POSITION, NAMES};
use crate::{Loader, block::Block, packed};
use anyhow::{Result, ensure};
use candle_core::Tensor;
use vivad_ops::{Device, Linear, Norm, Spans, Weight};

const TAPS: usize = 3;

pub struct Encoder {
    bins: usize,
    convolutions: [Linear; 2],
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    device: Device,
}

impl Encoder {
    pub fn load(config: &Config, prefix: &str, loader: &Loader) -> Result<Self> {
        let width = config.d_model;
        let convolution = |name: &str, channels: usize| {
            let name = format!("{prefix}.{name}");
            loader.joined_linear(&[&name], [width, TAPS * channels], Some(loader.bias(&name, width)?), taps_first)
        };
        let positions =
            loader.values(&format!("{prefix}.embed_positions.weight"), [config.max_source_positions, width])?;
        Ok(Self {
            bins: config.num_mel_bins,
            convolutions: [convolution("conv1", config.num_mel_bins)?, convolution("conv2", width)?],
            positions: loader.matrix(positions, width)?,
            blocks: Block::load_all(loader, &format!("{prefix}.layers"), &NAMES, &config.encoder())?,
            norm: loader.layer_norm(&format!("{prefix}.layer_norm"), width, EPSILON)?,
            device: loader.device().clone(),
        })
    }

    pub fn forward(&self, mels: &[&[f32]]) -> Result<Tensor> {
        let device = &self.device;
        let frames: Vec<_> = mels.iter().map(|mel| mel.len() / self.bins).collect();
        let most = self.positions.dim(0)? * FRAMES_PER_POSITION;
        ensure!(frames.iter().all(|&count| count <= most && count % 2 == 0), "windows of {frames:?} frames do not fit");
        let x = device.matrix(mels.concat(), self.bins)?;
        let x = convolve(&self.convolutions[0], &x, &frames, 1, device)?;
        let x = convolve(&self.convolutions[1], &x, &frames, FRAMES_PER_POSITION, device)?;
        let lengths = frames.iter().map(|count| count / FRAMES_PER_POSITION);
        let x = (x + device.gather_rows(&self.positions, lengths.clone().flat_map(|length| 0..length))?)?;
        Ok(self.norm.forward(&Block::encode(&self.blocks, x, &Spans::packed(lengths, device)?)?)?)
    }
}

/// Turns each row from [channels, taps] to [taps, channels], the order in which frames lie side by side.
fn taps_first(weight: Weight) -> Result<Weight> {
    let values = weight.values()?;
    let columns = weight.columns();
    let rows = values.chunks(columns).flat_map(|row| (0..TAPS).flat_map(move |tap| row[tap..].iter().step_by(TAPS)));
    Ok(Weight::from_values(rows.copied().collect(), columns, weight.dtype())?)
}

/// A convolution and its GELU as one matmul, with zeros beyond both ends of each window.
fn convolve(linear: &Linear, x: &Tensor, frames: &[usize], stride: usize, device: &Device) -> Result<Tensor> {
    let (zeros, width) = x.dims2()?;
    let rows = packed(frames.iter().copied()).flat_map(|(start, count)| {
        let padded = (0..count).step_by(stride).flat_map(|frame| frame..frame + TAPS);
        padded.map(move |frame| if (1..=count).contains(&frame) { start + frame - 1 } else { zeros })
    });
    let neighbours = device.gather_rows(&x.pad_with_zeros(0, 0, 1)?, rows)?;
    Ok(linear.forward_gelu(&neighbours.reshape(((), TAPS * width))?)?)
}
