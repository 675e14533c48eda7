//! Sentences to vectors, and ranking by them.

mod front;
mod models;
mod modules;
mod rank;
mod recent;
mod runner;
mod seeded;

pub use front::{Embedded, Embedder, Embedding, Overflow};
pub use models::{CandleEmbedder, OnnxEmbedder};
pub use rank::{RankRequest, Ranked, Ranking};

use crate::model::RoleDefinition;

pub(crate) const DEFINITION: RoleDefinition = RoleDefinition { read: models::read, seeded: seeded::files };
