//! `/api/tags`, `/api/ps` and `/api/show`

use crate::http::{Result, Served, body::Object, names};
use axum::{Json, extract::State};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vivad_engine::{Engine, Provenance, Role, RoleStatus, hex};

/// vivad does not know when a model was made, and never unloads one.
const MODIFIED_AT: &str = "1970-01-01T00:00:00Z";
const EXPIRES_AT: &str = "2200-01-01T00:00:00Z";

fn details(status: &RoleStatus) -> Value {
    json!({"parent_model": status.provenance.model, "quantization_level": status.provenance.precision})
}

fn listed(engine: &Engine) -> Result<Vec<(Role, Value)>> {
    let roles = engine.status().roles;
    let models = names::all(engine)?.into_iter().filter(|name| name.role != Role::Speech).filter_map(|name| {
        let status = roles.iter().find(|one| one.role == name.role)?;
        let Provenance { model, revision, precision, .. } = &status.provenance;
        let digest = name.digest.unwrap_or_else(|| hex(&Sha256::digest(format!("{model} {revision} {precision}"))));
        let tagged = if name.name.contains(':') { name.name } else { name.name + ":latest" };
        let model = json!({
            "name": tagged, "model": tagged, "modified_at": MODIFIED_AT, "size": status.bytes, "digest": digest,
            "details": details(status),
        });
        Some((name.role, model))
    });
    Ok(models.collect())
}

pub async fn tags(State(engine): Served) -> Result<Json<Value>> {
    Ok(Json(json!({"models": listed(&engine)?.into_iter().map(|(_, model)| model).collect::<Value>()})))
}

/// Every model is always loaded.
pub async fn ps(State(engine): Served) -> Result<Json<Value>> {
    let plan = engine.plan();
    let running = |(role, mut model): (Role, Value)| {
        model["expires_at"] = EXPIRES_AT.into();
        model["size_vram"] =
            if plan.is_some_and(|plan| plan.device == "cuda") { model["size"].clone() } else { 0.into() };
        if let Some(plan) = plan.filter(|_| role == Role::Llm) {
            model["context_length"] = plan.context.into();
        }
        model
    };
    Ok(Json(json!({"models": listed(&engine)?.into_iter().map(running).collect::<Value>()})))
}

pub async fn show(State(engine): Served, Object(mut fields, _held): Object) -> Result<Json<Value>> {
    // Older clients call it `name`, and the `ollama` command sends both, one of them empty.
    let name = fields.optional::<String>("name")?.filter(|name| !name.is_empty());
    let asked = name.map_or_else(|| fields.required("model"), Ok)?;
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
