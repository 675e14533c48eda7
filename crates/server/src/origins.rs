//! Which web pages may call the server. Without a key, a page on any site could otherwise reach it through its
//! visitor's browser: directly, or under a name of its own that it points at this host.

use axum::{
    extract::Request,
    http::{
        HeaderValue, Uri,
        header::{HOST, ORIGIN},
    },
};
use std::net::IpAddr;
use tower_http::cors::{AllowOrigin, CorsLayer, ExposeHeaders};
use vivad_engine::config::Server;

/// No public site has a name under one of these.
const PRIVATE_SUFFIXES: [&str; 3] = [".localhost", ".local", ".internal"];

#[derive(Clone, Default)]
pub struct Origins {
    /// Each is an origin, a host name or `*`.
    listed: Vec<String>,
    /// A server that other hosts can reach has names that it cannot know.
    checks_host: bool,
}

impl Origins {
    pub fn new(table: &Server) -> Self {
        Self {
            listed: table.allowed_origins.iter().map(|one| one.trim().trim_end_matches('/').to_lowercase()).collect(),
            checks_host: table.http.is_some_and(|address| address.0.ip().to_canonical().is_loopback()),
        }
    }

    pub fn allow(&self, request: &Request) -> bool {
        let header = |name| request.headers().get(name).map(lower_case);
        let is_own_page = |origin: &str| {
            let host = host_of(origin);
            host == "localhost" || host.ends_with(".localhost") || address_of(&host).is_some_and(|ip| ip.is_loopback())
        };
        let is_own_name = |authority: &str| {
            let host = host_of(authority);
            !host.contains('.')
                || address_of(&host).is_some()
                || PRIVATE_SUFFIXES.iter().any(|suffix| host.ends_with(suffix))
                || self.listed.iter().any(|listed| listed == "*" || host_of(listed) == host)
        };
        header(ORIGIN).is_none_or(|origin| is_own_page(&origin) || self.lists(&origin))
            && (!self.checks_host || header(HOST).is_none_or(|host| is_own_name(&host)))
    }

    fn lists(&self, origin: &str) -> bool {
        self.listed.iter().any(|listed| listed == "*" || listed == origin || *listed == host_of(origin))
    }

    /// Lets the listed sites' pages read the replies. `None` if none is listed.
    pub fn cors(&self) -> Option<CorsLayer> {
        let this = self.clone();
        let is_listed = AllowOrigin::predicate(move |origin, _| this.lists(&lower_case(origin)));
        let layer = CorsLayer::very_permissive().allow_credentials(false).expose_headers(ExposeHeaders::any());
        (!self.listed.is_empty()).then(|| layer.allow_origin(is_listed))
    }
}

fn lower_case(value: &HeaderValue) -> String {
    String::from_utf8_lossy(value.as_bytes()).to_lowercase()
}

fn host_of(text: &str) -> String {
    text.parse::<Uri>().ok().and_then(|uri| uri.host().map(String::from)).unwrap_or_else(|| text.into())
}

fn address_of(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}
