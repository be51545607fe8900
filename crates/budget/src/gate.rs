//! A budget's state behind its lock. Pure: the time is an argument, and wake-ups are handed back.

use std::{
    mem,
    sync::{Arc, Mutex},
};

use tower_steady_core::{
    Stop,
    budget::{AttemptEnd, Permit, Signal},
};
use tower_steady_internal::{Allowance, Timestamp};

use crate::{
    health::HealthMonitor,
    limit::AttemptLimit,
    log::HealthLog,
    release::ReleaseRate,
    settings::{DialSetting, Settings},
    snapshot::Snapshot,
    waiters::{Grant, PermitNote, Waiters},
};

mod admission;

pub(crate) struct Gate {
    pub(crate) settings: Settings,
    pub(crate) monitor: HealthMonitor,
    pub(crate) waiters: Waiters,
    pub(crate) limit: AttemptLimit,
    pub(crate) log: HealthLog,
    /// When `catch_up` last ran.
    stepped_at: Timestamp,
    /// The latest success came at or after this moment.
    answered_at: Timestamp,
    /// When an attempt was last found waiting in a queue of this process.
    queued_here_at: Timestamp,
    pub(crate) dials: Vec<Arc<Mutex<DialSetting>>>,
    /// The strictest of the dials.
    dial: DialSetting,
    allowance: Arc<Allowance>,
    /// The allowance's deposits that the gate has seen. Any beyond these are successes that did not
    /// take the lock.
    deposits: u64,
    /// Set from the gate's closing until its backlog is gone.
    release: Option<ReleaseRate>,
    in_flight: u32,
    unanswered_hedges: u32,
}

impl Gate {
    pub(crate) fn new(settings: Settings, allowance: Arc<Allowance>) -> Self {
        Self {
            settings,
            monitor: HealthMonitor::default(),
            waiters: Waiters::default(),
            limit: AttemptLimit::default(),
            log: HealthLog::default(),
            stepped_at: Timestamp::default(),
            answered_at: Timestamp::default(),
            queued_here_at: Timestamp::default(),
            dials: Vec::new(),
            dial: DialSetting::default(),
            allowance,
            deposits: 0,
            release: None,
            in_flight: 0,
            unanswered_hedges: 0,
        }
    }

    /// Applies the settings and dials, also to the retries that are already waiting.
    pub(crate) fn enforce(&mut self, strictest_dial: DialSetting) {
        self.dial = strictest_dial;
        self.allowance.set(self.ratio(), self.settings.reserve);
        self.waiters.wake_all();
    }

    /// Accounts for the successes and the time that have passed since the lock was last held. Call
    /// it before every other step.
    pub(crate) fn catch_up(&mut self, now: Timestamp) {
        self.monitor.forget_if_idle(now);
        if !self.settings.adaptive_limit {
            self.limit.stop_watching();
        }
        self.limit.catch_up(now);
        let successes = self.allowance.deposits().saturating_sub(self.deposits);
        let last_step = mem::replace(&mut self.stepped_at, now);
        if successes > 0 {
            self.answered_at = last_step;
            self.deposits += successes;
            self.record(now, Signal::Healthy, successes);
            if let Some(release) = &mut self.release {
                release.calls_succeeded(successes);
            }
        }
    }

    /// Gives out the grants that are due. Call it after every other step, so that no step can
    /// forget a wake-up. Returns whether the gate must be told of each success as it happens.
    pub(crate) fn settle(&mut self, now: Timestamp) -> bool {
        let closed = self.monitor.unhealthy_for(now).is_some();
        if closed {
            self.release.get_or_insert_with(|| ReleaseRate::new(now)).hold(now);
        }
        while self.waiters.held() > 0 && self.can_release() {
            let grant = match &mut self.release {
                Some(release) => release.take_grant(now),
                None => Some(Grant::Ordinary),
            };
            let Some(grant) = grant else { break };
            self.postpone_probe(now);
            self.in_flight += 1;
            self.waiters.grant(grant);
        }
        if !closed && self.waiters.held() == 0 {
            self.release = None;
        }
        if let Some(at) = self.next_probe() {
            self.waiters.wake_first_by(at);
        }
        self.release.is_some() || self.limit.is_watching()
    }

    /// Admits a first attempt, unless the breaker is open and no probe is due, or the limit is full.
    pub(crate) fn admit_call(&mut self, now: Timestamp) -> Result<Permit, Stop> {
        if self.is_breaker_open() {
            if self.release.as_ref().is_some_and(|release| now < release.next_probe()) {
                return Err(Stop::BreakerOpen);
            }
            self.postpone_probe(now);
        }
        let cohort = self.limit.admit(now, false)?;
        Ok(Permit::first(PermitNote { grant: Grant::Ordinary, cohort }.bits()))
    }

    /// Takes back a permit. A timeout that was `overtaken` by a later attempt's answer points to
    /// a bad replica or request, and not to a queue.
    pub(crate) fn attempt_ended(
        &mut self,
        now: Timestamp,
        permit: &Permit,
        end: &AttemptEnd,
        overtaken: bool,
    ) {
        let note = PermitNote::of(permit);
        if self.settings.adaptive_limit {
            self.limit.attempt_ended(now, note.cohort, end);
        }
        if end.signal == Signal::Healthy {
            self.answered_at = now;
        }
        let signal =
            if end.signal == Signal::TimedOut && overtaken { Signal::Failed } else { end.signal };
        if permit.is_retry {
            self.retry_ended(now, note.grant, signal);
        } else if signal != Signal::Healthy {
            self.call_ended(now, signal);
        }
    }

    /// Whether an attempt waited in a queue of this process, such as a `Buffer`. The sign is a
    /// request whose body is unread while earlier requests are answered. Attempts that were under
    /// way at the same time have waited there too, even if they have now been read.
    pub(crate) fn was_queued_here(
        &mut self,
        now: Timestamp,
        sent_at: Timestamp,
        is_unread: bool,
    ) -> bool {
        // Successes are reported to the gate in batches, one for each `STEP`. So `answered_at` may
        // be a step out of date, and the comparison allows for that.
        let is_answering = sent_at <= self.answered_at + Allowance::STEP;
        if is_answering && is_unread {
            self.queued_here_at = now;
        }
        is_answering && sent_at < self.queued_here_at
    }

    /// Counts a call that is not a success. A success is only a deposit.
    pub(crate) fn call_ended(&mut self, now: Timestamp, signal: Signal) {
        self.allowance.deposit(now);
        self.deposits += 1;
        self.record(now, signal, 1);
    }

    pub(crate) fn retry_ended(&mut self, now: Timestamp, grant: Grant, signal: Signal) {
        self.release_slot(grant);
        self.record(now, signal, 1);
        if let (Signal::Healthy, Some(release)) = (signal, &mut self.release) {
            release.retry_succeeded(now, self.waiters.held());
            if grant == Grant::Probe {
                release.pass_on(now, grant);
            }
        }
    }

    pub(crate) fn snapshot(&self, now: Timestamp) -> Snapshot {
        let balance = self.allowance.balance(now);
        let room = balance.room.saturating_sub(self.waiters.charged());
        Snapshot {
            health: self.monitor.health(),
            breaker_open: self.is_breaker_open(),
            limit: self.limit.current(),
            switched_off: self.dial.off,
            ratio: self.ratio(),
            calls: balance.calls,
            retries: balance.retries,
            available: if self.dial.off { 0 } else { room },
            waiting: self.waiters.len(),
            in_flight: self.in_flight,
        }
    }

    fn record(&mut self, now: Timestamp, signal: Signal, count: u64) {
        match signal {
            Signal::Healthy => {
                self.unanswered_hedges = 0;
                self.monitor.succeeded(now, count);
            }
            Signal::Failed | Signal::Throttled | Signal::TimedOut => {
                self.monitor.failed(now, signal != Signal::Failed);
                if self.monitor.is_down() {
                    self.postpone_probe(now);
                }
            }
            Signal::Neutral => {}
        }
    }

    fn release_slot(&mut self, grant: Grant) {
        self.in_flight -= 1;
        if let (Grant::Probe, Some(release)) = (grant, &mut self.release) {
            release.probe_ended();
        }
    }

    fn postpone_probe(&mut self, now: Timestamp) {
        if let Some(release) = &mut self.release {
            release.postpone_probe(now, self.monitor.failing_for(now));
        }
    }

    fn next_probe(&self) -> Option<Timestamp> {
        self.release.as_ref().filter(|_| self.can_release()).map(ReleaseRate::next_probe)
    }

    fn available(&self, now: Timestamp) -> u64 {
        self.allowance.balance(now).room.saturating_sub(self.waiters.charged())
    }

    /// Whether a waiter could go. Under overload not even a probe does, since every client of a
    /// fleet would send its own.
    fn can_release(&self) -> bool {
        self.has_room_in_flight() && !self.monitor.is_throttled()
    }

    fn has_room_in_flight(&self) -> bool {
        self.in_flight < self.settings.max_in_flight
    }

    fn is_breaker_open(&self) -> bool {
        self.settings.breaker && self.monitor.is_down()
    }

    fn ratio(&self) -> f64 {
        self.settings.ratio.min(self.dial.ratio)
    }
}
