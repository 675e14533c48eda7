//! Face crops and whole frames to feature vectors.

mod faces;
mod front;
mod models;
mod preprocessing;
mod runner;
mod seeded;
mod summary;

pub use faces::{FaceDetector, Faces};
pub use front::{Crop, CropResult, Extracted, Vision};
pub use models::{CandleVit, OnnxVit};
pub use summary::{CropFeatures, LeftOut, Summary};
pub use vivad_models::vit::Features;

use crate::model::RoleDefinition;

pub(crate) const DEFINITION: RoleDefinition = RoleDefinition { read: models::read, seeded: seeded::files };
