//! Probes and metrics.

use super::{Failure, Result, Served};
use crate::guard::Guard;
use axum::{
    Extension, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use std::sync::Arc;
use vivad_engine::Engine;

pub fn routes() -> Router<Arc<Engine>> {
    Router::new()
        .route(
            "/healthz",
            get(async |State(engine): Served| probe(!engine.fault().is_cancelled(), "the device has failed")),
        )
        .route(
            "/readyz",
            get(async |State(engine): Served| probe(engine.is_serving(None), "loading, failing or stopping")),
        )
        .route("/metrics", get(metrics))
}

fn probe(passes: bool, otherwise: &str) -> Result<&'static str> {
    passes.then_some("ok\n").ok_or_else(|| Failure::new(StatusCode::SERVICE_UNAVAILABLE, otherwise))
}

async fn metrics(State(engine): Served, Extension(guard): Extension<Arc<Guard>>) -> Result {
    let mut registry = engine.registry();
    let mut text = String::new();
    guard.register(&mut registry);
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be written"))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
