//! `/api/embed`, and the older `/api/embeddings`

use crate::http::{Result, Served, body::Object, embedding};
use axum::{Json, extract::State, response::IntoResponse};
use serde::Serialize;
use serde_json::{Value, json};
use std::time::Instant;
use vivad_engine::{Embedder, Overflow, Priority, Provenance};

#[derive(Serialize)]
struct Reply {
    model: String,
    embeddings: Vec<Vec<f32>>,
    /// For each text, whether it was truncated before it was embedded.
    truncated: Vec<bool>,
    total_duration: u128,
    load_duration: u8,
    prompt_eval_count: usize,
    provenance: Provenance,
}

pub async fn embed(State(engine): Served, Object(mut fields, _held): Object) -> Result {
    let overflow = match fields.optional("truncate")? {
        Some(true) => Overflow::Truncate,
        Some(false) => Overflow::Reject,
        None => Overflow::Average,
    };
    let start = Instant::now();
    let done = embedding::embed(&engine, fields, overflow, "model keep_alive options").await?;
    let reply = Reply {
        model: done.provenance.model.clone(),
        truncated: done.value.iter().map(|one| one.truncated).collect(),
        total_duration: start.elapsed().as_nanos(),
        load_duration: 0,
        prompt_eval_count: embedding::tokens(&done),
        embeddings: done.value.into_iter().map(|one| one.values).collect(),
        provenance: done.provenance,
    };
    Ok(Json(reply).into_response())
}

/// As in Ollama, its vector is not normalised, and an empty prompt has none.
pub async fn embeddings(State(engine): Served, Object(mut fields, _held): Object) -> Result<Json<Value>> {
    let texts = Vec::from_iter(fields.optional::<String>("prompt")?.filter(|prompt| !prompt.is_empty()));
    fields.finish("model keep_alive options", &Value::Null)?;
    let mut done = engine.front::<Embedder>()?.embed(texts, false, Overflow::Average, Priority::Normal).await?;
    let embedding = done.value.pop().unwrap_or_default();
    Ok(Json(json!({"embedding": embedding.values, "truncated": embedding.truncated, "provenance": done.provenance})))
}
