//! How the client commands reach a server.

use anyhow::{Context, Result, anyhow};
use std::{error::Error, path::PathBuf, time::Duration};
use tonic::{
    Code, Status,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use vivad_engine::read_text;
use vivad_proto::{Admin, Bearer, Inference};

#[derive(clap::Args)]
pub struct Server {
    /// The server's gRPC address; https://HOST:PORT for TLS. A key is read from VIVAD_API_KEY
    #[arg(long = "server", value_name = "ADDR", default_value = "127.0.0.1:50051")]
    pub address: String,
    /// Use TLS, and trust this certificate instead of the system's
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
}

pub fn key(variable: &str) -> Option<String> {
    std::env::var(variable).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty())
}

/// A failed call, in the terms of the command line.
pub fn explain(status: &Status) -> String {
    // A status has a source when it was made here, from a failure of the connection.
    let advice = match (status.code(), status.source()) {
        (Code::Unauthenticated, _) => "; this command reads its key from VIVAD_API_KEY",
        (_, Some(_)) => "; if the server is up, check that `--server` names its gRPC port, with https:// if it has TLS",
        _ => "",
    };
    format!("{} ({:?}){advice}", status.message(), status.code())
}

impl Server {
    pub fn authority(&self) -> Result<Option<String>> {
        self.ca.as_deref().map(read_text).transpose()
    }

    pub async fn connect(&self) -> Result<(Inference, Admin)> {
        let header = key("VIVAD_API_KEY").map(|key| format!("Bearer {key}").parse()).transpose();
        self.connect_as(Bearer(header.context("VIVAD_API_KEY is not plain ASCII")?)).await
    }

    pub async fn connect_as(&self, bearer: Bearer) -> Result<(Inference, Admin)> {
        let address = &self.address;
        let scheme = if self.ca.is_some() { "https" } else { "http" };
        let url = if address.contains("://") { address.clone() } else { format!("{scheme}://{address}") };
        let secure = url.starts_with("https://");
        let mut endpoint =
            Endpoint::from_shared(url).ok().with_context(|| format!("`{address}` is not a host and port"))?;
        if secure {
            endpoint = endpoint.tls_config(match self.authority()? {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            })?;
        }
        let channel = endpoint.connect_timeout(Duration::from_secs(10)).connect().await.map_err(|error| {
            let advice = if secure {
                "check that it is up with TLS, and name a private authority with `--ca FILE`"
            } else {
                "start one with `vivad serve`, or name another with `--server HOST:PORT`"
            };
            anyhow!("no server answers at {address} ({}); {advice}", anyhow!(error).root_cause())
        })?;
        Ok(vivad_proto::clients(channel, bearer))
    }
}
