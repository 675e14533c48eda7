//! OpenAI's, Anthropic's, Ollama's and Cohere's routes, vivad's own, and those for operators.

mod anthropic;
mod body;
mod chat;
mod embedding;
mod extensions;
mod failure;
mod features;
mod fields;
mod names;
mod ollama;
mod openai;
mod operations;
mod rerank;
mod stream;

use crate::{
    access::Denied,
    guard::{Guard, SocketEnd},
};
use axum::{
    Extension, Router,
    body::{Body, HttpBody},
    extract::{DefaultBodyLimit, MatchedPath, Request, State},
    http::{
        HeaderValue, Method, StatusCode, Version,
        header::{CONNECTION, CONTENT_TYPE},
    },
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use axum_server::{
    Handle,
    accept::NoDelayAcceptor,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use failure::Failure;
use http_body_util::BodyExt;
use hyper_util::rt::TokioTimer;
use std::{future::pending, sync::Arc};
use tokio::net::TcpListener;
use vivad_engine::Engine;

type Result<T = Response> = std::result::Result<T, Failure>;
type Served = State<Arc<Engine>>;

/// Returns once the engine is stopping and open calls have ended.
pub async fn serve(
    listener: TcpListener,
    engine: &Arc<Engine>,
    guard: Arc<Guard>,
    tls: Option<RustlsConfig>,
) -> anyhow::Result<()> {
    let routes = Router::new()
        .nest("/v1", openai::routes().merge(anthropic::routes()).merge(rerank::routes()).merge(features::routes()))
        .nest("/v2", rerank::routes())
        .nest("/api", ollama::routes())
        // The `ollama` command asks for this before each call.
        .route("/", get(async || "vivad is running\n"))
        .merge(operations::routes().layer(Extension(guard.clone())))
        .fallback(async || {
            Failure::new(
                StatusCode::NOT_FOUND,
                "vivad has no such route; OpenAI's and Anthropic's are under /v1, Ollama's under /api, and Cohere's at /v1/rerank and /v2/rerank",
            )
        })
        .method_not_allowed_fallback(async || {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        // `body::Whole` holds bodies to the configured limit.
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn_with_state(guard.clone(), watch))
        .with_state(engine.clone());
    let routes = guard.origins.cors().into_iter().fold(routes, Router::layer).into_make_service();
    let handle = Handle::new();
    let mut server =
        axum_server::Server::from_listener(listener).handle(handle.clone()).first_request_timeout(crate::FIRST_REQUEST);
    server.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(crate::FIRST_REQUEST);
    server.http_builder().http2().max_pending_accept_reset_streams(crate::MAX_PENDING_RESETS);
    // An error with a peer is only a failed TLS handshake, and is not logged.
    let server = server.accept_error_handler(|peer, error| {
        if peer.is_none() {
            crate::log_accept_error(error);
        }
    });
    let serving = async {
        match tls {
            Some(tls) => server.acceptor(RustlsAcceptor::new(tls).acceptor(NoDelayAcceptor)).serve(routes).await,
            None => server.acceptor(NoDelayAcceptor).serve(routes).await,
        }
    };
    let stopping = async {
        engine.stopping.cancelled().await;
        axum_server::Handle::<std::net::SocketAddr>::graceful_shutdown(&handle, None);
        pending::<()>().await
    };
    tokio::select! { served = serving => served?, () = stopping => {} }
    guard.sockets_ended().await;
    Ok(())
}

async fn watch(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let route = request.extensions().get().map(MatchedPath::as_str);
    // A gRPC client would take an error's JSON for a broken message.
    if route.is_none()
        && request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
    {
        return tonic::Status::unimplemented("this is vivad's HTTP port; call its gRPC port").into_http();
    }
    let words = match request.uri().path() {
        path if path.starts_with("/api/") => Failure::as_ollama,
        path if path.starts_with("/v1/messages") => Failure::as_anthropic,
        _ => Failure::as_openai,
    };
    let mut call = guard.open(route, &request);
    let refuse = |denied: Denied| {
        let status =
            if matches!(denied, Denied::ForeignPage) { StatusCode::FORBIDDEN } else { StatusCode::UNAUTHORIZED };
        Failure::new(status, denied.message()).into_response()
    };
    let has_body = !request.body().is_end_stream() && request.version() == Version::HTTP_11;
    let takes_body = request.method() == Method::POST;
    let mut response = call.run(request, next, refuse).await;
    // A connection whose body was left unread is closed, and the client must know that before its next request.
    if has_body && !(takes_body && [StatusCode::OK, StatusCode::BAD_REQUEST].contains(&response.status())) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if let Some(failure) = response.extensions_mut().remove() {
        *response.body_mut() = words(&failure).to_string().into();
        response.headers_mut().remove("content-length");
    }
    // A streamed reply carries its own status cell, which it sets when it ends.
    call.status =
        response.extensions_mut().remove().unwrap_or_else(|| Arc::new(response.status().as_str().to_owned().into()));
    if let Some(end) = response.extensions_mut().remove::<SocketEnd>() {
        call.keep_until(end);
        return response;
    }
    // The call lasts as long as its reply's body.
    response.map(|body| Body::new(body.map_err(move |error| (error, &call).0)))
}
