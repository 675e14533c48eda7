//! A model's files and weights: in a folder, on the hub, or seeded. It knows no role, and everything here blocks.

mod api;
mod download;
mod external;
mod files;
mod hub;
mod kind;
pub mod seeded;
mod weights;

pub use external::{ExternalFile, ensure_built};
pub use files::Files;
pub use hub::Progress;
pub use seeded::Seeded;
pub use weights::Weights;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
