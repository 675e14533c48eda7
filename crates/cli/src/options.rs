//! Options that several commands take.

use anyhow::{Result, bail};
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use std::path::{Path, PathBuf};
use vivad_engine::{Config, Profile};

pub fn profiles() -> impl TypedValueParser<Value = Profile> {
    PossibleValuesParser::new(["small", "t4"]).map(|name| if name == "t4" { Profile::T4 } else { Profile::Small })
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
