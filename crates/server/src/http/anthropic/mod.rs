//! Anthropic's Messages API.

mod reply;
mod request;

use super::{Result, Served, body::Object, chat, names};
use crate::access::Caller;
use axum::{Extension, Json, Router, extract::State, routing::post};
use serde_json::{Value, json};
use std::sync::Arc;
use vivad_engine::{Engine, GenerateRequest, Llm};

pub fn routes() -> Router<Arc<Engine>> {
    Router::new().route("/messages", post(create)).route("/messages/count_tokens", post(count_tokens))
}

async fn create(
    State(engine): Served,
    Extension(caller): Extension<Caller>,
    Object(mut fields, held): Object,
) -> Result {
    let model = names::chat(&engine, &fields.required::<String>("model")?)?;
    let streamed = fields.or_default("stream")?;
    let generation = engine
        .front::<Llm>()?
        .generate(GenerateRequest { cache_owner: caller.0, ..request::read(fields, model.adapter)? })
        .await?;
    drop(held);
    let writer = reply::MessageWriter::new(model.name, generation.prompt_tokens());
    chat::reply(generation, writer, streamed).await
}

async fn count_tokens(State(engine): Served, Object(mut fields, _held): Object) -> Result<Json<Value>> {
    let model = names::chat(&engine, &fields.required::<String>("model")?)?;
    Ok(Json(json!({"input_tokens": engine.front::<Llm>()?.count_tokens(request::read(fields, model.adapter)?).await?})))
}
