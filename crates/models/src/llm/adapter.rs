//! LoRA adapters as PEFT saves them. An adapter with any setting or tensor that vivad would not apply is refused.

use super::{Config, PROJECTIONS};
use crate::Checkpoint;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use vivad_ops::{Device, Lora, LoraWeights};

/// Settings that change what an adapter computes, and must be off.
const UNSUPPORTED: [&str; 11] = [
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
];

/// The named values of `init_lora_weights` that leave the base model's weights alone. Others, such as PiSSA, change
/// them, so that the adapter by itself is not the trained model.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// `adapter_config.json`
#[derive(Deserialize)]
pub struct AdapterConfig {
    peft_type: String,
    r: Option<usize>,
    lora_alpha: Option<f32>,
    #[serde(default)]
    use_rslora: bool,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl AdapterConfig {
    fn check(&self) -> Result<()> {
        ensure!(self.peft_type == "LORA", "its `peft_type` is {}; only LORA is supported", self.peft_type);
        for key in UNSUPPORTED {
            match self.others.get(key) {
                None | Some(Value::Null | Value::Bool(false)) => {}
                Some(Value::Array(items)) if items.is_empty() => {}
                Some(_) => bail!("it sets `{key}`, which is not supported; train it again without"),
            }
        }
        let text = |key| self.others.get(key).and_then(Value::as_str);
        ensure!(text("bias").is_none_or(|bias| bias == "none"), "it trains `bias`, which is not supported");
        if let Some(init) = self.others.get("init_lora_weights").filter(|init| !(init.is_boolean() || init.is_null())) {
            ensure!(
                init.as_str().is_some_and(|init| PLAIN_INITS.contains(&init.to_lowercase().as_str())),
                "its `init_lora_weights` is {init}, which is not known to leave the base model alone; convert it to plain LoRA"
            );
        }
        Ok(())
    }

    /// A module's rank and scale.
    fn of(&self, module: &str) -> Result<(usize, f32)> {
        let rank =
            matched(&self.rank_pattern, module)?.map(|rank| rank as usize).or(self.r).context("it has no `r`")?;
        let alpha = matched(&self.alpha_pattern, module)?.or(self.lora_alpha).context("it has no `lora_alpha`")?;
        Ok((rank, alpha / if self.use_rslora { (rank as f32).sqrt() } else { rank as f32 }))
    }
}

/// The value of the first pattern that matches the end of the module's name.
fn matched(patterns: &Option<Map<String, Value>>, module: &str) -> Result<Option<f32>> {
    for (pattern, value) in patterns.iter().flatten() {
        let regex = regex::Regex::new(&format!(r"^(.*\.)?({pattern})$"));
        if regex.with_context(|| format!("its pattern `{pattern}` cannot be read"))?.is_match(module) {
            return Ok(Some(f32::deserialize(value)?));
        }
    }
    Ok(None)
}

pub fn load_adapter(
    adapter: &AdapterConfig,
    weights: &Checkpoint,
    model: &Config,
    max_rank: usize,
    device: &Device,
) -> Result<Lora> {
    adapter.check()?;
    let mut unused: BTreeMap<_, _> = weights.shapes().collect();
    ensure!(!unused.is_empty(), "its weights hold no tensor");
    let mut projections = Vec::new();
    for layer in 0..model.layers {
        for (name, [outputs, inputs]) in PROJECTIONS.iter().zip(model.shapes()) {
            let module = format!("model.layers.{layer}.{name}");
            let [lora_a, lora_b] = ["A", "B"].map(|factor| format!("base_model.model.{module}.lora_{factor}.weight"));
            let (down_shape, up_shape) = match (unused.remove(lora_a.as_str()), unused.remove(lora_b.as_str())) {
                (Some(lora_a), Some(lora_b)) => (lora_a, lora_b),
                (None, None) => {
                    projections.push(None);
                    continue;
                }
                _ => bail!("`{module}` has only one of lora_A and lora_B"),
            };
            let (rank, scale) = adapter.of(&module)?;
            ensure!(rank <= max_rank, "`{module}` has rank {rank}, but `llm.max_adapter_rank` is {max_rank}");
            ensure!(
                down_shape == [rank, inputs] && up_shape == [outputs, rank],
                "`{module}` has factors of {down_shape:?} and {up_shape:?}, but this model needs [{rank}, {inputs}] and \
                 [{outputs}, {rank}]; was it trained on another base model?"
            );
            let lora_a = weights.get(&lora_a, [rank, inputs])?.values()?;
            let lora_b = weights.get(&lora_b, [outputs, rank])?.values()?;
            let lora_b: Vec<_> =
                (0..rank).flat_map(|r| lora_b[r..].iter().step_by(rank)).map(|value| value * scale).collect();
            ensure!(
                lora_a.iter().chain(&lora_b).all(|value| value.is_finite()),
                "`{module}` holds NaN or infinite values"
            );
            projections.push(Some(LoraWeights { rank, lora_a, lora_b }));
        }
    }
    if let Some((name, _)) = unused.first_key_value() {
        bail!(
            "tensor `{name}` matches no projection of this model; only LoRA on the seven projections of this base model can be applied"
        );
    }
    Ok(Lora::new(projections, device)?)
}
