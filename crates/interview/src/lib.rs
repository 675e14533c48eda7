//! A live interview.
//!
//! The listener reads the caller's messages and starts work. The reporter waits for that work and sends its results
//! in order. The short queue between them is the back-pressure: audio is never dropped, only read later. Each reply is
//! a task of its own, which follows what the reporter has sent. All of them send through the outbox, whose ledger
//! gives the checkpoints from which another stream can go on.

mod admission;
mod answers;
mod audio;
mod demand;
mod drain;
mod frames;
mod hearing;
mod interview;
mod ledger;
mod listener;
mod messages;
mod outbox;
mod rate_limiter;
mod replies;
mod reply;
mod reporter;
mod sentence;
mod spoken;
mod tail;
#[cfg(test)]
mod testing;
mod turns;
mod words;

pub use admission::{Admission, MAX_SIMULATED_INTERVIEWS, assumed_prompts, scenario};
pub use interview::{INTERVIEW_BYTES, Interview, REPLY_BYTES};
pub use messages::*;
