//! Whether each role works: it has been loaded, its calls do not keep failing, and no step hangs.

use parking_lot::Mutex;
use std::time::{Duration, Instant};
use tokio::sync::watch;
use vivad_config::{ByRole, Role};

/// One failure may be its request's fault. After this many steps in a row with nothing but failures, the role is
/// failing.
const MAX_FAILURES: usize = 3;
/// A proxy sends no calls to a failing role, so none can show that it has recovered. The role therefore runs a
/// self-check this long after its last failure.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// A step hangs once it has taken this long, and this many times its expected time.
const MIN_HANG: Duration = Duration::from_secs(60);
const HANG_FACTOR: f64 = 30.0;

#[derive(Clone, Default)]
pub struct Readiness {
    pub loaded: Vec<Role>,
    pub failing: Vec<Role>,
}

#[derive(Default)]
pub struct Health {
    pub roles: watch::Sender<Readiness>,
    /// For each role, the failures since its last success, and when the latest was.
    failures: Mutex<ByRole<Option<(usize, Instant)>>>,
    /// While a step runs, the time left until it counts as hung.
    patience: Mutex<Option<Duration>>,
}

impl Health {
    pub(crate) fn record_success(&self, role: Role) {
        self.failures.lock()[role as usize] = None;
        self.set_failing(role, false);
    }

    pub(crate) fn record_failure(&self, role: Role) {
        let failures = &mut self.failures.lock()[role as usize];
        let count = failures.map_or(1, |(count, _)| count + 1);
        *failures = Some((count, Instant::now()));
        self.set_failing(role, count >= MAX_FAILURES);
    }

    /// Leaves the failure count as it is, so after a self-check has passed, one more failure turns health off again.
    pub(crate) fn set_failing(&self, role: Role, is_failing: bool) {
        self.roles.send_if_modified(|roles| {
            match (roles.failing.contains(&role), is_failing) {
                (false, true) => tracing::error!("the {role} model keeps failing, so its health is off"),
                (true, false) => tracing::warn!("the {role} model works again"),
                _ => return false,
            }
            roles.failing.retain(|&other| other != role);
            roles.failing.extend(is_failing.then_some(role));
            true
        });
    }

    pub(crate) fn due_for_a_check(&self) -> Vec<Role> {
        let failures = *self.failures.lock();
        let is_due = |role: &Role| failures[*role as usize].is_some_and(|(_, at)| at.elapsed() >= RECHECK_AFTER);
        self.roles.borrow().failing.iter().copied().filter(is_due).collect()
    }

    /// Runs a step where the watchdog can see it.
    pub(crate) fn watched<T>(&self, expected_ms: f64, step: impl FnOnce() -> T) -> T {
        let expected = Duration::try_from_secs_f64(HANG_FACTOR * expected_ms / 1000.0).unwrap_or_default();
        *self.patience.lock() = Some(expected.max(MIN_HANG));
        let result = step();
        *self.patience.lock() = None;
        result
    }

    /// Whether the running step has used up its time, now that one more second has passed.
    pub(crate) fn is_hanging(&self) -> bool {
        let mut patience = self.patience.lock();
        *patience = patience.map(|left| left.saturating_sub(Duration::from_secs(1)));
        patience.is_some_and(|left| left.is_zero())
    }
}
