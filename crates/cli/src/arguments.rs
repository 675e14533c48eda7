//! The command line.

use crate::{
    commands::{bench, clients, demo, doctor, eval, interview, plan, serve},
    connection::Server,
};
use anyhow::{Result, bail};
use clap::{
    Args, Parser, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
};
use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};
use vivad_engine::{BUILD, Config, Profile, config::DeviceKind};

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

pub fn profiles() -> impl TypedValueParser<Value = Profile> {
    PossibleValuesParser::new(["small", "t4"]).map(|name| if name == "t4" { Profile::T4 } else { Profile::Small })
}

pub fn device_kind(text: &str) -> Result<DeviceKind, String> {
    text.to_owned().try_into()
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Source {
    /// A config file [default: ./models.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A built-in config
    #[arg(long, value_parser = profiles())]
    profile: Option<Profile>,
}

impl Source {
    pub fn config(self) -> Result<Config> {
        let default = Path::new("models.toml");
        match (self.profile, self.config) {
            (Some(profile), _) => Ok(profile.config()),
            (_, Some(path)) => Config::read(&path),
            _ if default.exists() => Config::read(default),
            _ => bail!(
                "there is no models.toml here; use `--profile small` (any CPU), `--profile t4` (a 16 GB GPU) or `--config FILE`"
            ),
        }
    }
}
