//! Decodes images, and sends their pixels to the ViT.

use super::{
    faces::{FaceDetector, Faces},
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
/// Finding a face counts as at least this many megapixels, for the maps that the detector holds.
const DETECTING_MEGAPIXELS: f64 = 0.5;

#[derive(Clone, Default)]
pub struct Crop {
    pub image: Bytes,
    pub region: Option<Region>,
    /// Whether the image, or its region, is a whole frame.
    pub find_face: bool,
}

/// What the host makes of a crop. There is no picture where it found no face.
type Prepared = Result<(Option<Picture>, Option<Faces>), PictureError>;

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
    detector: Option<Arc<FaceDetector>>,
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
        detector: Option<FaceDetector>,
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
            detector: detector.map(Arc::new),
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

    pub fn faces_provenance(&self) -> Option<&Provenance> {
        self.detector.as_ref().map(|detector| &detector.provenance)
    }

    pub fn check_finds_faces(&self) -> Result<()> {
        let complaint = || Error::Unconfigured("`find_face` needs a face detector; add [faces] to the config".into());
        self.detector.as_ref().map(drop).ok_or_else(complaint)
    }

    pub async fn extract(&self, crops: Vec<Crop>) -> Result<Done<Extracted>> {
        if crops.len() > self.max_crops {
            return Err(Error::over_limit("crops", crops.len(), "crops", self.max_crops));
        }
        if crops.iter().any(|crop| crop.find_face) {
            self.check_finds_faces()?;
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

    async fn pixels(&self, crop: Crop, priority: Priority) -> Result<Prepared> {
        if crop.find_face {
            self.check_finds_faces()?;
        }
        let detector = if crop.find_face { self.detector.clone() } else { None };
        let preprocessor = self.preprocessor.clone();
        let image = crop.image.clone();
        let megapixels = prepare_at(priority, move || Ok(preprocessor.megapixels(&image))).await?;
        let preprocessor = self.preprocessor.clone();
        let megapixels = if crop.find_face { megapixels.max(DETECTING_MEGAPIXELS) } else { megapixels };
        let decode = move || prepare_crop(&crop, &preprocessor, detector.as_deref());
        // Face crops round down to no permit, so they never wait behind a larger image.
        let permits = |limit: f64| (100.0 * megapixels / limit).min(100.0) as u32;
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
                let (picture, faces) = pixels.map_err(|error| error.to_string())?;
                let mut read = CropFeatures { faces, ..CropFeatures::default() };
                let Some(Picture { pixels, is_blank }) = picture else { return Ok((read, None)) };
                read.is_blank = is_blank;
                let (job, pending) = CropCall::job(pixels, urgency);
                jobs.push(job);
                Ok((read, Some(pending)))
            }));
        }
        self.inbox.submit(jobs).await?;
        let mut readings = Vec::new();
        for result in results {
            readings.push(match result {
                Ok((read, Some(pending))) => {
                    let (features, compute_span) = pending.wait().await?;
                    (Ok(CropFeatures { features, ..read }), Some(compute_span))
                }
                Ok((read, None)) => (Ok(read), None),
                Err(cause) => (Err(cause), None),
            });
        }
        Ok(readings)
    }
}

fn prepare_crop(crop: &Crop, preprocessor: &Preprocessor, detector: Option<&FaceDetector>) -> Prepared {
    let image = preprocessor.decode(&crop.image)?.crop(crop.region)?;
    let Some(detector) = detector else { return Ok((Some(preprocessor.picture(&image)?), None)) };
    let (mut faces, square) = detector.find(&image)?;
    if let Some((largest, region)) = faces.largest.as_mut().zip(crop.region) {
        largest.x += region.x;
        largest.y += region.y;
    }
    let picture = if square.is_some() { Some(preprocessor.picture(&image.crop(square)?)?) } else { None };
    Ok((picture, Some(faces)))
}
