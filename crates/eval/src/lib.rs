//! Cases, the judge, stored runs and their comparison. It is a client of the server.
//!
//! It depends on `vivad-proto`, and on `vivad-text` only to read text files as the server does.

mod answers;
mod cases;
mod compare;
mod journal;
mod json;
mod judge;
mod openai_form;
mod records;
mod run;

pub use answers::{Answers, Sampling};
pub use cases::read_cases;
pub use compare::Comparison;
pub use run::{Failure, Run, Summary};
