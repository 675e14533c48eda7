//! Statistics over the crops of a request or an answer.

use super::CropFeatures;
use std::sync::Arc;

/// The mean and deviation of each label's probability, kept as crops come in.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub labels: Arc<[String]>,
    pub count: u32,
    /// Blank crops are not among `count`, and stay out of the statistics.
    pub blank_count: u32,
    sums: Vec<(f64, f64)>,
}

impl Summary {
    pub(super) fn new(labels: Arc<[String]>) -> Self {
        Self { labels, ..Self::default() }
    }

    pub(crate) fn add(&mut self, CropFeatures { features, is_blank }: &CropFeatures) {
        if *is_blank {
            self.blank_count += 1;
            return;
        }
        self.count += 1;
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
