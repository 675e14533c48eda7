//! `/api/tags` and `/api/show`

use crate::http::{Result, Served, body::Object, names};
use axum::{Json, extract::State};
use serde_json::{Value, json};
use vivad_engine::{Role, RoleStatus};

/// vivad does not know when a model was made.
const MODIFIED_AT: &str = "1970-01-01T00:00:00Z";

fn details(status: &RoleStatus) -> Value {
    json!({"parent_model": status.provenance.model, "quantization_level": status.provenance.precision})
}

pub async fn tags(State(engine): Served) -> Result<Json<Value>> {
    let roles = engine.status().roles;
    let models = names::all(&engine)?.into_iter().filter(|name| name.role != Role::Speech).filter_map(|name| {
        let status = roles.iter().find(|one| one.role == name.role)?;
        Some(json!({
            "name": name.name, "model": name.name, "modified_at": MODIFIED_AT, "size": status.bytes,
            "digest": name.digest.as_ref().unwrap_or(&status.provenance.revision), "details": details(status),
        }))
    });
    Ok(Json(json!({"models": models.collect::<Value>()})))
}

pub async fn show(State(engine): Served, Object(mut fields, _held): Object) -> Result<Json<Value>> {
    // Older clients call it `name`.
    let asked: String = fields.optional("name")?.map_or_else(|| fields.required("model"), Ok)?;
    let mut known = names::all(&engine)?;
    known.retain(|name| name.role != Role::Speech);
    let role = names::find(known, &asked)?.role;
    let details = engine.status().roles.iter().find(|one| one.role == role).map(details);
    let mut reply =
        json!({"modified_at": MODIFIED_AT, "details": details, "model_info": {}, "capabilities": ["embedding"]});
    if let Some(plan) = engine.plan().filter(|_| role == Role::Llm) {
        reply["capabilities"] = json!(["completion", "tools"]);
        reply["parameters"] = format!("num_ctx {}", plan.context).into();
        reply["model_info"] = json!({"general.architecture": "vivad", "vivad.context_length": plan.context});
    }
    Ok(Json(reply))
}
