//! Chat completion.

mod adapters;
mod candle;
mod front;
mod generation;
mod kv_budget;
mod language;
mod prompts;
mod request;
mod runner;
mod seeded;
mod sequence;

pub use adapters::{ADAPTER_FILES, AdapterInfo, SavedAdapter};
pub use candle::CandleLlm;
pub use front::Llm;
pub use generation::{Generated, Generation};
pub use request::GenerateRequest;
pub use sequence::Lease;

use crate::model::RoleDefinition;

pub(crate) const DEFINITION: RoleDefinition = RoleDefinition { read: candle::read, seeded: seeded::files };
