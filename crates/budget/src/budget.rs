#[cfg(not(test))]
use std::sync::{Mutex, atomic::AtomicBool};
use std::{
    fmt, mem,
    sync::{Arc, PoisonError, atomic::Ordering::Relaxed},
    task::Waker,
};

#[cfg(test)]
use loom::sync::{Mutex, atomic::AtomicBool};
use tokio::time::Instant;
use tower_steady_core::{
    ConfigError, Report,
    layer::{Admission, Allowance, Ask, Moment, RetryBudget, Signal},
};

use crate::{BudgetBuilder, Dial, Snapshot, Totals, admission, gate::Gate, meter::Meter, news};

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
    pub(crate) inner: Arc<Inner>,
}

pub(crate) struct Inner {
    allowance: Arc<Allowance>,
    /// Whether the gate is closed or has a backlog. While it is not, a success takes no lock.
    ///
    /// A success that races with the closing may miss this. It is still deposited, so the gate
    /// learns of it at its next step, which a waiter's alarm guarantees.
    watchful: AtomicBool,
    gate: Mutex<Gate>,
    meter: Meter,
    dial: Dial,
}

impl Budget {
    /// Starts from the default settings.
    pub fn builder() -> BudgetBuilder {
        BudgetBuilder::default()
    }

    pub(crate) fn new(settings: BudgetBuilder) -> Self {
        let allowance = Arc::new(Allowance::new(settings.ratio, settings.reserve));
        let meter = Meter::default();
        settings.name.iter().for_each(|name| _ = meter.name.set(name.clone()));
        let gate = Mutex::new(Gate::new(settings, allowance.clone()));
        let (watchful, dial) = (AtomicBool::new(false), Dial::new());
        let budget = Self { inner: Arc::new(Inner { allowance, watchful, gate, meter, dial }) };
        budget.dial().attach(&budget);
        budget
    }

    /// The dependency's health and the budget's figures, as they are now.
    pub fn snapshot(&self) -> Snapshot {
        self.inner.with(|gate, now| gate.snapshot(now))
    }

    /// What the dependency's calls have come to: the figures that its metrics show.
    pub fn totals(&self) -> Totals {
        self.inner.meter.totals()
    }

    /// Labels the budget's metrics, traces and logs with `name`, unless it has one already.
    #[doc(hidden)]
    pub fn or_named(self, name: &str) -> Self {
        self.inner.meter.name.get_or_init(|| name.into());
        self
    }

    /// The dial of this budget alone.
    pub fn dial(&self) -> &Dial {
        &self.inner.dial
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
        settings.check()?;
        self.inner.enforce(|gate| gate.settings = settings);
        Ok(())
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(BudgetBuilder::default())
    }
}

/// For tower's own `Retry`, whose policies say nothing of health and cannot wait at the gate. They
/// share the allowance, and are refused whenever the gate is not open.
impl tower::retry::budget::Budget for Budget {
    fn deposit(&self) {
        self.inner.with(|gate, now| gate.call_ended(now, Signal::Neutral));
    }

    fn withdraw(&self) -> bool {
        self.inner.with(Gate::withdraw)
    }
}

impl Inner {
    /// Runs one step of the gate. Wakers and log subscribers run after the lock is released.
    pub(crate) fn with<R>(&self, step: impl FnOnce(&mut Gate, Instant) -> R) -> R {
        let mut gate = self.gate.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        gate.catch_up(now);
        let result = step(&mut gate, now);
        let watchful = gate.settle(now);
        // A store would take the cache line from every thread that is only reading it.
        if self.watchful.load(Relaxed) != watchful {
            self.watchful.store(watchful, Relaxed);
        }
        let health = gate.monitor.health();
        let news = gate.announcer.is_news(now, health);
        self.meter.show(|| gate.levels(now));
        let woken = mem::take(&mut gate.waiters.woken);
        drop(gate);

        woken.into_iter().for_each(Waker::wake);
        if news {
            news::announce(self.name(), health);
        }
        result
    }

    /// Has the gate catch up with successes, and count a call that ended with some other `signal`.
    #[cold]
    fn note(&self, signal: Option<Signal>) {
        self.meter.start();
        self.with(|gate, now| signal.map(|signal| gate.call_ended(now, signal)));
    }

    /// Puts the settings and dials in force, after `change`.
    pub(crate) fn enforce(&self, change: impl FnOnce(&mut Gate)) {
        self.with(|gate, _| {
            change(gate);
            gate.enforce();
        });
    }
}

impl RetryBudget for Inner {
    fn admit_call(&self) -> bool {
        !self.watchful.load(Relaxed) || self.with(Gate::admit_call)
    }

    #[inline]
    fn record_call(&self, started: Moment, signal: Signal) {
        if signal != Signal::Healthy {
            self.note(Some(signal));
        } else if self.allowance.deposit(started) || self.watchful.load(Relaxed) {
            self.note(None);
        }
    }

    fn admit(self: Arc<Self>, ask: Ask) -> Admission {
        Box::pin(admission::admit(self, ask))
    }

    fn record_end(&self, report: &Report, replayed: bool) {
        self.meter.count(report, replayed);
    }

    fn record_success(&self, started: Moment, replayed: bool) {
        self.record_call(started, Signal::Healthy);
        self.meter.count_success(replayed);
    }

    fn name(&self) -> Option<&str> {
        self.meter.name.get().map(|name| &**name)
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = self.with(|gate, _| gate.settings.clone());
        f.debug_struct("Budget").field("settings", &settings).finish_non_exhaustive()
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
