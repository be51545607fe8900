//! One budget's shared state: the gate behind its lock, and what a success counts without it.

#[cfg(not(test))]
use std::sync::{Mutex, atomic::AtomicBool};
use std::{
    fmt, mem,
    sync::{Arc, PoisonError, atomic::Ordering::Relaxed},
    task::Waker,
};

#[cfg(test)]
use loom::sync::{Mutex, atomic::AtomicBool};
use tower_steady_core::{
    Error, Report, Stop,
    layer::{
        Admission, Allowance, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal, Timestamp,
    },
};

use crate::{
    gate::Gate,
    log,
    metrics::Metrics,
    settings::{DialSetting, Settings},
    waiters::Grant,
};

pub(crate) struct BudgetState {
    allowance: Arc<Allowance>,
    /// Whether the gate is closed or has a backlog. While it is not, a success takes no lock.
    ///
    /// A success that races with the closing may miss this. It is still deposited, so the gate
    /// learns of it at its next step, which a waiter's timer guarantees.
    gate_needs_successes: AtomicBool,
    gate: Mutex<Gate>,
    pub(crate) metrics: Metrics,
}

impl BudgetState {
    pub(crate) fn new(settings: Settings) -> Self {
        let allowance = Arc::new(Allowance::new(settings.ratio, settings.reserve));
        let metrics = Metrics::new(settings.name.clone());
        let gate = Mutex::new(Gate::new(settings, allowance.clone()));
        Self { allowance, gate_needs_successes: AtomicBool::new(false), gate, metrics }
    }

    /// Runs one step of the gate. Wakers and log subscribers run after the lock is released.
    pub(crate) fn with_gate<R>(&self, step: impl FnOnce(&mut Gate, Timestamp) -> R) -> R {
        let mut gate = self.gate.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Timestamp::now();
        gate.catch_up(now);
        let result = step(&mut gate, now);
        let needs_successes = gate.settle(now);
        // A store would take the cache line from every thread that is only reading it.
        if self.gate_needs_successes.load(Relaxed) != needs_successes {
            self.gate_needs_successes.store(needs_successes, Relaxed);
        }
        let health = gate.monitor.health();
        let should_log = gate.log.should_log(now, health);
        self.metrics.set_gauges(now, || gate.snapshot(now));
        let woken = mem::take(&mut gate.waiters.woken);
        drop(gate);

        woken.into_iter().for_each(Waker::wake);
        if should_log {
            log::health_changed(self.name(), health);
        }
        result
    }

    /// Puts the settings and dials in force, after `change`.
    pub(crate) fn enforce(&self, change: impl FnOnce(&mut Gate)) {
        self.with_gate(|gate, _| {
            change(gate);
            gate.enforce(DialSetting::strictest(&gate.dials));
        });
    }

    /// Has the gate catch up with successes, and count a first attempt with any other `signal`.
    #[cold]
    fn tell_gate(&self, signal: Option<Signal>) {
        self.metrics.start();
        self.with_gate(|gate, now| signal.map(|signal| gate.call_ended(now, signal)));
    }
}

impl RetryBudget for BudgetState {
    fn admit_call(&self) -> Result<Permit, Error> {
        if self.gate_needs_successes.load(Relaxed) && !self.with_gate(Gate::admit_call) {
            return Err(Error::not_sent(BreakerOpen, Stop::BreakerOpen));
        }
        Ok(Permit::first(0))
    }

    fn admit_retry(&self, retry: &mut PendingRetry, waker: &Waker) -> Admission {
        self.with_gate(|gate, now| gate.admit_retry(now, retry, waker))
    }

    fn abandon_retry(&self, retry: &mut PendingRetry) {
        self.with_gate(|gate, now| gate.abandon_retry(now, retry));
    }

    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd) {
        if permit.is_retry {
            self.with_gate(|gate, now| gate.retry_ended(now, Grant::of(&permit), end.signal));
        } else if end.signal != Signal::Healthy {
            self.tell_gate(Some(end.signal));
        } else if self.allowance.deposit(end.sent_at) || self.gate_needs_successes.load(Relaxed) {
            self.tell_gate(None);
        }
    }

    fn call_ended(&self, report: &Report, replayed: bool) {
        self.metrics.count(report, replayed);
    }

    fn name(&self) -> Option<&str> {
        self.metrics.name()
    }
}

impl fmt::Debug for BudgetState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = self.with_gate(|gate, _| gate.settings.clone());
        f.debug_struct("Budget").field("settings", &settings).finish_non_exhaustive()
    }
}

/// The cause of an [`Error`] when the circuit breaker kept a call from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the dependency is down and its circuit breaker is open")]
#[non_exhaustive]
pub struct BreakerOpen;
