//! A folder for each role. In it are the role's front, which turns calls into jobs, and its models: one for each
//! engine, with the runner that takes those jobs on the device thread.

mod embedding;
mod front;
mod kernels;
mod llm;
mod model;
mod spec;
mod speech;
#[cfg(test)]
mod tests;
mod vision;

pub use embedding::*;
pub use front::{Front, Fronts};
pub use kernels::{Part, Subject};
pub use llm::*;
pub use model::{Loaded, Setup};
pub use spec::ModelSpec;
pub use speech::*;
pub use vision::*;

use vivad_config::Role;

fn definition(role: Role) -> model::RoleDefinition {
    match role {
        Role::Speech => speech::DEFINITION,
        Role::Vision => vision::DEFINITION,
        Role::Embedding => embedding::DEFINITION,
        Role::Llm => llm::DEFINITION,
    }
}
