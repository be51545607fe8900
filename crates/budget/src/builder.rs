use tower_steady_core::{ConfigError, layer::Allowance};

use crate::Budget;

/// The settings of a [`Budget`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BudgetBuilder {
    pub(crate) ratio: f64,
    pub(crate) reserve: u32,
    pub(crate) max_in_flight: u32,
}

impl Default for BudgetBuilder {
    fn default() -> Self {
        Self { ratio: Allowance::RATIO, reserve: Allowance::RESERVE, max_in_flight: 1_000 }
    }
}

impl BudgetBuilder {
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

    /// The most retries under way at once, at least 1. First attempts do not count. The default
    /// is 1,000.
    pub fn max_in_flight(self, max_in_flight: u32) -> Self {
        Self { max_in_flight, ..self }
    }

    /// Makes the budget.
    ///
    /// # Errors
    ///
    /// If a setting is out of its range. The error names it.
    pub fn build(self) -> Result<Budget, ConfigError> {
        let ratio = self.ratio;
        let problem = format_args!("must be from 0 to 1000, not {ratio}");
        ConfigError::check((0.0..=1_000.0).contains(&ratio), "ratio", problem)?;
        ConfigError::check(self.max_in_flight > 0, "max_in_flight", "must be at least 1")?;
        Ok(Budget::new(self))
    }
}
