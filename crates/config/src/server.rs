//! Where the server listens, who may call it, and how it stops.

use super::Address;
use serde::Deserialize;
use std::path::PathBuf;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub grpc: Address,
    pub http: Option<Address>,
    pub max_interviews: usize,
    pub linger_seconds: u64,
    pub drain_seconds: u64,
    pub api_keys_file: Option<PathBuf>,
    pub admin_keys_file: Option<PathBuf>,
    pub allow_unauthenticated: bool,
    /// The sites whose pages may call the server, beside those on loopback.
    pub allowed_origins: Vec<String>,
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            grpc: Address(([127, 0, 0, 1], 50051).into()),
            http: None,
            max_interviews: 32,
            linger_seconds: 0,
            drain_seconds: 30,
            api_keys_file: None,
            admin_keys_file: None,
            allow_unauthenticated: false,
            allowed_origins: Vec::new(),
            tls: None,
        }
    }
}

impl Server {
    /// Settings that serve only gRPC, on a free loopback port.
    pub fn private(&self) -> Self {
        Self { grpc: Address(([127, 0, 0, 1], 0).into()), max_interviews: self.max_interviews, ..Self::default() }
    }
}
