//! Standard gRPC health, for the whole server and for each role.

use tonic_health::{ServingStatus, server::HealthReporter};
use vivad_engine::{Engine, Role};

fn names(engine: &Engine) -> Vec<(&'static str, Option<Role>)> {
    [("", None)].into_iter().chain(engine.config.roles().map(|role| (role.name(), Some(role)))).collect()
}

pub async fn report(engine: &Engine, health: &HealthReporter) {
    for (name, role) in names(engine) {
        let status = if engine.is_serving(role) { ServingStatus::Serving } else { ServingStatus::NotServing };
        health.set_service_status(name, status).await;
    }
}

/// Returns once the server stops.
pub async fn watch_readiness(engine: &Engine, mut health: HealthReporter) {
    let mut readiness = engine.readiness();
    let mut over = false;
    while !over {
        report(engine, &health).await;
        over = tokio::select! {
            _ = readiness.changed() => false,
            () = engine.draining.cancelled() => true,
            () = engine.fault().cancelled() => true,
        };
    }
    report(engine, &health).await;
    engine.stopping.cancelled().await;
    // This ends the calls that watch health, which would otherwise hold the server open.
    for (name, _) in names(engine) {
        health.clear_service_status(name).await;
    }
}
