//! `vivad serve` and `vivad pull`.

use crate::{
    logging,
    options::Source,
    terminal::{self, Output},
};
use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use vivad_engine::{Config, Engine, config::Address};
use vivad_server::{Keys, Server};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Where gRPC listens, instead of `server.grpc`
    #[arg(long, value_name = "ADDR")]
    grpc: Option<Address>,
    /// Where HTTP listens, instead of `server.http`
    #[arg(long, value_name = "ADDR")]
    http: Option<Address>,
    /// Listen beyond loopback although no key is set
    #[arg(long)]
    allow_unauthenticated: bool,
    #[command(flatten)]
    pub log: logging::Options,
}

impl Arguments {
    fn config(self) -> Result<Config> {
        let mut config = self.source.config()?;
        // `--grpc` turns a profile's HTTP port off, so that this flag is enough to start a second server.
        let own_http = config.server.http.filter(|_| config.path.is_some() || self.grpc.is_none());
        config.server.grpc = self.grpc.unwrap_or(config.server.grpc);
        config.server.http = self.http.or(own_http);
        config.server.allow_unauthenticated |= self.allow_unauthenticated;
        Ok(config)
    }
}

pub async fn serve(arguments: Arguments) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let config = arguments.config()?;
    let keys = Keys::read(&config)?;
    let engine = Engine::new(config, terminal::download_progress_to(|line| tracing::info!("{line}")))?;
    let server = Server::bind(engine.clone(), keys).await?;
    let http = server.http_url()?.map_or(String::new(), |url| format!(" and on {url},"));
    tracing::info!("listening on {},{http} with {}", server.address()?, engine.status().device);
    let stop = async {
        let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        signalled().await;
        tracing::info!("stopping: open calls finish first, unless the signal comes again");
        engine.draining.cancel();
        signalled().await;
        if engine.config.server.linger_seconds > 0 && !engine.stopping.is_cancelled() {
            tracing::info!("stopping: no more lingering");
            engine.stopping.cancel();
            signalled().await;
        }
        tracing::info!("stopping: open calls are cut off");
    };
    let reload = async {
        while hangup.recv().await.is_some() {
            match engine.reloader.reload().await {
                Ok(adapters) => tracing::info!("SIGHUP: serving {} adapters", adapters.len()),
                Err(error) => tracing::warn!("SIGHUP: {error}"),
            }
        }
    };
    let served = tokio::select! {
        served = server.run() => served,
        () = stop => Ok(()),
        () = reload => Ok(()),
    };
    engine.stop_device();
    served
}

pub async fn pull(config: Config, output: Output) -> Result<()> {
    let specs = vivad_engine::pull(&config, &terminal::download_progress()).await?;
    let models =
        specs.iter().map(|one| json!({"role": one.role, "model": one.files.name, "revision": one.files.revision()}));
    output.report(&json!({"models": models.collect::<Vec<_>>()}), || {
        specs.iter().map(|one| format!("{:<10} {} {}\n", one.role, one.files.name, one.files.revision())).collect()
    })
}
