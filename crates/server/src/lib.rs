//! gRPC: wire types to engine calls, and one mapping from errors to statuses.
//!
//! It depends on `vivad-engine` and `vivad-proto`.

mod admin;
mod bodies;
mod inference;
mod reflection;
mod status;
mod streams;
mod wire;

use anyhow::{Context, Result, bail};
use axum::middleware::from_fn_with_state;
use reflection::Until;
use std::{future::pending, net::SocketAddr, sync::Arc, time::Duration};
use tokio::net::TcpListener;
use tonic::{service::Routes, transport::server::TcpIncoming};
use tonic_health::{ServingStatus, server::HealthReporter};
use vivad_engine::Engine;
use vivad_proto::{admin_service_server::AdminServiceServer, inference_service_server::InferenceServiceServer};

/// Finds peers that have vanished without closing their connection.
const KEEPALIVE: Duration = Duration::from_secs(20);
/// After a fault, open connections get this long to carry the news.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// Far more than one stream's window, so that streams which are held back do not stall their connection's others.
const CONNECTION_WINDOW: u32 = 128 << 20;
const STREAM_WINDOW: u32 = 512 << 10;

pub struct Server {
    engine: Arc<Engine>,
    listener: TcpListener,
}

impl Server {
    /// Takes the port before anything loads, so that a port in use shows at once.
    pub async fn bind(engine: Arc<Engine>) -> Result<Self> {
        let address = engine.config.server.grpc.0;
        let listener = TcpListener::bind(address).await;
        let listener = listener
            .with_context(|| format!("cannot listen on {address}; choose another with `server.grpc` or `--grpc`"))?;
        Ok(Self { engine, listener })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Loads the models and serves, until the engine is told to stop and open calls have ended.
    pub async fn run(self) -> Result<()> {
        let Self { engine, listener } = self;
        let (health, health_service) = tonic_health::server::health_reporter();
        report(&engine, &health, true).await;
        let inference = InferenceServiceServer::new(inference::Inference(engine.clone()));
        let charged = Routes::new(inference.max_decoding_message_size(engine.config.limits.request_size.0 as usize))
            .into_axum_router()
            .layer(from_fn_with_state(engine.clone(), bodies::charge));
        let serving = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE))
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .add_routes(charged.into())
            .add_service(AdminServiceServer::new(admin::Admin(engine.clone())))
            .add_service(health_service)
            .add_service(Until(reflection::builder().build_v1()?, engine.stopping.clone()))
            .add_service(Until(reflection::builder().build_v1alpha()?, engine.stopping.clone()))
            .serve_with_incoming_shutdown(
                TcpIncoming::from(listener).with_nodelay(Some(true)),
                engine.stopping.cancelled(),
            );
        let working = async {
            engine.load().await?;
            engine.watch_adapters().await;
            pending().await
        };
        tokio::select! {
            served = serving => Ok(served?),
            failed = working => failed,
            () = follow_health(&engine, health.clone()) => {
                tracing::warn!("calls were still open after `server.drain_seconds`, and are cut off");
                Ok(())
            }
            () = engine.fault().cancelled() => {
                report(&engine, &health, false).await;
                tokio::time::sleep(LAST_WORDS).await;
                bail!("the device has failed; start vivad again")
            }
        }
    }
}

async fn report(engine: &Engine, health: &HealthReporter, serving: bool) {
    let ready = engine.readiness().borrow().clone();
    let roles: Vec<_> = engine.config.roles().map(|role| (role.name(), ready.contains(&role))).collect();
    for (name, ready) in [("", roles.iter().all(|role| role.1))].into_iter().chain(roles) {
        health
            .set_service_status(name, if serving && ready { ServingStatus::Serving } else { ServingStatus::NotServing })
            .await;
    }
}

/// Returns when the time to drain is up.
async fn follow_health(engine: &Engine, mut health: HealthReporter) {
    let mut readiness = engine.readiness();
    while engine.stopping.run_until_cancelled(readiness.changed()).await.is_some() {
        report(engine, &health, true).await;
    }
    report(engine, &health, false).await;
    // This ends the calls that watch health, which would otherwise hold the server open.
    for name in [""].into_iter().chain(engine.config.roles().map(|role| role.name())) {
        health.clear_service_status(name).await;
    }
    tokio::time::sleep(Duration::from_secs(engine.config.server.drain_seconds)).await;
}
