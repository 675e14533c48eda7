//! `vivad.v1.AdminService`

use super::{status::status, wire};
use std::sync::Arc;
use tonic::{Request, Response, Status};
use vivad_engine::{AdapterInfo, Engine, RoleStatus};
use vivad_proto::{self as proto, admin_service_server::AdminService, get_status_response::Model};

pub struct Admin(pub Arc<Engine>);

#[tonic::async_trait]
impl AdminService for Admin {
    async fn get_status(
        &self,
        _: Request<proto::GetStatusRequest>,
    ) -> Result<Response<proto::GetStatusResponse>, Status> {
        let status = self.0.status();
        let models: Vec<_> = status.roles.into_iter().map(model).collect();
        Ok(Response::new(proto::GetStatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            device: status.device,
            memory_budget_bytes: status.budget_bytes,
            memory_used_bytes: status.used_bytes,
            models,
            faces: status.faces.as_ref().map(wire::provenance),
            adapters: adapters(status.adapters),
            open_interviews: status.open_interviews as u32,
            kv_tokens_used: status.kv_tokens_used as u64,
            kv_tokens_total: status.kv_tokens_total as u64,
            build: vivad_engine::BUILD.clone(),
            reload_error: status.reload_error.unwrap_or_default(),
            warnings: status.warnings,
        }))
    }

    async fn reload_adapters(
        &self,
        _: Request<proto::ReloadAdaptersRequest>,
    ) -> Result<Response<proto::ReloadAdaptersResponse>, Status> {
        let adapters = adapters(self.0.reloader.reload().await.map_err(status)?);
        Ok(Response::new(proto::ReloadAdaptersResponse { adapters, warnings: self.0.status().warnings }))
    }
}

fn model(RoleStatus { role, provenance, kernels, ready, failing, bytes, queued, batches, items }: RoleStatus) -> Model {
    let provenance = Some(wire::provenance(&provenance));
    Model {
        role: role.name().into(),
        provenance,
        kernels: kernels.map(|choice| choice.to_string()).unwrap_or_default(),
        ready,
        failing,
        memory_bytes: bytes,
        queued: queued as u32,
        batches,
        items,
    }
}

fn adapters(adapters: Vec<AdapterInfo>) -> Vec<proto::Adapter> {
    adapters
        .into_iter()
        .map(|AdapterInfo { name, digest, is_default, base_model }| proto::Adapter {
            name,
            digest,
            is_default,
            base_model,
        })
        .collect()
}
