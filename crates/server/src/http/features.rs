//! `/v1/features`: `ExtractFeatures` in JSON, with the same fields.

use super::{Result, Served, body::Object, fields::Fields};
use crate::grpc::wire::vision;
use axum::{Json, Router, extract::State, response::IntoResponse, routing::post};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Serialize;
use serde_json::Value;
use std::sync::Arc;
use vivad_engine::{Crop, Engine, Provenance, Region, Vision, prepare};
use vivad_proto as proto;

#[derive(Serialize)]
struct Reply<'a> {
    features: Vec<proto::Features>,
    summary: proto::FeatureSummary,
    provenance: Provenance,
    faces: Option<&'a Provenance>,
}

pub fn routes() -> Router<Arc<Engine>> {
    Router::new().route("/features", post(create))
}

async fn create(State(engine): Served, Object(fields, _held): Object) -> Result {
    let front = engine.front::<Vision>()?;
    let done = front.extract(prepare(move || Ok(crops(fields))).await??).await?;
    let reply = Reply {
        summary: vision::summary(&done.value.summary),
        features: done.value.crops.into_iter().map(vision::features).collect(),
        provenance: done.provenance,
        faces: front.faces_provenance(),
    };
    Ok(Json(reply).into_response())
}

fn crops(mut fields: Fields) -> Result<Vec<Crop>> {
    if fields.peek("crops").is_null() {
        return Err(fields.refuse("crops", "is missing"));
    }
    let find_face = fields.or_default("find_face")?;
    let crops = fields.each("crops", |mut crop| {
        let text: String = crop.required("image")?;
        let encoded = text.split_once(";base64,").map_or(&text[..], |(_, encoded)| encoded);
        // The `base64` command wraps its lines.
        let image = BASE64_STANDARD.decode(encoded.replace(['\r', '\n'], ""));
        let image =
            image.map_err(|_| crop.refuse("image", "must be base64, or a data URL with it; vivad fetches no URL"))?;
        let region = if crop.peek("box").is_null() { None } else { Some(region(crop.object("box")?)?) };
        let find_face = crop.optional("find_face")?.unwrap_or(find_face);
        crop.finish("box", &Value::Null).map(|()| Crop { image: image.into(), region, find_face })
    })?;
    fields.finish("model", &Value::Null).map(|()| crops)
}

fn region(mut fields: Fields) -> Result<Region> {
    let [x, y, width, height] = ["x", "y", "width", "height"].map(|key| fields.required(key));
    let region = Region { x: x?, y: y?, width: width?, height: height? };
    fields.finish("", &Value::Null).map(|()| region)
}
