pub mod bench;
pub mod clients;
pub mod demo;
pub mod doctor;
pub mod eval;
pub mod interview;
pub mod plan;
pub mod serve;
