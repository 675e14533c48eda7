//! `/api/embed`

use crate::http::{Result, Served, body::Object, embedding};
use axum::{Json, extract::State, response::IntoResponse};
use serde::Serialize;
use std::time::Instant;
use vivad_engine::{Overflow, Provenance};

#[derive(Serialize)]
struct Reply {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u128,
    load_duration: u8,
    prompt_eval_count: usize,
    provenance: Provenance,
}

pub async fn embed(State(engine): Served, Object(mut fields, _held): Object) -> Result {
    let overflow = if fields.optional("truncate")? == Some(false) { Overflow::Reject } else { Overflow::Truncate };
    let start = Instant::now();
    let vectors = embedding::embed(&engine, fields, overflow, "model keep_alive options").await?;
    let reply = Reply {
        model: vectors.provenance.model.clone(),
        embeddings: vectors.values,
        total_duration: start.elapsed().as_nanos(),
        load_duration: 0,
        prompt_eval_count: vectors.tokens,
        provenance: vectors.provenance,
    };
    Ok(Json(reply).into_response())
}
