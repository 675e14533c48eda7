//! Face crops to feature vectors.

mod preprocessing;
mod summary;

pub use summary::Summary;

use crate::{
    Config, Done, Error, Features, Files, Priority, Provenance, Region, Result, Timing,
    device::{Inbox, Job, Pending, Task},
    preparation::prepare_unless_live,
    prepare,
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use preprocessing::Preprocessing;
use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};
use tokio::{sync::Semaphore, task::spawn_blocking};
use vivad_media::{Picture, PictureError, Preprocessor};
use vivad_models::vit;

/// A request's crops are decoded `DECODE_BATCH` at a time. Across all requests, at most `MAX_DECODED_CROPS` wait as
/// pixels.
const DECODE_BATCH: usize = 16;
const MAX_DECODED_CROPS: usize = 128;
/// Live frames are decoded apart from photos, up to this many megapixels at once. A larger one counts as a photo. The
/// memory plan counts them in the runtime's overhead.
const LIVE_MEGAPIXELS: f64 = 9.0;
/// The memory for decoding one megapixel: four channels of 16 bits, and a rotated copy.
pub const DECODING_BYTES_A_MEGAPIXEL: f64 = 16e6;

#[derive(Clone, Default)]
pub struct Crop {
    pub image: Bytes,
    pub region: Option<Region>,
}

/// A crop's features, or why it could not be read.
pub type CropResult = Result<CropFeatures, String>;

#[derive(Debug)]
pub struct CropFeatures {
    pub features: Features,
    /// Whether the crop shows nothing, as from a covered camera.
    pub is_blank: bool,
}

#[derive(Debug)]
pub struct Extracted {
    pub crops: Vec<CropResult>,
    pub summary: Summary,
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
    hidden_size: usize,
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
            prepared: Semaphore::new(MAX_DECODED_CROPS),
            decoding: Arc::new(Semaphore::new(100)),
            decoding_live: Arc::new(Semaphore::new(100)),
            hidden_size: model.stack.hidden_size,
            inbox,
        })
    }

    /// The memory for the crops' f32 results, which are held twice: as computed, and in the encoded reply.
    pub fn result_bytes(&self, crops: usize) -> usize {
        8 * crops.min(self.max_crops) * (self.hidden_size + self.labels.len())
    }

    pub fn empty_summary(&self) -> Summary {
        Summary::new(self.labels.clone())
    }

    pub async fn extract(&self, crops: Vec<Crop>) -> Result<Done<Extracted>> {
        if crops.len() > self.max_crops {
            return Err(Error::over_limit("crops", crops.len(), "crops", self.max_crops));
        }
        let mut timing = Timing::start();
        let mut extracted = Extracted { crops: Vec::new(), summary: self.empty_summary() };
        let groups: Vec<_> = crops.chunks(DECODE_BATCH).map(<[_]>::to_vec).collect();
        let groups = stream::iter(groups).map(async |group| {
            let _permit = self.prepared.acquire_many(group.len() as u32).await;
            self.infer(group, None).await
        });
        let mut groups = groups.buffered(2).boxed();
        while let Some(group) = groups.next().await {
            for (reading, compute_span) in group? {
                compute_span.into_iter().for_each(|compute_span| timing.add(compute_span));
                reading.iter().for_each(|features| extracted.summary.add(features));
                extracted.crops.push(reading);
            }
        }
        Ok(Done { value: extracted, provenance: self.provenance.clone(), timing })
    }

    async fn pixels(&self, crop: Crop, is_live: bool) -> Result<Result<Picture, PictureError>> {
        let preprocessor = self.preprocessor.clone();
        let image = crop.image.clone();
        let megapixels = prepare_unless_live(is_live, move || Ok(preprocessor.megapixels(&image))).await?;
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

    /// Decodes the crops and runs the model on them. Live frames pass `awaited`, which is set once their answer
    /// has ended.
    pub async fn infer(
        &self,
        crops: Vec<Crop>,
        awaited: Option<Arc<AtomicBool>>,
    ) -> Result<Vec<(CropResult, Option<Range<Instant>>)>> {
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
                Ok((pending, is_blank)) => pending
                    .wait()
                    .await
                    .map(|(features, compute_span)| (Ok(CropFeatures { features, is_blank }), Some(compute_span)))?,
                Err(cause) => (Err(cause), None),
            });
        }
        Ok(readings)
    }
}
