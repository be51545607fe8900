use std::time::Duration;

use tower_steady_core::ConfigError;

use crate::{backoff::Backoff, hedge::Hedge};

/// How often and how soon to try again.
///
/// ```
/// # use tower_steady_retry::RetryPolicy;
/// let policy = RetryPolicy { max_attempts: 0, ..RetryPolicy::default() };
/// assert_eq!(policy.check().unwrap_err().to_string(), "`max_attempts` must be at least 1");
/// ```
#[derive(Clone, Debug)]
pub struct RetryPolicy {
    /// The most attempts in a call, the first included. The default is 3.
    pub max_attempts: u32,
    /// The waits between them.
    pub backoff: Backoff,
    /// How long an attempt may take to its response's head before a retry is asked for. It is
    /// still waited for until the deadline; with none, it is given up. None by default.
    ///
    /// An unkeyed write is not sent again after a timeout, since its first copy may still arrive.
    pub attempt_timeout: Option<Duration>,
    /// When to send a second copy of a slow read. Never by default.
    pub hedge: Option<Hedge>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_attempts: 3, backoff: Backoff::default(), attempt_timeout: None, hedge: None }
    }
}

impl RetryPolicy {
    /// Checks that the settings make sense.
    ///
    /// # Errors
    ///
    /// Names the first that does not.
    pub fn check(&self) -> Result<(), ConfigError> {
        ConfigError::check(self.max_attempts > 0, "max_attempts", "must be at least 1")?;
        ConfigError::check(
            self.attempt_timeout != Some(Duration::ZERO),
            "attempt_timeout",
            "must be above zero",
        )?;
        self.backoff.check()?;
        self.hedge.as_ref().map_or(Ok(()), Hedge::check)
    }
}
