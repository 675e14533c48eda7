//! `/v1/rerank` and `/v2/rerank`, as Cohere's and Jina's clients call them.

use super::{Result, Served, body::Object, chat::new_id, extensions, fields::Fields};
use crate::access::Caller;
use axum::{Extension, Json, Router, extract::State, routing::post};
use serde_json::{Value, json};
use std::{num::NonZeroUsize, sync::Arc};
use vivad_engine::{Embedder, Engine, RankRequest, Ranked};

/// A document is always read whole, so limits on how much of it is read cannot lose anything.
const IGNORED: &str = "model max_chunks_per_doc max_tokens_per_doc max_doc_length truncation";

pub fn routes() -> Router<Arc<Engine>> {
    Router::new().route("/rerank", post(create))
}

async fn create(
    State(engine): Served,
    Extension(caller): Extension<Caller>,
    Object(mut fields, _held): Object,
) -> Result<Json<Value>> {
    let request = RankRequest {
        query: fields.required("query")?,
        documents: documents(&mut fields)?,
        by_passage: fields.or_default("passages")?,
        top_n: fields.optional("top_n")?.map(NonZeroUsize::get),
        priority: extensions::priority(&mut fields)?,
        cache_owner: caller.0,
    };
    let returns_documents = fields.or_default("return_documents")?;
    // With `passages`, a result's document is its passage, or a long document would come back once for each.
    let documents = (returns_documents && !request.by_passage).then(|| request.documents.clone());
    fields.finish(IGNORED, &json!({"rank_fields": ["text"], "return_embeddings": false, "priority": 0}))?;
    let done = engine.front::<Embedder>()?.rank(request).await?;
    let result = |Ranked { index, score, text, span }| {
        let mut result = json!({"index": index, "relevance_score": score, "passage": {"text": text}});
        extensions::add_offsets(&mut result["passage"], "", &span);
        if returns_documents {
            result["document"] = json!({"text": documents.as_ref().map_or(&text, |documents| &documents[index])});
        }
        result
    };
    Ok(Json(json!({
        "id": new_id("rerank-"), "model": done.provenance.model, "usage": {"total_tokens": done.value.tokens},
        "results": done.value.results.into_iter().map(result).collect::<Value>(), "provenance": done.provenance,
    })))
}

/// Each is a string, or an object whose `text` is ranked.
fn documents(fields: &mut Fields) -> Result<Vec<String>> {
    let documents = fields.required::<Vec<Value>>("documents")?.into_iter().enumerate();
    let text =
        |(index, mut document): (usize, Value)| match document.get_mut("text").map(Value::take).unwrap_or(document) {
            Value::String(text) => Ok(text),
            _ => Err(fields.refuse(&format!("documents[{index}]"), "must be a string, or an object with `text`")),
        };
    documents.map(text).collect()
}
