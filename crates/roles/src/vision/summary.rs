//! Statistics over the crops of a request or an answer.

use super::faces::Faces;
use std::sync::Arc;
use vivad_models::vit::Features;

#[derive(Debug, Default)]
pub struct CropFeatures {
    /// Empty where no face was found.
    pub features: Features,
    /// Whether the crop shows nothing, as from a covered camera.
    pub is_blank: bool,
    /// `None` unless the face was to be found.
    pub faces: Option<Faces>,
}

/// The crops that stay out of a summary's count and statistics.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeftOut {
    pub blank: u32,
    pub no_face: u32,
    pub ambiguous: u32,
}

/// The mean and deviation of each label's probability, kept as crops come in.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub labels: Arc<[String]>,
    pub count: u32,
    pub left_out: LeftOut,
    sums: Vec<(f64, f64)>,
}

impl Summary {
    pub(super) fn new(labels: Arc<[String]>) -> Self {
        Self { labels, ..Self::default() }
    }

    /// The summary that has these statistics.
    pub fn restored(count: u32, left_out: LeftOut, mean: &[f32], deviation: &[f32]) -> Self {
        let sums = |(&mean, &deviation): (&f32, &f32)| {
            let [count, mean, deviation] = [f64::from(count), mean.into(), deviation.into()];
            (count * mean, count * (deviation.powi(2) + mean.powi(2)))
        };
        Self { labels: Arc::default(), count, left_out, sums: mean.iter().zip(deviation).map(sums).collect() }
    }

    /// Another model's sums cannot be added to, so they are dropped.
    pub fn with_labels(self, labels: Arc<[String]>) -> Self {
        if self.sums.len() == labels.len() {
            Self { labels, ..self }
        } else {
            Self { left_out: self.left_out, ..Self::new(labels) }
        }
    }

    pub fn add(&mut self, CropFeatures { features, is_blank, faces }: &CropFeatures) {
        let left_out = match faces {
            Some(faces) if faces.count == 0 => Some(&mut self.left_out.no_face),
            Some(faces) if faces.is_ambiguous => Some(&mut self.left_out.ambiguous),
            _ => is_blank.then_some(&mut self.left_out.blank),
        };
        if let Some(count) = left_out {
            *count = count.saturating_add(1);
            return;
        }
        self.count = self.count.saturating_add(1);
        self.sums.resize(features.probabilities.len(), (0.0, 0.0));
        for (sums, &value) in self.sums.iter_mut().zip(&features.probabilities) {
            *sums = (sums.0 + f64::from(value), sums.1 + f64::from(value).powi(2));
        }
    }

    pub fn mean(&self) -> Vec<f32> {
        self.sums.iter().map(|sums| (sums.0 / f64::from(self.count)) as f32).collect()
    }

    pub fn deviation(&self) -> Vec<f32> {
        let count = f64::from(self.count);
        self.sums.iter().map(|sums| (sums.1 / count - (sums.0 / count).powi(2)).max(0.0).sqrt() as f32).collect()
    }
}
