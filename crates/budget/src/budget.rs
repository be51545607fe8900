use std::{fmt, sync::Arc};

use tower_steady_core::{
    ConfigError,
    budget::{RetryBudget, Signal},
};

use crate::{
    dial::Dial, gate::Gate, metrics::Totals, settings::Settings, snapshot::Snapshot,
    state::BudgetState,
};

/// One dependency's retry budget and health. Clones are handles to the same budget.
///
/// ```
/// # use tower_steady_budget::{Budget, BudgetLayer, Health};
/// let budget = Budget::builder().name("payments").ratio(0.1).build()?;
/// let layer = BudgetLayer::new(budget.clone());
///
/// assert_eq!(budget.snapshot().health, Health::Healthy);
/// # Ok::<_, tower_steady_core::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Budget {
    pub(crate) state: Arc<BudgetState>,
    dial: Dial,
}

impl Budget {
    /// Starts from the default settings.
    pub fn builder() -> BudgetBuilder {
        BudgetBuilder::default()
    }

    fn new(settings: Settings) -> Self {
        let budget = Self { state: Arc::new(BudgetState::new(settings)), dial: Dial::new() };
        budget.dial.attach(&budget);
        budget
    }

    /// The dependency's health and the budget's figures, as they are now.
    pub fn snapshot(&self) -> Snapshot {
        self.state.with_gate(|gate, now| gate.snapshot(now))
    }

    /// What the dependency's calls have come to: the figures that its metrics show.
    pub fn totals(&self) -> Totals {
        self.state.metrics.totals()
    }

    /// Labels the budget's metrics, traces and logs with `name`, unless it has one already.
    #[must_use]
    pub fn or_named(self, name: &str) -> Self {
        self.state.metrics.set_name_once(name);
        self
    }

    /// The dial of this budget alone.
    pub fn dial(&self) -> &Dial {
        &self.dial
    }

    /// Replaces every setting but the name, and keeps the counts, the health and the dials. Waiting retries
    /// that no longer fit are refused at once.
    ///
    /// ```
    /// # use tower_steady_budget::Budget;
    /// let budget = Budget::default();
    /// budget.reconfigure(Budget::builder().ratio(0.5))?;
    ///
    /// assert!(budget.reconfigure(Budget::builder().ratio(-1.0)).is_err());
    /// assert_eq!(budget.snapshot().ratio, 0.5);
    /// # Ok::<_, tower_steady_core::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a setting is out of its range. The old settings stay.
    pub fn reconfigure(&self, settings: BudgetBuilder) -> Result<(), ConfigError> {
        settings.0.check()?;
        self.state.enforce(|gate| gate.settings = settings.0);
        Ok(())
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(Settings::default())
    }
}

/// For tower's own `Retry`, whose policies say nothing of health and cannot wait at the gate. They
/// share the allowance, and are refused whenever the gate is not open.
impl tower::retry::budget::Budget for Budget {
    fn deposit(&self) {
        self.state.with_gate(|gate, now| gate.call_ended(now, Signal::Neutral));
    }

    fn withdraw(&self) -> bool {
        self.state.with_gate(Gate::withdraw)
    }
}

/// The budget as a retry layer asks it.
impl From<Budget> for Arc<dyn RetryBudget> {
    fn from(budget: Budget) -> Self {
        budget.state
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.fmt(f)
    }
}

impl Dial {
    /// Puts `budget` under this dial, as it is now set, for as long as the budget lives.
    pub fn attach(&self, budget: &Budget) {
        self.attach_state(&budget.state);
    }
}

/// The settings of a [`Budget`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BudgetBuilder(Settings);

impl BudgetBuilder {
    /// The dependency's name, which labels its metrics, traces and logs.
    pub fn name(mut self, name: impl Into<Arc<str>>) -> Self {
        self.0.name = Some(name.into());
        self
    }

    /// Retries allowed for each call of the last ten seconds, from 0 to 1,000. The default, 0.2,
    /// lets 1,000 calls make 200 retries.
    pub fn ratio(mut self, ratio: f64) -> Self {
        self.0.ratio = ratio;
        self
    }

    /// Retries allowed in any ten seconds beyond the ratio, so that a quiet client has some. The
    /// default is 10.
    pub fn reserve(mut self, reserve: u32) -> Self {
        self.0.reserve = reserve;
        self
    }

    /// The most retries under way at once, at least 1. Others wait for a place. First attempts do
    /// not count. The default is 1,000.
    pub fn max_in_flight(mut self, max_in_flight: u32) -> Self {
        self.0.max_in_flight = max_in_flight;
        self
    }

    /// The most retries waiting at once, in their backoff or at the gate, at least 1. Others are
    /// refused. The default is 10,000.
    pub fn max_waiting(mut self, max_waiting: u32) -> Self {
        self.0.max_waiting = max_waiting;
        self
    }

    /// Whether to fail first attempts too, unsent, after eight failures in a row. One call is let
    /// through as a probe every 0.2 s, slowing to every 2 s, and any success closes the breaker.
    /// Off by default.
    pub fn breaker(mut self, breaker: bool) -> Self {
        self.0.breaker = breaker;
        self
    }

    /// Whether to limit attempts in flight while the dependency's answers show a growing queue.
    /// Calls beyond the limit fail at once, unsent, and the rest are answered in time. On by
    /// default. [The crate's page](crate#the-limit-on-attempts) has the rules.
    pub fn adaptive_limit(mut self, adaptive_limit: bool) -> Self {
        self.0.adaptive_limit = adaptive_limit;
        self
    }

    /// Makes the budget.
    ///
    /// # Errors
    ///
    /// If a setting is out of its range. The error names it.
    pub fn build(self) -> Result<Budget, ConfigError> {
        self.0.check()?;
        Ok(Budget::new(self.0))
    }
}
