//! One budget's shared state: the gate behind its lock, and what a success counts without it.

#[cfg(not(test))]
use std::sync::{Mutex, atomic::AtomicBool};
use std::{
    fmt, mem,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

#[cfg(test)]
use loom::sync::{Mutex, atomic::AtomicBool};
use tower_steady_core::{
    Error, Report, Stop,
    budget::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal},
};
use tower_steady_internal::{Allowance, ShardedLatest, Timestamp};

use crate::{
    gate::Gate,
    limit::AttemptLimit,
    log,
    metrics::{Metrics, TimedWork},
    settings::{DialSetting, Settings},
};

pub(crate) struct BudgetState {
    allowance: Arc<Allowance>,
    /// Whether the gate is closed, has a backlog, or is following attempts for its limit. Otherwise
    /// a success takes no lock.
    ///
    /// A success that races with the closing may miss this. It is still deposited, so the gate
    /// learns of it at its next step, which a waiter's timer guarantees.
    gate_needs_successes: AtomicBool,
    /// Nanoseconds from the distant past to the gate's last step. A success that was sent well
    /// before that was slow, which it can tell without reading the clock.
    stepped_at: AtomicU64,
    /// When the latest attempt that has been answered was sent.
    answered_from: ShardedLatest,
    gate: Mutex<Gate>,
    pub(crate) metrics: Metrics,
}

impl BudgetState {
    pub(crate) fn new(settings: Settings) -> Self {
        let allowance = Arc::new(Allowance::new(settings.ratio, settings.reserve));
        let metrics = Metrics::new(settings.name.clone());
        let gate_needs_successes = settings.adaptive_limit;
        let gate = Mutex::new(Gate::new(settings, allowance.clone()));
        Self {
            allowance,
            answered_from: ShardedLatest::default(),
            gate_needs_successes: AtomicBool::new(gate_needs_successes),
            stepped_at: AtomicU64::new(0),
            gate,
            metrics,
        }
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
        if !needs_successes {
            self.stepped_at.store(nanos(now), Relaxed);
        }
        let health = gate.monitor.health();
        let should_log = gate.log.should_log(now, health);
        let limited = gate.limit.current().is_some();
        let limit_changed = mem::replace(&mut gate.log.limited, limited) != limited;
        self.metrics.set_gauges(now, || gate.snapshot(now));
        let woken = mem::take(&mut gate.waiters.woken);
        drop(gate);

        woken.into_iter().for_each(Waker::wake);
        if should_log {
            log::health_changed(self.name(), health);
        }
        if limit_changed {
            log::limit_changed(self.name(), limited);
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

    /// Whether the limit must hear of a success that it is not following.
    #[inline]
    fn was_slow(&self, end: &AttemptEnd) -> bool {
        let noticeable_at = |call_time| nanos(end.sent_at + AttemptLimit::noticeable(call_time));
        end.call_time.is_some_and(|it| noticeable_at(it) < self.stepped_at.load(Relaxed))
    }

    #[cold]
    fn tell_gate(&self, permit: &Permit, end: &AttemptEnd) {
        self.metrics.start();
        let overtaken = self.answered_from.is_after(end.sent_at);
        self.with_gate(|gate, now| gate.attempt_ended(now, permit, end, overtaken));
    }
}

impl RetryBudget for BudgetState {
    fn admit_call(&self) -> Result<Permit, Error> {
        if !self.gate_needs_successes.load(Relaxed) {
            return Ok(Permit::first(0));
        }
        self.with_gate(Gate::admit_call).map_err(|stop| match stop {
            Stop::BreakerOpen => Error::not_sent(BreakerOpen, stop),
            _ => Error::not_sent(AtLimit, stop),
        })
    }

    fn admit_retry(&self, retry: &mut PendingRetry, waker: &Waker) -> Admission {
        self.with_gate(|gate, now| gate.admit_retry(now, retry, waker))
    }

    fn abandon_retry(&self, retry: &mut PendingRetry) {
        self.with_gate(|gate, now| gate.abandon_retry(now, retry));
    }

    fn attempt_overdue(&self, sent_at: Timestamp) {
        if !self.answered_from.is_after(sent_at) {
            self.metrics.start();
            self.with_gate(|gate, now| gate.monitor.overdue(now));
        }
    }

    fn was_queued_here(&self, sent_at: Timestamp, is_unread: bool) -> bool {
        !self.answered_from.is_after(sent_at)
            && self.with_gate(|gate, now| gate.was_queued_here(now, sent_at, is_unread))
    }

    fn attempt_paced(&self, waited: Duration) {
        self.metrics.record_wait_for_turn(waited);
    }

    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd) {
        self.metrics.time(TimedWork::Attempt, end.sent_at);
        if end.signal == Signal::Healthy {
            self.answered_from.raise(end.sent_at);
            // A first attempt's success usually skips the gate's lock: it adds to the allowance,
            // and the gate reads that later. The gate is told at once if this deposit begins a new
            // step, if the gate is waiting for successes, or if the limit on attempts needs this
            // one's latency.
            if !permit.is_retry
                && !self.allowance.deposit(end.sent_at)
                && !self.gate_needs_successes.load(Relaxed)
                && permit.note == 0
                && !self.was_slow(end)
            {
                return;
            }
        }
        self.tell_gate(&permit, end);
    }

    fn call_ended(&self, report: &Report, started: Option<Timestamp>, replayed: bool) {
        if let Some(started) = started {
            self.metrics.time(TimedWork::Call, started);
        }
        self.metrics.count(report, replayed);
    }

    fn name(&self) -> Option<&str> {
        self.metrics.name()
    }
}

#[inline]
fn nanos(at: Timestamp) -> u64 {
    (at - Timestamp::default()).as_nanos() as u64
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

/// The cause of an [`Error`] when the limit on attempts in flight kept a call from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the dependency is overloaded, and already has all the calls that it can answer in time")]
#[non_exhaustive]
pub struct AtLimit;
