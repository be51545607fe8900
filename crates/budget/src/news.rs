//! The log lines for a gate's closing and reopening.

use std::time::Duration;

use tokio::time::Instant;

use crate::Health;

/// A gate that closes again this soon is not announced until this has passed, so that one on the
/// edge cannot flood the log.
const QUIET: Duration = Duration::from_secs(1);

/// What the log was last told.
#[derive(Debug, Default)]
pub(crate) struct Announcer {
    closed: bool,
    at: Option<Instant>,
}

impl Announcer {
    /// Whether `health` is news.
    pub(crate) fn is_news(&mut self, now: Instant, health: Health) -> bool {
        let closed = health != Health::Healthy;
        let news = closed != self.closed && !(closed && self.at.is_some_and(|at| now - at < QUIET));
        if news {
            *self = Self { closed, at: Some(now) };
        }
        news
    }
}

pub(crate) fn announce(dependency: Option<&str>, health: Health) {
    if health == Health::Healthy {
        tracing::info!(dependency, "retry budget reopened");
    } else {
        tracing::warn!(dependency, health = health.as_str(), "retry budget closed");
    }
}
