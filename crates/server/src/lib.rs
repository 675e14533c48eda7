//! gRPC and HTTP: wire types to engine calls, and for each protocol one mapping from errors to statuses.
//!
//! It depends on `vivad-engine` and `vivad-proto`.

mod access;
mod grpc;
mod guard;
mod http;
mod origins;
mod streams;

pub use access::Keys;

use anyhow::{Context, Result, bail, ensure};
use axum_server::tls_rustls::RustlsConfig;
use guard::Guard;
use parking_lot::Mutex;
use std::{
    future::pending,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use vivad_engine::{Config, Engine, config::Address, read_text};

/// The most entries in any list of a request that has no limit of its own in `[limits]`.
const MAX_ENTRIES: usize = 65_536;
/// After a device fault, open connections get this long to deliver their errors.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// A connection on which no call comes is closed after this.
const FIRST_REQUEST: Duration = Duration::from_secs(30);
/// Calls on one connection that may be cancelled before they are accepted. Past this, HTTP/2 takes the client for an
/// attacker and ends every call on that connection. Its default of 20 is reached by a backend that cancels a batch.
const MAX_PENDING_RESETS: usize = 8192;
/// Time for a proxy to see that health is off.
const MIN_LINGER: Duration = Duration::from_secs(5);

struct Pem {
    cert: String,
    key: String,
}

pub struct Server {
    engine: Arc<Engine>,
    guard: Arc<Guard>,
    grpc: TcpListener,
    http: Option<TcpListener>,
    tls: Option<(Pem, RustlsConfig)>,
}

impl Server {
    /// Takes the ports before anything loads, so that a port in use shows at once.
    pub async fn bind(engine: Arc<Engine>, keys: Keys) -> Result<Self> {
        let table = &engine.config.server;
        let tls = read_tls(&engine.config).await?;
        let listen = async |Address(address), name: &str| {
            ensure!(
                address.ip().to_canonical().is_loopback() || !keys.is_empty() || table.allow_unauthenticated,
                "{address} can be reached from other hosts, and no key is set; set `server.api_keys_file` or \
                 VIVAD_API_KEYS, or on a private network `server.allow_unauthenticated = true`"
            );
            let advice = || format!("cannot listen on {address}; choose another with `server.{name}` or `--{name}`");
            TcpListener::bind(address).await.with_context(advice)
        };
        let grpc = listen(table.grpc, "grpc").await?;
        let http = match table.http {
            Some(address) => Some(listen(address, "http").await?),
            None => None,
        };
        Ok(Self { guard: Guard::new(keys, origins::Origins::new(table)), engine, grpc, http, tls })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.grpc.local_addr()?)
    }

    pub fn http_url(&self) -> Result<Option<String>> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        self.http.as_ref().map(|listener| Ok(format!("{scheme}://{}", listener.local_addr()?))).transpose()
    }

    /// Loads the models and serves, until the engine is told to leave and open calls have ended.
    pub async fn run(self) -> Result<()> {
        let Self { engine, guard, grpc, http, tls } = self;
        let (pem, rustls) = tls.unzip();
        let grpc = grpc::serve(grpc, &engine, guard.clone(), pem.as_ref());
        let http = async {
            let Some(listener) = http else { return Ok(()) };
            http::serve(listener, &engine, guard.clone(), rustls).await
        };
        let working = async {
            engine.load().await?;
            tokio::join!(engine.reloader.watch(), engine.watch_device());
            pending().await
        };
        let fault = async {
            engine.fault().cancelled().await;
            sleep(LAST_WORDS).await;
        };
        tokio::select! {
            served = futures::future::try_join(grpc, http) => served.map(drop),
            failed = working => failed,
            () = leave(&engine, &guard) => {
                tracing::warn!("calls were still open after `server.drain_seconds`, and are cut off");
                Ok(())
            }
            () = fault => bail!("the device has failed; start vivad again"),
        }
    }
}

/// Logs a failed `accept` at most once in ten seconds, since the cause lasts: usually, no file descriptor is left.
fn log_accept_error(error: &std::io::Error) {
    static LOGGED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut logged_at = LOGGED_AT.lock();
    if logged_at.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
        tracing::error!("cannot accept a connection: {error}");
        *logged_at = Some(Instant::now());
    }
}

async fn read_tls(config: &Config) -> Result<Option<(Pem, RustlsConfig)>> {
    let Some(tls) = &config.server.tls else { return Ok(None) };
    let [cert, key] = [&tls.cert, &tls.key].map(|path| read_text(&config.folder().join(path)).context("`server.tls`"));
    let pem = Pem { cert: cert?, key: key? };
    let rustls = RustlsConfig::from_pem(pem.cert.clone().into(), pem.key.clone().into()).await;
    Ok(Some((pem, rustls.context("`server.tls` needs a certificate and its own unencrypted key, both as PEM")?)))
}

/// Lingers with health off, and then stops. Returns when the time to drain is up.
async fn leave(engine: &Engine, guard: &Guard) {
    let [linger, drain] = [engine.config.server.linger_seconds, engine.config.server.drain_seconds];
    engine.draining.cancelled().await;
    let idle = async {
        sleep(MIN_LINGER).await;
        while !guard.is_idle() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    engine.stopping.run_until_cancelled(timeout(Duration::from_secs(linger), idle)).await;
    engine.stopping.cancel();
    sleep(Duration::from_secs(drain)).await;
}
