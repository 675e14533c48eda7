//! What OpenAI's and Ollama's embedding routes have in common.

use super::{Failure, Result, extensions, fields::Fields};
use serde_json::Value;
use std::num::NonZeroUsize;
use vivad_engine::{Embedded, Embedder, Engine, Overflow};

/// Embeds the request's `input`. It consumes the remaining fields, and refuses unsupported ones.
pub async fn embed(engine: &Engine, mut fields: Fields, overflow: Overflow, ignored_fields: &str) -> Result<Embedded> {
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
    let priority = extensions::priority(&mut fields)?;
    fields.finish(ignored_fields, &Value::Null)?;
    let size = engine.front::<Embedder>()?.hidden_size;
    if dimensions.is_some_and(|asked| asked.get() != size) {
        return Err(Failure::of_field("dimensions".into(), &format!("is not supported, except as {size}")));
    }
    let normalize = true;
    Ok(engine.front::<Embedder>()?.embed(texts, normalize, overflow, priority).await?)
}

pub fn tokens(done: &Embedded) -> usize {
    done.value.iter().map(|one| one.tokens).sum()
}
