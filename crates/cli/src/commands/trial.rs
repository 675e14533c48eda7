//! `vivad trial`, the child process in which a server tries a model's GPU kernels. It is not for users, and may change.

use crate::terminal;
use anyhow::Result;
use vivad_engine::{config::DeviceKind, open_device};

pub fn run(request: &str) -> Result<()> {
    let report = |trial| terminal::print(&format!("{}\n", serde_json::to_string(&trial)?));
    vivad_checks::trial::run(&serde_json::from_str(request)?, &open_device(DeviceKind::Cuda)?, report)
}
