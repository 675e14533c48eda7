//! Finds the face in a whole frame. Each frame stands alone, so nobody is identified or tracked.

use anyhow::{Context, Result};
use vivad_config::{Config, Location};
use vivad_media::{Filter, Image, PictureError, Region};
use vivad_models::yunet::{Face, YuNet};
use vivad_runtime::Provenance;
use vivad_store::{Files, Progress};

const FILE: &str = "face_detection_yunet_2023mar.onnx";
/// A larger frame is scaled down to this many pixels on its longer side, in which faces of 20 to 600 pixels are found.
const LONGEST_SIDE: u32 = 640;
/// A face in a dark room, in profile or tilted by 50 degrees scores about 0.8, and other things up to 0.65.
const LEAST_SCORE: f32 = 0.7;
/// A second face with this share of the largest one's area is of a like size.
const LIKE_AREA: f32 = 0.5;
/// The side of the square that the ViT gets, in longer sides of the face's box.
const CROP_SCALE: f32 = 1.2;

/// What was found in one frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faces {
    pub count: u32,
    pub largest: Option<Region>,
    pub is_ambiguous: bool,
}

pub struct FaceDetector {
    pub provenance: Provenance,
    model: YuNet,
}

impl FaceDetector {
    /// `None` if the config has none, or stands on seeded weights. This blocks.
    pub fn open(config: &Config, progress: Progress) -> Result<Option<Self>> {
        let (Some(table), Some(_), None) = (&config.faces, &config.vision, config.synthetic) else { return Ok(None) };
        let open = || {
            let location = Location { model: &table.model, revision: table.revision.as_deref() };
            let files = Files::open(location, config.folder(), Some(progress))?;
            let path = match files.single_file() {
                Some(path) => path.to_owned(),
                None => files.path(FILE)?,
            };
            let model = YuNet::load(&std::fs::read(&path)?)
                .with_context(|| format!("{} is not the YuNet of {FILE}", path.display()))?;
            let provenance = Provenance {
                revision: files.revision().into(),
                model: files.name,
                precision: "f32".into(),
                engine: "vivad",
                ..Provenance::default()
            };
            anyhow::Ok(Some(Self { provenance, model }))
        };
        open().context("[faces]")
    }

    /// Also gives the square around the largest face, which the ViT should get.
    pub(super) fn find(&self, image: &Image) -> Result<(Faces, Option<Region>), PictureError> {
        let size = image.size();
        let scale = (LONGEST_SIDE as f32 / size[0].max(size[1]) as f32).min(1.0);
        let scaled = size.map(|side| ((side as f32 * scale).round() as u32).max(1));
        let mut found = self.model.detect(&image.resized(scaled, Filter::Bilinear)?, scaled[0] as usize, LEAST_SCORE);
        found.retain(|face| clipped(face, scale, size).is_some());
        found.sort_by(|a, b| b.area().total_cmp(&a.area()));
        let Some(largest) = found.first() else { return Ok((Faces::default(), None)) };
        let faces = Faces {
            count: found.len() as u32,
            largest: clipped(largest, scale, size),
            is_ambiguous: found.get(1).is_some_and(|second| second.area() >= LIKE_AREA * largest.area()),
        };
        Ok((faces, clipped(&square_around(largest, scaled), scale, size)))
    }
}

/// At an edge the square moves inwards, so that the face is not stretched.
fn square_around(face: &Face, size: [u32; 2]) -> Face {
    let side = CROP_SCALE * face.width.max(face.height);
    let start = |centre: f32, length: u32| (centre - side / 2.0).min(length as f32 - side).max(0.0);
    let x = start(face.x + face.width / 2.0, size[0]);
    let y = start(face.y + face.height / 2.0, size[1]);
    Face { x, y, width: side, height: side, ..*face }
}

/// The box in the pixels of the image before it was scaled. `None` if it has none.
fn clipped(face: &Face, scale: f32, [width, height]: [u32; 2]) -> Option<Region> {
    let pixel = |at: f32, length: u32| ((at / scale).round() as u32).min(length);
    let [x, right] = [face.x, face.x + face.width].map(|at| pixel(at, width));
    let [y, bottom] = [face.y, face.y + face.height].map(|at| pixel(at, height));
    (x < right && y < bottom).then(|| Region { x, y, width: right - x, height: bottom - y })
}
