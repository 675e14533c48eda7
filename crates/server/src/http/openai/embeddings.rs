//! `/v1/embeddings`

use crate::http::{Result, Served, body::Object, embedding::embed};
use axum::{Json, extract::State, response::IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use vivad_engine::{Overflow, Provenance};

#[derive(Serialize)]
struct Reply<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
    provenance: &'a Provenance,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

pub async fn create(State(engine): Served, Object(mut fields, _held): Object) -> Result {
    let format = fields.one_of("encoding_format", &["float", "base64"])?;
    // Long texts are averaged over windows: OpenAI's models take 8,192 tokens, so its clients expect all of a text to
    // count.
    let vectors = embed(&engine, fields, Overflow::Average, "model user").await?;
    let encode = |values: Vec<f32>| match format {
        "float" => Vector::Float(values),
        _ => Vector::Base64(BASE64_STANDARD.encode(values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>())),
    };
    let data = vectors.values.into_iter().enumerate();
    let data = data.map(|(index, values)| Item { object: "embedding", index, embedding: encode(values) }).collect();
    let usage = json!({"prompt_tokens": vectors.tokens, "total_tokens": vectors.tokens});
    let provenance = &vectors.provenance;
    Ok(Json(Reply { object: "list", data, model: &provenance.model, usage, provenance }).into_response())
}
