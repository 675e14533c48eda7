//! What OpenAI's and Ollama's embedding routes have in common.

use super::{Failure, Result, fields::Fields};
use serde_json::Value;
use std::num::NonZeroUsize;
use vivad_engine::{Embedder, Engine, Overflow, Priority, Provenance};

pub struct Vectors {
    pub values: Vec<Vec<f32>>,
    pub tokens: usize,
    pub truncated: Vec<bool>,
    pub provenance: Provenance,
}

/// Embeds the request's `input`. It consumes the remaining fields, and refuses unsupported ones.
pub async fn embed(engine: &Engine, mut fields: Fields, overflow: Overflow, ignored_fields: &str) -> Result<Vectors> {
    if fields.peek("input").is_null() {
        return Err(fields.refuse("input", "is missing"));
    }
    let first = &fields.peek("input")[0];
    if first.is_number() || first[0].is_number() {
        let advice = "holds token ids, which are another model's; send text, in LangChain with `check_embedding_ctx_length=False`";
        return Err(fields.refuse("input", advice));
    }
    let texts = fields.strings("input")?;
    let dimensions = fields.optional::<NonZeroUsize>("dimensions")?;
    fields.finish(ignored_fields, &Value::Null)?;
    let size = engine.front::<Embedder>()?.hidden_size;
    if dimensions.is_some_and(|asked| asked.get() != size) {
        return Err(Failure::of_field("dimensions".into(), &format!("is not supported, except as {size}")));
    }
    let normalize = true;
    let done = engine.front::<Embedder>()?.embed(texts, normalize, overflow, Priority::Normal).await?;
    let tokens = done.value.iter().map(|one| one.tokens).sum();
    let truncated = done.value.iter().map(|one| one.truncated).collect();
    Ok(Vectors {
        truncated,
        values: done.value.into_iter().map(|one| one.values).collect(),
        tokens,
        provenance: done.provenance,
    })
}
