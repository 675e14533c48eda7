//! The part of a role that takes its calls, and the table in which callers find it.

use futures::{FutureExt, future::BoxFuture};
use std::{
    any::Any,
    sync::{Arc, OnceLock},
};
use tracing::Span;
use vivad_config::{ByRole, Role};
use vivad_runtime::{Error, Result, Runtime};

pub trait Front: Any + Send + Sync {
    fn role() -> Role
    where
        Self: Sized;

    /// Runs once the role's runner takes jobs, and before any call comes.
    fn start(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        async { Ok(()) }.boxed()
    }
}

pub struct Fronts {
    runtime: Arc<Runtime>,
    serving: ByRole<OnceLock<Arc<dyn Front>>>,
}

impl Fronts {
    pub fn new(runtime: Arc<Runtime>) -> Arc<Self> {
        Arc::new(Self { runtime, serving: Default::default() })
    }

    pub fn serve(&self, role: Role, front: Arc<dyn Front>) {
        self.serving[role as usize].get_or_init(|| front);
    }

    pub fn loaded<T: Front>(&self) -> Option<Arc<T>> {
        let front: Arc<dyn Any + Send + Sync> = self.serving[T::role() as usize].get()?.clone();
        front.downcast().ok()
    }

    /// The front for a new call, or why there is none.
    pub fn get<T: Front>(&self) -> Result<Arc<T>> {
        let front = self.for_open_call()?;
        if self.runtime.stopping.is_cancelled() { Err(Error::stopping()) } else { Ok(front) }
    }

    /// The same for a call that has been accepted, which a stopping server still serves.
    pub fn for_open_call<T: Front>(&self) -> Result<Arc<T>> {
        let role = T::role();
        let Some(location) = self.runtime.config.location(role) else {
            return Err(Error::Unconfigured(format!("this server has no {role} model; add [{role}] to its config")));
        };
        Span::current().record("model", location.model);
        self.loaded().ok_or_else(|| Error::Unavailable(format!("the {role} model is still loading")))
    }
}
