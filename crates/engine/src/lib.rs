//! Builds the runtime, the roles and the interviews from a config, and gives their status. It knows no wire format.
//!
//! It also re-exports what the server and the commands need of the crates below it.

mod build_id;
mod engine;
mod kernels;
mod planning;
mod reload;
mod status;

pub use build_id::BUILD;
pub use engine::Engine;
pub use kernels::{KernelChoice, PartChoice, TrialRequest, Verdict, choose_kernels};
pub use planning::{open_device, predict_plan, pull};
pub use status::{RoleStatus, Status};
pub use vivad_config::{self as config, Config, Profile, Role, Shapes};
pub use vivad_interview::*;
pub use vivad_media::{AudioFormat, Levels, Mixing, Pcm, Region, SampleType};
pub use vivad_roles::*;
pub use vivad_runtime::{
    BODY_COPIES, Done, Error, MemoryBudget, Plan, Provenance, Readiness, Reservation, Result, Timing, call_span,
    prepare,
};
pub use vivad_scheduler::{Costs, Priority, T4, T4Settings, simulation};
pub use vivad_store::{Files, Progress, hex};
pub use vivad_text::{
    Citation, Constraint, Finish, JsonShape, Message, Piece, Rules, Said, Sampling, Span, TokenLogprob, Tool, ToolCall,
    ToolChoice, parse_json, read_text,
};
