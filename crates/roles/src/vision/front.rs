//! Decodes images, and sends their pixels to the ViT.

use super::{
    preprocessing::Preprocessing,
    runner::CropCall,
    summary::{CropFeatures, Summary},
};
use crate::Front;
use bytes::Bytes;
use futures::{StreamExt, stream};
use std::{ops::Range, sync::Arc, time::Instant};
use tokio::{sync::Semaphore, task::spawn_blocking};
use vivad_config::Role;
use vivad_media::{Picture, PictureError, Preprocessor, Region};
use vivad_models::vit;
use vivad_runtime::{Done, Error, Inbox, Provenance, Result, Timing, Urgency, prepare, prepare_at};
use vivad_scheduler::Priority;
use vivad_store::Files;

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

impl Front for Vision {
    fn role() -> Role {
        Role::Vision
    }
}

impl Vision {
    pub(super) fn new(
        files: &Files,
        model: &vit::Config,
        provenance: Provenance,
        inbox: Inbox,
    ) -> anyhow::Result<Self> {
        let limits = inbox.runtime.config.limits;
        let preprocessor = files
            .json::<Preprocessing>("preprocessor_config.json")?
            .build(model.image_size, limits.image_megapixels)?;
        Ok(Self {
            provenance,
            labels: model.labels().into(),
            preprocessor,
            max_crops: limits.crops,
            prepared: Semaphore::new(MAX_DECODED_CROPS),
            decoding: Arc::new(Semaphore::new(100)),
            decoding_live: Arc::new(Semaphore::new(100)),
            hidden_size: model.stack.hidden_size,
            inbox,
        })
    }

    pub fn empty_summary(&self) -> Summary {
        Summary::new(self.labels.clone())
    }

    pub async fn extract(&self, crops: Vec<Crop>) -> Result<Done<Extracted>> {
        if crops.len() > self.max_crops {
            return Err(Error::over_limit("crops", crops.len(), "crops", self.max_crops));
        }
        let _permit = self.inbox.permit()?;
        // The f32 results are held twice: as computed, and in the encoded reply.
        let _reservation =
            self.inbox.runtime.host_memory.reserve(8 * crops.len() * (self.hidden_size + self.labels.len()))?;
        let mut timing = Timing::start();
        let mut extracted = Extracted { crops: Vec::new(), summary: self.empty_summary() };
        let groups: Vec<_> = crops.chunks(DECODE_BATCH).map(<[_]>::to_vec).collect();
        let groups = stream::iter(groups).map(async |group| {
            let _permit = self.prepared.acquire_many(group.len() as u32).await;
            self.infer(group, &Urgency::default()).await
        });
        let mut groups = groups.buffered(2).boxed();
        while let Some(group) = groups.next().await {
            for (reading, compute_span) in group? {
                if let Some(compute_span) = compute_span {
                    timing.add(compute_span);
                }
                if let Ok(features) = &reading {
                    extracted.summary.add(features);
                }
                extracted.crops.push(reading);
            }
        }
        Ok(Done { value: extracted, provenance: self.provenance.clone(), timing })
    }

    async fn pixels(&self, crop: Crop, priority: Priority) -> Result<Result<Picture, PictureError>> {
        let preprocessor = self.preprocessor.clone();
        let image = crop.image.clone();
        let megapixels = prepare_at(priority, move || Ok(preprocessor.megapixels(&image))).await?;
        let preprocessor = self.preprocessor.clone();
        let decode = move || preprocessor.picture(&crop.image, crop.region);
        // Face crops round down to no permit, so they never wait behind a larger image.
        let permits = |limit: f64| (100.0 * megapixels / limit) as u32;
        if priority.is_for_an_interview() && megapixels <= LIVE_MEGAPIXELS {
            let permit = self.decoding_live.clone().acquire_many_owned(permits(LIVE_MEGAPIXELS)).await;
            return Ok(spawn_blocking(move || (decode(), permit).0).await?);
        }
        let permit = self.decoding.clone().acquire_many_owned(permits(self.preprocessor.max_megapixels)).await;
        prepare(move || Ok((decode(), permit).0)).await
    }

    /// Decodes the crops and runs the model on them.
    pub async fn infer(
        &self,
        crops: Vec<Crop>,
        urgency: &Urgency,
    ) -> Result<Vec<(CropResult, Option<Range<Instant>>)>> {
        let mut jobs = Vec::new();
        let mut results = Vec::new();
        let decoding = crops.into_iter().map(|crop| self.pixels(crop, urgency.priority()));
        for pixels in futures::future::join_all(decoding).await {
            results.push(pixels.map_err(|error| error.to_string()).and_then(|pixels| {
                let Picture { pixels, is_blank } = pixels.map_err(|error| error.to_string())?;
                let (job, pending) = CropCall::job(pixels, urgency);
                jobs.push(job);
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
