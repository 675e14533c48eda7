//! `/v1/embeddings`

use crate::http::{Result, Served, body::Object, embedding, extensions::add_offsets};
use axum::{Json, extract::State, response::IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use vivad_engine::{Embedding, Overflow, Provenance, Span};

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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    passages: Vec<Passage>,
}

#[derive(Serialize)]
struct Passage {
    #[serde(flatten)]
    offsets: Value,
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
    let overflow = if fields.or_default("passages")? { Overflow::Split } else { Overflow::Average };
    let done = embedding::embed(&engine, fields, overflow, "model user").await?;
    let encode = |values: Vec<f32>| match format {
        "float" => Vector::Float(values),
        _ => Vector::Base64(BASE64_STANDARD.encode(values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>())),
    };
    let passage = |(span, values): (Span, Vec<f32>)| {
        let mut offsets = json!({});
        add_offsets(&mut offsets, "", &span);
        Passage { offsets, embedding: encode(values) }
    };
    let item = |(index, Embedding { values, passages, .. })| Item {
        object: "embedding",
        index,
        embedding: encode(values),
        passages: passages.into_iter().map(passage).collect(),
    };
    let tokens = embedding::tokens(&done);
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    let data = done.value.into_iter().enumerate().map(item).collect();
    let provenance = &done.provenance;
    Ok(Json(Reply { object: "list", data, model: &provenance.model, usage, provenance }).into_response())
}
