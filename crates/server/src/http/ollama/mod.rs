//! Ollama's API.

mod chat;
mod embed;
mod models;

use axum::{
    Json, Router,
    routing::{get, post},
};
use serde_json::json;
use std::sync::Arc;
use vivad_engine::Engine;

/// These tell Ollama how to load a model, or only tune an option that is refused.
const IGNORED_OPTIONS: &str = "num_ctx num_keep num_batch num_gpu main_gpu num_thread numa low_vram f16_kv use_mmap \
                               use_mlock logits_all vocab_only embedding_only penalize_newline mirostat_tau mirostat_eta";

pub fn routes() -> Router<Arc<Engine>> {
    Router::new()
        .route("/chat", post(chat::chat))
        .route("/generate", post(chat::generate))
        .route("/embed", post(embed::embed))
        .route("/embeddings", post(embed::embeddings))
        .route("/ps", get(models::ps))
        .route("/tags", get(models::tags))
        .route("/show", post(models::show))
        .route("/version", get(async || Json(json!({"version": env!("CARGO_PKG_VERSION")}))))
}
