//! The log lines for a gate's closing and reopening, and for its limit.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use crate::snapshot::Health;

/// If the gate closes again within this time, the warning waits until the time has passed. So a
/// gate that keeps opening and closing cannot flood the log.
const QUIET: Duration = Duration::from_secs(1);

/// What the log was last told.
#[derive(Debug, Default)]
pub(crate) struct HealthLog {
    pub(crate) limited: bool,
    closed: bool,
    at: Option<Timestamp>,
}

impl HealthLog {
    /// Whether the gate has closed or reopened since the last line.
    pub(crate) fn should_log(&mut self, now: Timestamp, health: Health) -> bool {
        let closed = health != Health::Healthy;
        let changed =
            closed != self.closed && !(closed && self.at.is_some_and(|at| now - at < QUIET));
        if changed {
            (self.closed, self.at) = (closed, Some(now));
        }
        changed
    }
}

pub(crate) fn health_changed(dependency: Option<&str>, health: Health) {
    if health == Health::Healthy {
        tracing::info!(dependency, "retry budget reopened");
    } else {
        tracing::warn!(dependency, health = health.as_str(), "retry budget closed");
    }
}

pub(crate) fn limit_changed(dependency: Option<&str>, engaged: bool) {
    if engaged {
        tracing::warn!(dependency, "attempt limit engaged");
    } else {
        tracing::info!(dependency, "attempt limit lifted");
    }
}
