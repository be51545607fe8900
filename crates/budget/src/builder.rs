use std::sync::Arc;

use tower_steady_core::{ConfigError, layer::Allowance};

use crate::Budget;

/// The settings of a [`Budget`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BudgetBuilder {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) ratio: f64,
    pub(crate) reserve: u32,
    pub(crate) max_in_flight: u32,
    pub(crate) max_waiting: u32,
    pub(crate) breaker: bool,
}

impl Default for BudgetBuilder {
    fn default() -> Self {
        Self {
            name: None,
            ratio: Allowance::RATIO,
            reserve: Allowance::RESERVE,
            max_in_flight: 1_000,
            max_waiting: 10_000,
            breaker: false,
        }
    }
}

impl BudgetBuilder {
    /// The dependency's name, which labels its metrics, traces and logs.
    pub fn name(self, name: impl Into<Arc<str>>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Retries allowed for each call of the last ten seconds, from 0 to 1,000. The default, 0.2,
    /// lets 1,000 calls make 200 retries.
    pub fn ratio(self, ratio: f64) -> Self {
        Self { ratio, ..self }
    }

    /// Retries allowed in any ten seconds beyond the ratio, so that a quiet client has some. The
    /// default is 10.
    pub fn reserve(self, reserve: u32) -> Self {
        Self { reserve, ..self }
    }

    /// The most retries under way at once, at least 1. Others wait for a place. First attempts do
    /// not count. The default is 1,000.
    pub fn max_in_flight(self, max_in_flight: u32) -> Self {
        Self { max_in_flight, ..self }
    }

    /// The most retries waiting at once, in their backoff or at the gate, at least 1. Others are
    /// refused. The default is 10,000.
    pub fn max_waiting(self, max_waiting: u32) -> Self {
        Self { max_waiting, ..self }
    }

    /// Whether to fail first attempts too, unsent, after eight failures in a row. One call is let
    /// through as a probe every 0.2 s, slowing to every 2 s, and any success closes the breaker.
    /// Off by default.
    pub fn breaker(self, breaker: bool) -> Self {
        Self { breaker, ..self }
    }

    /// Makes the budget.
    ///
    /// # Errors
    ///
    /// If a setting is out of its range. The error names it.
    pub fn build(self) -> Result<Budget, ConfigError> {
        self.check()?;
        Ok(Budget::new(self))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        check_ratio(self.ratio)?;
        ConfigError::check(self.max_in_flight > 0, "max_in_flight", "must be at least 1")?;
        ConfigError::check(self.max_waiting > 0, "max_waiting", "must be at least 1")
    }
}

pub(crate) fn check_ratio(ratio: f64) -> Result<(), ConfigError> {
    let problem = format_args!("must be from 0 to 1000, not {ratio}");
    ConfigError::check((0.0..=1_000.0).contains(&ratio), "ratio", problem)
}
