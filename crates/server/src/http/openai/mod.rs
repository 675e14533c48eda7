//! OpenAI's API.

mod chat;
mod embeddings;
mod losses;
mod realtime;
mod responses;
mod subtitles;
mod transcriptions;

pub use losses::rounded;

use super::{Failure, Result, Served, fields::Fields, names};
use axum::{
    Json, Router,
    extract::{Path, State, rejection::PathRejection},
    routing::{get, post},
};
use serde_json::{Value, json};
use std::sync::Arc;
use vivad_engine::{Engine, ToolChoice};

/// Request fields that are accepted and ignored, because they cannot change a reply.
const BOOKKEEPING: &str = "user metadata store prompt_cache_key prompt_cache_retention prompt_cache_options \
                           safety_identifier";

pub fn routes() -> Router<Arc<Engine>> {
    Router::new()
        .route("/audio/transcriptions", post(transcriptions::create))
        .route("/realtime", get(realtime::open))
        .route("/chat/completions", post(chat::create))
        .route("/responses", post(responses::create))
        .route("/embeddings", post(embeddings::create))
        .route("/models", get(list))
        .route("/models/{*name}", get(retrieve))
}

/// Whether the reasoning effort turns thinking on. The model has no levels, so any effort but `none` does.
fn thinks(fields: &mut Fields, key: &str) -> Result<bool> {
    Ok(fields.one_of(key, &["none", "minimal", "low", "medium", "high", "xhigh", "max"])? != "none")
}

/// The language that a list of possible ones comes to. Among several, it is detected.
fn language_among(fields: &mut Fields) -> Result<Option<String>> {
    let mut languages = fields.strings("languages")?;
    Ok(if languages.len() > 1 { Some("auto".into()) } else { languages.pop() })
}

/// Checks the hint for a reply's length. The model has no such setting.
fn verbosity(fields: &mut Fields) -> Result<()> {
    fields.one_of("verbosity", &["medium", "low", "high"]).map(drop)
}

/// `name` reads the function's name from a choice that is an object.
fn tool_choice(fields: &mut Fields, name: fn(Fields) -> Result<String>) -> Result<ToolChoice> {
    if fields.peek("tool_choice").is_object() {
        let mut choice = fields.object("tool_choice")?;
        choice.one_of("type", &["function"])?;
        return Ok(ToolChoice::Named(name(choice)?));
    }
    Ok(match fields.one_of("tool_choice", &["auto", "required", "none"])? {
        "auto" => ToolChoice::Auto,
        "required" => ToolChoice::Required,
        _ => ToolChoice::None,
    })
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
