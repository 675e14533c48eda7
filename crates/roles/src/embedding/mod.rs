//! Sentences to vectors.

mod front;
mod models;
mod modules;
mod runner;
mod seeded;

pub use front::{Embedded, Embedder, Embedding, Overflow};
pub use models::{CandleEmbedder, OnnxEmbedder};

use crate::model::RoleDefinition;

pub(crate) const DEFINITION: RoleDefinition = RoleDefinition { read: models::read, seeded: seeded::files };
