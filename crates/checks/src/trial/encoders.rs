//! The trial of the models whose matmuls are dense: the ViT, the embedder, and each half of Whisper.

use super::{LAYERS, Model, Run, fastest_s, revealing_weights};
use crate::{noise, tokens};
use anyhow::Result;
use vivad_models::{Loader, sentence, vit};
use vivad_ops::{Arithmetic, Device, KernelPath, WeightType};

/// About three times the error that rounding to f16 gives a right path.
const F16_TOLERANCE: f64 = 1e-2;
/// The CPU makes W8A8's roundings too, but once one value has gone the other way, the later ones are independent.
/// This is about twice the error of a right path.
const W8A8_TOLERANCE: f64 = 8e-2;

pub(super) trait Dense {
    fn run(&self, loader: &Loader, device: &Device) -> Result<Run<'static>>;
}

pub(super) struct Encoder<M> {
    model: M,
    is_w8a8: bool,
}

impl<M> Encoder<M> {
    pub fn new(model: M, is_w8a8: bool) -> Self {
        Self { model, is_w8a8 }
    }
}

impl<M: Dense> Model for Encoder<M> {
    fn arithmetic(&self, path: KernelPath) -> Arithmetic {
        if self.is_w8a8 && path != KernelPath::Plain { Arithmetic::W8a8 } else { Arithmetic::Float }
    }

    fn tolerance(&self, path: KernelPath) -> f64 {
        if self.arithmetic(path) == Arithmetic::W8a8 { W8A8_TOLERANCE } else { F16_TOLERANCE }
    }

    fn run(&self, path: KernelPath, arithmetic: Arithmetic, device: &Device) -> Result<Run<'_>> {
        let weights = revealing_weights(WeightType::F16, 2.0);
        self.model.run(&Loader::new(&weights, arithmetic, &device.with_kernels(path)), device)
    }
}

/// Runs `forward` on a batch of each size, and later times it on the same batches.
fn run_batches(sizes: [usize; 2], forward: impl Fn(usize) -> Result<Vec<Vec<f32>>> + 'static) -> Result<Run<'static>> {
    let rows = [forward(sizes[0])?, forward(sizes[1])?].concat();
    let time = Box::new(move || sizes.into_iter().map(|size| fastest_s(|| forward(size))).collect());
    Ok(Run { rows, has_wrong_samples: false, time })
}

impl Dense for &vit::Config {
    fn run(&self, loader: &Loader, _: &Device) -> Result<Run<'static>> {
        const IMAGES: usize = 8;
        let model = vit::Vit::load(&self.with_layers(LAYERS), loader)?;
        let image = |seed| noise(seed as u64, [3, self.image_size.pow(2)], 2.0);
        let images = (0..IMAGES).map(image).collect::<Result<Vec<_>>>()?;
        run_batches([1, IMAGES], move |count| {
            let features = model.forward(&Vec::from_iter(images[..count].iter().map(Vec::as_slice)))?.into_iter();
            Ok(features.flat_map(|one| [one.embedding, one.probabilities]).filter(|row| !row.is_empty()).collect())
        })
    }
}

impl Dense for &sentence::Config {
    /// The first token's vector shows a fault in attention, which a mean over the tokens would blur.
    fn run(&self, loader: &Loader, _: &Device) -> Result<Run<'static>> {
        const TEXTS: usize = 32;
        let model = sentence::SentenceEncoder::load(&self.with_layers(LAYERS), sentence::Pooling::First, loader)?;
        let text = |seed: usize| {
            let tokens = tokens(seed, self.max_tokens().min(8 + 3 * seed));
            Vec::from_iter(tokens.into_iter().map(|token| token % self.vocab_size as u32))
        };
        let texts: Vec<_> = (0..TEXTS).map(text).collect();
        run_batches([1, TEXTS], move |count| model.forward(&Vec::from_iter(texts[..count].iter().map(Vec::as_slice))))
    }
}
