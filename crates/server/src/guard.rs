//! What every call passes through, on both protocols: its key is checked, and its end is logged and counted.

use crate::{
    access::{Caller, Denied, Keys},
    origins::Origins,
};
use axum::{extract::Request, http::HeaderValue, middleware::Next, response::Response};
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use tracing::{Instrument, Span};

const REQUEST_ID: &str = "x-request-id";
/// Each cause of a refusal, with its statuses over gRPC and HTTP.
const REFUSALS: [(&str, &[&str]); 4] = [
    ("overloaded", &["ResourceExhausted", "429"]),
    ("unavailable", &["Unavailable", "503"]),
    ("key", &["Unauthenticated", "PermissionDenied", "401", "403"]),
    ("size", &["OutOfRange", "413"]),
];

#[derive(Default)]
pub struct Guard {
    keys: Keys,
    pub origins: Origins,
    open: TaskTracker,
    /// The open WebSockets. They are tracked here because the HTTP server's shutdown does not wait for upgraded
    /// connections.
    sockets: TaskTracker,
    requests: Family<[(&'static str, String); 2], Counter>,
    refusals: Family<[(&'static str, &'static str); 1], Counter>,
}

/// How a call ended. It is never set if the caller left first.
pub type Status = Arc<OnceLock<String>>;

/// In the extensions of a reply that opens a WebSocket. It is cancelled when the socket ends.
#[derive(Clone, Default)]
pub struct SocketEnd(pub CancellationToken);

/// One call. It is logged and counted on drop, which is when its reply has been sent or its caller has left.
pub struct Call {
    pub status: Status,
    guard: Arc<Guard>,
    route: String,
    id: String,
    span: Span,
    started: Instant,
    /// Counts the call as open. `None` for a health probe, which needs no key and does not delay shutdown.
    open: Option<TaskTrackerToken>,
}

impl Guard {
    pub fn new(keys: Keys, origins: Origins) -> Arc<Self> {
        Arc::new(Self { keys, origins, ..Self::default() })
    }

    /// Starts tracking a call. `route` goes into logs and metric labels, so it must never be text that the caller
    /// chose.
    pub fn open(self: Arc<Self>, route: Option<&str>, request: &Request) -> Call {
        let plain = |id: &&str| {
            (1..=64).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
        };
        let id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(plain);
        let id = id.map_or_else(|| format!("{:016x}", rand::random::<u64>()), Into::into);
        let route = route.unwrap_or("unknown");
        let span = vivad_engine::call_span!("call", request_id = id, route);
        let is_probe = ["/", "/healthz", "/readyz"].contains(&route) || route.starts_with("/grpc.health.v1.Health/");
        let open = (!is_probe).then(|| self.open.token());
        Call { status: Status::default(), guard: self, route: route.into(), id, span, started: Instant::now(), open }
    }

    fn check(&self, request: &Request) -> Result<Caller, Denied> {
        if self.keys.is_empty() {
            return if self.origins.allow(request) { Ok(Caller::default()) } else { Err(Denied::ForeignPage) };
        }
        self.keys.check(request.headers(), request.uri().path().starts_with("/vivad.v1.AdminService/"))
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub async fn sockets_ended(&self) {
        self.sockets.close();
        self.sockets.wait().await;
    }

    pub fn register(&self, registry: &mut Registry) {
        REFUSALS.iter().for_each(|(cause, _)| drop(self.refusals.get_or_create(&[("cause", cause)])));
        registry.register("requests", "Calls that have ended", self.requests.clone());
        registry.register("refusals", "Calls that were turned away", self.refusals.clone());
    }
}

impl Call {
    pub async fn run(&self, mut request: Request, next: Next, refuse: impl FnOnce(Denied) -> Response) -> Response {
        let mut response = match self.guard.check(&request) {
            Err(denied) if self.open.is_some() => refuse(denied),
            caller => {
                request.extensions_mut().insert(caller.unwrap_or_default());
                next.run(request).instrument(self.span.clone()).await
            }
        };
        if let Ok(id) = HeaderValue::from_str(&self.id) {
            response.headers_mut().insert(REQUEST_ID, id);
        }
        response
    }

    /// Keeps the call open after its HTTP reply, until its WebSocket ends.
    pub fn keep_until(self, end: SocketEnd) {
        let sockets = self.guard.sockets.clone();
        sockets.spawn(async move {
            end.0.cancelled().await;
            drop(self);
        });
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _entered = self.span.enter();
        let status = self.status.get().map_or("Cancelled", String::as_str);
        let ms = self.started.elapsed().as_millis() as u64;
        if self.open.is_none() || (self.route == "/metrics" && status == "200") {
            return tracing::debug!(status, ms, "call");
        }
        tracing::info!(status, ms, "call");
        self.guard.requests.get_or_create(&[("route", self.route.clone()), ("status", status.into())]).inc();
        if let Some((cause, _)) = REFUSALS.iter().find(|(_, statuses)| statuses.contains(&status)) {
            self.guard.refusals.get_or_create(&[("cause", cause)]).inc();
        }
    }
}
