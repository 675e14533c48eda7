//! Face crops to feature vectors.

use crate::{
    Config, Done, Error, Features, Files, Priority, Provenance, Region, Result, Timing,
    device::{Inbox, Job, Pending, Task},
    prepare,
};
use anyhow::{bail, ensure};
use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};
use tokio::{sync::Semaphore, task::spawn_blocking};
use vivad_media::{Filter, Picture, PictureError, Preprocessor};
use vivad_models::vit;

/// A request's crops are decoded `GROUP` at a time. Across all requests, at most `PREPARED` wait as pixels.
const GROUP: usize = 16;
const PREPARED: usize = 128;
/// Live frames are decoded apart from photos, up to this many megapixels at once. A larger one counts as a photo. The
/// plan's allowance for the runtime includes them.
const LIVE_MEGAPIXELS: f64 = 9.0;
/// The memory for decoding one megapixel: four channels of 16 bits, and a rotated copy.
pub const DECODING_BYTES_A_MEGAPIXEL: f64 = 16e6;

#[derive(Clone, Default)]
pub struct Crop {
    pub image: Bytes,
    pub region: Option<Region>,
}

/// A crop's features, or why it could not be read.
pub type Reading = Result<Seen, String>;

#[derive(Debug)]
pub struct Seen {
    pub features: Features,
    /// Whether the crop shows nothing, as from a covered camera.
    pub is_blank: bool,
}

#[derive(Debug)]
pub struct Extracted {
    pub crops: Vec<Reading>,
    pub summary: Summary,
}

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
    pub(crate) fn add(&mut self, Seen { features, is_blank }: &Seen) {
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

/// `preprocessor_config.json`
#[derive(Deserialize)]
struct Preprocessing {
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
    fn build(self, size: usize, max_megapixels: f64) -> anyhow::Result<Preprocessor> {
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

pub struct Vision {
    pub provenance: Provenance,
    labels: Arc<[String]>,
    preprocessor: Preprocessor,
    max_crops: usize,
    prepared: Semaphore,
    /// Limits the photos being decoded to `limits.image_megapixels` in total. A permit is a hundredth of that limit.
    decoding: Arc<Semaphore>,
    /// Limits the live frames being decoded to [`LIVE_MEGAPIXELS`] in total. A permit is a hundredth of that limit.
    decoding_live: Arc<Semaphore>,
    width: usize,
    inbox: Inbox,
}

impl Vision {
    pub fn new(
        files: &Files,
        model: &vit::Config,
        config: &Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let preprocessor = files
            .json::<Preprocessing>("preprocessor_config.json")?
            .build(model.image_size, config.limits.image_megapixels)?;
        Ok(Self {
            provenance,
            labels: model.labels().into(),
            preprocessor,
            max_crops: config.limits.crops,
            prepared: Semaphore::new(PREPARED),
            decoding: Arc::new(Semaphore::new(100)),
            decoding_live: Arc::new(Semaphore::new(100)),
            width: model.stack.width,
            inbox,
        })
    }

    /// The memory for the crops' f32 results, which are held twice: as computed, and in the encoded reply.
    pub fn result_bytes(&self, crops: usize) -> usize {
        8 * crops.min(self.max_crops) * (self.width + self.labels.len())
    }

    pub fn empty_summary(&self) -> Summary {
        Summary { labels: self.labels.clone(), ..Summary::default() }
    }

    pub async fn extract(&self, crops: Vec<Crop>) -> Result<Done<Extracted>> {
        if crops.len() > self.max_crops {
            return Err(Error::over_limit("crops", crops.len(), "crops", self.max_crops));
        }
        let mut timing = Timing::start();
        let mut extracted = Extracted { crops: Vec::new(), summary: self.empty_summary() };
        let groups: Vec<_> = crops.chunks(GROUP).map(<[_]>::to_vec).collect();
        let groups = stream::iter(groups).map(async |group| {
            let _permit = self.prepared.acquire_many(group.len() as u32).await;
            self.read(group, None).await
        });
        let mut groups = groups.buffered(2).boxed();
        while let Some(group) = groups.next().await {
            for (reading, worked) in group? {
                worked.into_iter().for_each(|worked| timing.add(worked));
                reading.iter().for_each(|features| extracted.summary.add(features));
                extracted.crops.push(reading);
            }
        }
        Ok(Done { value: extracted, provenance: self.provenance.clone(), timing })
    }

    async fn pixels(&self, crop: Crop, is_live: bool) -> Result<Result<Picture, PictureError>> {
        let preprocessor = self.preprocessor.clone();
        let image = crop.image.clone();
        let measure = move || preprocessor.megapixels(&image);
        let megapixels = if is_live { spawn_blocking(measure).await? } else { prepare(move || Ok(measure())).await? };
        let preprocessor = self.preprocessor.clone();
        let decode = move || preprocessor.picture(&crop.image, crop.region);
        // Face crops round down to no permit, so they never wait behind a larger image.
        let permits = |limit: f64| (100.0 * megapixels / limit) as u32;
        if is_live && megapixels <= LIVE_MEGAPIXELS {
            let permit = self.decoding_live.clone().acquire_many_owned(permits(LIVE_MEGAPIXELS)).await;
            return Ok(spawn_blocking(move || (decode(), permit).0).await?);
        }
        let permit = self.decoding.clone().acquire_many_owned(permits(self.preprocessor.max_megapixels)).await;
        prepare(move || Ok((decode(), permit).0)).await
    }

    /// Decodes the crops and runs the model on them. For live frames, `awaited` is the flag of their answer.
    pub async fn read(
        &self,
        crops: Vec<Crop>,
        awaited: Option<Arc<AtomicBool>>,
    ) -> Result<Vec<(Reading, Option<Range<Instant>>)>> {
        let is_live = awaited.is_some();
        let mut jobs = Vec::new();
        let mut results = Vec::new();
        let decoding = crops.into_iter().map(|crop| self.pixels(crop, is_live));
        for pixels in futures::future::join_all(decoding).await {
            results.push(pixels.map_err(|error| error.to_string()).and_then(|pixels| {
                let Picture { pixels, is_blank } = pixels.map_err(|error| error.to_string())?;
                let (reply, pending) = Pending::new();
                jobs.push(Job {
                    task: Task::Crop { pixels, reply },
                    priority: if is_live { Priority::Frame } else { Priority::Normal },
                    awaited: awaited.clone(),
                });
                Ok((pending, is_blank))
            }));
        }
        self.inbox.submit(jobs).await?;
        let mut readings = Vec::new();
        for result in results {
            readings.push(match result {
                Ok((pending, is_blank)) => {
                    pending.wait().await.map(|(features, worked)| (Ok(Seen { features, is_blank }), Some(worked)))?
                }
                Err(cause) => (Err(cause), None),
            });
        }
        Ok(readings)
    }
}
