//! The names by which HTTP clients ask for a model.

use super::{Failure, Result};
use axum::http::StatusCode;
use vivad_engine::{Engine, Llm, Role};

pub struct Name {
    pub name: String,
    pub role: Role,
    /// The LoRA adapter, as in a `GenerateRequest`: `None` means the default, and an empty name the base model.
    pub adapter: Option<String>,
    /// The digest of the adapter that this name selects now, if any.
    pub digest: Option<String>,
}

fn for_chat(engine: &Engine) -> Result<Vec<Name>> {
    let adapters = engine.front::<Llm>()?.adapters();
    let default = adapters.iter().find(|one| one.is_default).map(|one| one.digest.clone());
    let name = |name: &str, adapter, digest| Name { name: name.into(), role: Role::Llm, adapter, digest };
    let named = adapters.iter().map(|one| name(&one.name, Some(one.name.clone()), Some(one.digest.clone())));
    let own = engine.config.llm.iter().flat_map(|llm| [&llm.model].into_iter().chain(&llm.aliases));
    let own = own.map(|own| name(own, None, default.clone()));
    Ok(named.chain(own).chain([name("base", Some(String::new()), None)]).collect())
}

pub fn all(engine: &Engine) -> Result<Vec<Name>> {
    let mut names = if engine.config.llm.is_some() { for_chat(engine)? } else { Vec::new() };
    for role in [Role::Speech, Role::Embedding] {
        let name = |model: &str| Name { name: model.into(), role, adapter: None, digest: None };
        names.extend(engine.config.location(role).map(|at| name(at.model)));
    }
    Ok(names)
}

pub fn chat(engine: &Engine, asked: &str) -> Result<Name> {
    find(for_chat(engine)?, asked)
}

/// To Ollama's clients, a name and that name with `:latest` are the same.
pub fn find(mut names: Vec<Name>, asked: &str) -> Result<Name> {
    let position = |plain: fn(&str) -> &str| names.iter().position(|one| plain(&one.name) == plain(asked));
    let Some(found) = position(|name| name).or_else(|| position(|name| name.trim_end_matches(":latest"))) else {
        let known: Vec<_> = names.iter().map(|one| &one.name).collect();
        return Err(Failure::new(
            StatusCode::NOT_FOUND,
            format!("there is no such model; the known ones are {known:?}"),
        ));
    };
    Ok(names.swap_remove(found))
}
