//! A sentence-transformers model's `modules.json`.

use anyhow::bail;
use serde_json::Value;
use vivad_models::sentence::Pooling;
use vivad_store::Files;

/// What sentence-transformers puts after the encoder.
pub struct Modules {
    pub pooling: Pooling,
    pub normalizes: bool,
}

impl Modules {
    pub fn read(files: &Files) -> anyhow::Result<Self> {
        let mut this = Self { pooling: Pooling::Mean, normalizes: false };
        for module in files.optional::<Vec<Value>>("modules.json")?.unwrap_or_default() {
            match module["type"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default() {
                "Transformer" => {}
                "Normalize" => this.normalizes = true,
                "Pooling" => {
                    this.pooling =
                        pooling(&files.json(&format!("{}/config.json", module["path"].as_str().unwrap_or(".")))?)?
                }
                other => bail!("{} has a `{other}` module, which is not supported", files.name),
            }
        }
        Ok(this)
    }
}

fn pooling(config: &serde_json::Map<String, Value>) -> anyhow::Result<Pooling> {
    let flags = config.iter().filter(|(_, on)| **on == true).filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match flags.chain(config.get("pooling_mode").and_then(Value::as_str)).collect::<Vec<_>>()[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["max" | "max_tokens"] => Ok(Pooling::Max),
        ref modes => bail!("the pooling {modes:?} is not supported, only one of mean, cls and max"),
    }
}
