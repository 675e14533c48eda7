//! The gRPC services.

mod admin;
mod bodies;
mod connections;
mod entries;
mod health;
mod inference;
mod reflection;
mod replies;
mod status;
mod unread;
pub(crate) mod wire;

use crate::{
    Pem,
    access::Denied,
    guard::{Call, Guard},
};
use anyhow::Result;
use axum::{
    body::Body,
    extract::{MatchedPath, Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
};
use futures::FutureExt;
use http_body_util::BodyExt;
use reflection::Until;
use std::{sync::Arc, time::Duration};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{
    Code, Status,
    service::Routes,
    transport::{Identity, Server, ServerTlsConfig},
};
use vivad_engine::Engine;
use vivad_proto::{admin_service_server::AdminServiceServer, inference_service_server::InferenceServiceServer};

/// The interval of HTTP/2 pings, which find peers that have vanished without closing their connection.
const KEEPALIVE: Duration = Duration::from_secs(20);
/// The connection's flow-control window is far larger than a stream's, so that streams under back-pressure do not stall
/// the others.
const CONNECTION_WINDOW: u32 = 128 << 20;
const STREAM_WINDOW: u32 = 512 << 10;
/// Besides vivad's own, the method names that may appear in logs and metric labels. Any other path is the caller's text.
const STANDARD_METHODS: [&str; 3] = ["Check", "Watch", "ServerReflectionInfo"];

/// Returns once the engine is stopping and open calls have ended.
pub async fn serve(listener: TcpListener, engine: &Arc<Engine>, guard: Arc<Guard>, tls: Option<&Pem>) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health::report(engine, &health).await;
    let inference = InferenceServiceServer::new(inference::Inference(engine.clone()));
    let charged = Routes::new(inference.max_decoding_message_size(engine.config.limits.request_size.0 as usize))
        .into_axum_router()
        .layer(from_fn_with_state(engine.clone(), bodies::charge));
    let guarded = Routes::from(charged)
        .add_service(AdminServiceServer::new(admin::Admin(engine.clone())))
        .add_service(health_service)
        .add_service(Until(reflection::builder().build_v1()?, engine.stopping.clone()))
        .add_service(Until(reflection::builder().build_v1alpha()?, engine.stopping.clone()))
        .into_axum_router()
        .layer(from_fn_with_state(guard, watch));
    let mut server = Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE))
        .http2_max_pending_accept_reset_streams(Some(crate::MAX_PENDING_RESETS))
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW);
    if let Some(Pem { cert, key }) = tls {
        let tls = ServerTlsConfig::new().identity(Identity::from_pem(cert, key));
        server = server.tls_config(tls.timeout(crate::FIRST_REQUEST))?;
    }
    let incoming = connections::incoming(listener, engine.stopping.clone());
    let serving = server.add_routes(guarded.into()).serve_with_incoming_shutdown(incoming, engine.stopping.cancelled());
    tokio::try_join!(serving, health::watch_readiness(engine, health).map(Ok))?;
    Ok(())
}

async fn watch(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    connections::mark_used(&request);
    let path = request.uri().path();
    let known = request.extensions().get::<MatchedPath>().is_some()
        && matches!(path.split('/').collect::<Vec<_>>()[..], [_, _, method] if entries::request_type(method).is_some() || STANDARD_METHODS.contains(&method));
    let call = guard.open(known.then_some(path), &request);
    let replied = CancellationToken::new();
    let request = request.map(|body| unread::drain_on_drop(body, replied.clone()));
    let replied = replied.drop_guard();
    // The timeout fires just ahead of tonic's own, which would answer CANCELLED instead of DEADLINE_EXCEEDED.
    let deadline = replies::deadline(request.headers()).map(|time| time.saturating_sub(Duration::from_millis(2)));
    let running = call.run(request, next, |denied| match denied {
        Denied::Unknown => Status::unauthenticated(denied.message()).into_http(),
        Denied::NotAdmin | Denied::ForeignPage => Status::permission_denied(denied.message()).into_http(),
    });
    let response = tokio::time::timeout(deadline.unwrap_or(Duration::MAX), running).await;
    let response = response.unwrap_or_else(|_| replies::too_late().into_http());
    note(&call, response.headers());
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _until_the_reply_ends = &replied;
            frame.trailers_ref().into_iter().for_each(|trailers| note(&call, trailers));
            frame
        }))
    })
}

/// The status comes in the trailers, or in the headers of a reply that has no body.
fn note(call: &Call, headers: &axum::http::HeaderMap) {
    if let Some(code) = headers.get("grpc-status") {
        call.status.get_or_init(|| format!("{:?}", Code::from_bytes(code.as_bytes())));
    }
}
