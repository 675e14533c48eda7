//! The config, the typed async API and the device thread, with one module for each role.
//!
//! It depends on `vivad-scheduler`, `-models`, `-text`, `-media` and `-ops`, and knows no wire format.

mod admission;
mod build_id;
pub mod config;
mod demand;
mod device;
mod embedding;
mod engine;
mod error;
mod external_engine;
mod files;
mod interview;
mod kernels;
mod llm;
mod memory_budget;
mod metrics;
mod model_spec;
mod plan;
mod preparation;
mod role;
mod speech;
mod startup;
mod vision;
mod whisper;

pub use admission::MAX_SIMULATED_INTERVIEWS;
pub use build_id::BUILD;
pub use config::{Config, Profile};
pub use device::{Model, Roles};
pub use embedding::{Embedded, Embedding, Overflow};
pub use engine::{Engine, RoleStatus, Status};
pub use error::{Error, Result};
pub use files::{Files, Progress, Shapes};
pub use interview::{
    Answer, EndReason, Event, FrameTime, Input, Interview, InterviewOptions, ReplyEvent, ReplyRequest, ResumePoint,
    Said, Skipped,
};
pub use kernels::{KernelChoice, Part, PartChoice, Subject, TrialRequest, Verdict, choose_kernels};
pub use llm::{AdapterInfo, GenerateRequest, Generated, Generation};
pub use memory_budget::{BODY_COPIES, MemoryBudget, Reservation};
pub use model_spec::{Architecture, ModelSpec};
pub use plan::Plan;
pub use preparation::prepare;
pub use role::{Done, Provenance, Role, Timing};
pub use speech::{Rejected, Segment, Speaker, SpeechOptions, Transcript, Upload, Word, compression_ratio};
pub use startup::{open_device, pull};
pub use vision::{Crop, CropFeatures, CropResult, Extracted, Summary};
pub use vivad_media::{AudioFormat, Mixing, Pcm, Region, SampleType};
pub use vivad_models::vit::Features;
pub use vivad_scheduler::{Costs, Priority, T4, T4Settings, simulation};
pub use vivad_text::{
    Citation, Constraint, Finish, JsonShape, Message, Piece, Rules, Sampling, Tool, ToolCall, ToolChoice, parse_json,
    read_text,
};
pub use whisper::language_name;

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
