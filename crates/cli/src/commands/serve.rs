//! `vivad serve` and `vivad pull`.

use crate::terminal::{self, Output};
use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use vivad_engine::{Config, Engine, config::Address};
use vivad_server::Server;

pub async fn serve(mut config: Config, grpc: Option<Address>) -> Result<()> {
    let (mut terminate, mut interrupt, mut hangup) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    config.server.grpc = grpc.unwrap_or(config.server.grpc);
    if config.server.http.is_some() {
        tracing::warn!("`server.http` has no effect: this version serves gRPC only");
    }
    let engine = Engine::new(config, terminal::download_progress())?;
    let server = Server::bind(engine.clone()).await?;
    tracing::info!("listening on {}, with {}", server.address()?, engine.status().device);
    if !server.address()?.ip().is_loopback() {
        tracing::warn!("there is no authentication or TLS; keep this port on a private network");
    }
    let stop = async {
        for note in ["open calls finish first, unless the signal comes again", "open calls are cut off"] {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("stopping: {note}");
            engine.stopping.cancel();
        }
    };
    let reload = async {
        while hangup.recv().await.is_some() {
            match engine.reload().await {
                Ok(adapters) => tracing::info!("SIGHUP: serving {} adapters", adapters.len()),
                Err(error) => tracing::warn!("SIGHUP: {error}"),
            }
        }
    };
    tokio::select! {
        served = server.run() => served,
        () = stop => Ok(()),
        () = reload => Ok(()),
    }
}

pub async fn pull(config: Config, output: Output) -> Result<()> {
    let blueprints = vivad_engine::pull(&config, &terminal::download_progress()).await?;
    let models = blueprints
        .iter()
        .map(|one| json!({"role": one.role, "model": one.files.name, "revision": one.files.revision()}));
    output.report(&json!({"models": models.collect::<Vec<_>>()}), || {
        blueprints.iter().map(|one| format!("{:<10} {} {}\n", one.role, one.files.name, one.files.revision())).collect()
    })
}
