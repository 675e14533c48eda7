//! The command line.

use crate::{
    commands::{bench, clients, demo, doctor, eval, interview, plan, serve},
    connection::Server,
    options::{Source, profiles},
};
use clap::{Parser, Subcommand};
use std::sync::LazyLock;
use vivad_engine::{BUILD, Profile};

static VERSION: LazyLock<String> = LazyLock::new(|| format!("{} ({})", env!("CARGO_PKG_VERSION"), *BUILD));

/// Speech, vision, embedding and language models on one GPU, for live interviews
#[derive(Parser)]
#[command(name = "vivad", version = VERSION.as_str())]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Play one interview answer through all four models of the small profile
    Demo(demo::Arguments),
    /// Serve the models over gRPC and HTTP
    Serve(serve::Arguments),
    /// Print a commented config
    Init {
        #[arg(long, default_value = "t4", value_parser = profiles())]
        profile: Profile,
    },
    /// Download the models, so that they start without a network
    Pull {
        #[command(flatten)]
        source: Source,
    },
    /// Print the memory plan, and how many interviews fit; needs no GPU and no weights
    Plan(plan::Arguments),
    /// Check every fused operation and every model against its reference
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    Trial { request: String },
    /// Measure speed, beside stock candle-transformers
    Bench(bench::Arguments),
    /// Transcribe a recording
    Transcribe(clients::Transcribe),
    /// Turn face crops into feature vectors
    Features(clients::Features),
    /// Turn sentences into vectors
    Embed(clients::Embed),
    /// Answer a prompt
    Generate(clients::Generate),
    /// Play a recording as live interviews, in real time, and report the waits for transcripts and replies
    Interview(interview::Arguments),
    /// Judge a model or an adapter on cases, and compare runs
    #[command(subcommand)]
    Eval(eval::Command),
    /// Show a server's models, adapters and memory
    Status {
        #[command(flatten)]
        server: Server,
    },
    /// Make a server read its config's adapters again
    Reload {
        #[command(flatten)]
        server: Server,
    },
}
