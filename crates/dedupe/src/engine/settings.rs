//! The engine's limits, and their defaults.

use std::{sync::Arc, time::Duration};

use tower_steady_core::ConfigError;

use super::{Dedupe, Engine};

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) work_limit: Duration,
    pub(super) wait: Duration,
    pub(super) lease: Duration,
    pub(super) store_timeout: Duration,
    pub(super) max_running: usize,
    pub(super) max_waiting: usize,
    pub(super) rerun_abandoned: bool,
}

impl Settings {
    pub(super) fn new(is_transactional: bool) -> Self {
        Self {
            work_limit: Duration::from_secs(60),
            wait: Duration::from_secs(5),
            // A call log's lease can be short: if it lapses too soon, the cost is only a rerun. It
            // is shorter than `wait`, so a duplicate that comes after a crash waits it out.
            lease: Duration::from_secs(if is_transactional { 3 } else { 30 }),
            store_timeout: Duration::from_secs(5),
            max_running: 10_000,
            max_waiting: 4_096,
            rerun_abandoned: false,
        }
    }
}

impl Dedupe {
    /// Runs an abandoned operation again when a duplicate comes, rather than answering
    /// [`Answer::Unknown`](crate::Answer::Unknown). The work must be safe to repeat, or look at
    /// [`Operation::abandoned`](crate::Operation::abandoned) and reconcile first.
    pub fn rerun_abandoned(self) -> Self {
        self.with(|settings| settings.rerun_abandoned = true)
    }
}

impl<C> Dedupe<C> {
    fn with(self, change: impl FnOnce(&mut Settings)) -> Self {
        let (shared, transactions) = (self.0.shared.clone(), self.0.transactions.clone());
        let mut settings = self.0.settings;
        change(&mut settings);
        Self(Arc::new(Engine { shared, transactions, settings }))
    }

    /// How long a claim outlives its owner, unless set: 30 s in leased mode, and 3 s for
    /// transactional work that calls out. It is renewed every third of that.
    ///
    /// # Errors
    ///
    /// If it is under 10 ms.
    pub fn lease(self, lease: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(lease >= Duration::from_millis(10), "lease", "must be at least 10 ms")?;
        Ok(self.with(|settings| settings.lease = lease))
    }

    /// How long work, and the calls that it makes, may run before it is cancelled: 60 s unless
    /// set.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn work_limit(self, limit: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!limit.is_zero(), "work_limit", "must be above zero")?;
        Ok(self.with(|settings| settings.work_limit = limit))
    }

    /// How long one call to the store may take: 5 s unless set. Work waits no longer than this
    /// for a connection that other work holds.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn store_timeout(self, timeout: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!timeout.is_zero(), "store_timeout", "must be above zero")?;
        Ok(self.with(|settings| settings.store_timeout = timeout))
    }

    /// How many operations may run at once in this process: 10,000 unless set. An operation
    /// counts from when it is admitted until its record is written. As many again may be
    /// [receiving](Self::receive) their input.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn max_running(self, max: usize) -> Result<Self, ConfigError> {
        ConfigError::check(max > 0, "max_running", "must be at least 1")?;
        Ok(self.with(|settings| settings.max_running = max))
    }

    /// How long a duplicate waits for running work: 5 s unless set, and never past its caller's
    /// deadline.
    pub fn wait(self, wait: Duration) -> Self {
        self.with(|settings| settings.wait = wait)
    }

    /// How many duplicates may wait at once: 4,096 unless set, and a quarter of that for one key.
    pub fn max_waiting(self, max: usize) -> Self {
        self.with(|settings| settings.max_waiting = max)
    }
}
