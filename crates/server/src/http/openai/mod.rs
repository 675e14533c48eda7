//! OpenAI's API.

mod chat;
mod embeddings;
mod subtitles;
mod transcriptions;

use super::{Failure, Result, Served, names};
use axum::{
    Json, Router,
    extract::{Path, State, rejection::PathRejection},
    routing::{get, post},
};
use serde_json::{Value, json};
use std::sync::Arc;
use vivad_engine::Engine;

pub fn routes() -> Router<Arc<Engine>> {
    Router::new()
        .route("/audio/transcriptions", post(transcriptions::create))
        .route("/chat/completions", post(chat::create))
        .route("/embeddings", post(embeddings::create))
        .route("/models", get(list))
        .route("/models/{*name}", get(retrieve))
}

fn model(name: names::Name) -> Value {
    json!({"id": name.name, "object": "model", "created": 0, "owned_by": "vivad"})
}

async fn list(State(engine): Served) -> Result<Json<Value>> {
    Ok(Json(json!({"object": "list", "data": names::all(&engine)?.into_iter().map(model).collect::<Value>()})))
}

async fn retrieve(
    State(engine): Served,
    name: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let name = name.map_err(|_| Failure::invalid("the model's name is not UTF-8"))?;
    Ok(Json(model(names::find(names::all(&engine)?, &name)?)))
}
