//! A model's `preprocessor_config.json`.

use anyhow::{bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use vivad_media::{Filter, Preprocessor};

#[derive(Deserialize)]
pub(super) struct Preprocessing {
    size: Option<Value>,
    resample: Option<u32>,
    do_center_crop: Option<bool>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f32>,
    do_normalize: Option<bool>,
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
}

impl Preprocessing {
    pub(super) fn build(self, size: usize, max_megapixels: f64) -> anyhow::Result<Preprocessor> {
        let square = self.size.is_none_or(|own| own == size || (own["height"] == size && own["width"] == size));
        ensure!(
            square && self.do_center_crop != Some(true),
            "its preprocessing does more than resize to {size} by {size}"
        );
        let filter = match self.resample {
            None | Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(other) => bail!("its resampling filter {other} is not supported, only bilinear and bicubic"),
        };
        let factor = if self.do_rescale == Some(false) { 1.0 } else { self.rescale_factor.unwrap_or(1.0 / 255.0) };
        let (mean, deviation) = match self.do_normalize {
            Some(false) => ([0.0; 3], [1.0; 3]),
            _ => (self.image_mean.unwrap_or([0.5; 3]), self.image_std.unwrap_or([0.5; 3])),
        };
        let scale = deviation.map(|deviation| factor / deviation);
        let shift = [0, 1, 2].map(|c| -mean[c] / deviation[c]);
        Ok(Preprocessor { size: size as u32, filter, scale, shift, max_megapixels })
    }
}
