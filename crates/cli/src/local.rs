//! A server inside this process, on a free loopback port.

use crate::{connection, terminal};
use anyhow::{Result, bail};
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;
use vivad_engine::{Config, Engine};
use vivad_proto::Inference;
use vivad_server::{Keys, Server};

pub struct Local {
    pub engine: Arc<Engine>,
    pub client: Inference,
    _serving: AbortOnDropHandle<Result<()>>,
}

impl Local {
    /// Returns once every role is ready.
    pub async fn start(mut config: Config) -> Result<Self> {
        config.server = config.server.private();
        let roles = config.roles().count();
        let engine = Engine::new(config, terminal::download_progress())?;
        let server = Server::bind(engine.clone(), Keys::default()).await?;
        let mut readiness = engine.readiness();
        let address = server.address()?.to_string();
        let mut serving = AbortOnDropHandle::new(tokio::spawn(server.run()));
        tokio::select! {
            ended = &mut serving => bail!(ended?.err().unwrap_or_else(|| anyhow::anyhow!("the server stopped"))),
            ready = readiness.wait_for(|ready| ready.loaded.len() == roles) => drop(ready?),
        }
        let (client, _) = connection::Server { address, ca: None }.connect_as(Default::default()).await?;
        Ok(Self { client, engine, _serving: serving })
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.engine.stop_device();
    }
}
