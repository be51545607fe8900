//! A budget's state behind its lock. Pure: the time is an argument, and wake-ups are handed back.

mod rule;

use std::sync::Arc;

use tokio::time::Instant;
use tower_steady_core::layer::{Allowance, Signal};

pub(crate) use self::rule::Ticket;
use crate::{
    BudgetBuilder, Dial, Snapshot,
    dial::Limits,
    health::Monitor,
    news::Announcer,
    pace::Pace,
    waiters::{Turn, Waiters},
};

pub(crate) struct Gate {
    pub(crate) settings: BudgetBuilder,
    pub(crate) monitor: Monitor,
    pub(crate) waiters: Waiters,
    pub(crate) announcer: Announcer,
    pub(crate) dials: Vec<Dial>,
    /// The strictest of the dials.
    limits: Limits,
    allowance: Arc<Allowance>,
    /// Deposits accounted for. Any beyond these are successes that did not take the lock.
    deposits: u64,
    /// Set from the gate's closing until its backlog is gone.
    pace: Option<Pace>,
    in_flight: u32,
    blind_hedges: u32,
}

impl Gate {
    pub(crate) fn new(settings: BudgetBuilder, allowance: Arc<Allowance>) -> Self {
        Self {
            settings,
            monitor: Monitor::default(),
            waiters: Waiters::default(),
            announcer: Announcer::default(),
            dials: Vec::new(),
            limits: Limits::default(),
            allowance,
            deposits: 0,
            pace: None,
            in_flight: 0,
            blind_hedges: 0,
        }
    }

    /// Puts the settings and dials in force, on those already waiting too.
    pub(crate) fn enforce(&mut self) {
        self.limits = Limits::strictest(&self.dials);
        self.allowance.set(self.ratio(), self.settings.reserve);
        self.waiters.wake_all();
    }

    /// Takes in what happened while the lock was free. Comes before every other step.
    pub(crate) fn catch_up(&mut self, now: Instant) {
        self.monitor.forget_if_idle(now);
        let successes = self.allowance.deposits().saturating_sub(self.deposits);
        if successes > 0 {
            self.deposits += successes;
            self.record(now, Signal::Healthy, successes);
            if let Some(pace) = &mut self.pace {
                pace.calls_succeeded(successes);
            }
        }
    }

    /// Gives out the turns that are due. Comes after every other step, so that none can forget a
    /// wake-up. Returns whether the gate needs to hear of each success as it happens.
    pub(crate) fn settle(&mut self, now: Instant) -> bool {
        let closed = self.monitor.troubled_for(now).is_some();
        if closed {
            self.pace.get_or_insert_with(|| Pace::new(now)).hold(now);
        }
        while self.waiters.held() > 0 && self.has_room_in_flight() {
            let turn = match &mut self.pace {
                Some(pace) => pace.take_turn(now),
                None => Some(Turn::Ordinary),
            };
            let Some(turn) = turn else { break };
            self.postpone_probe(now);
            self.in_flight += 1;
            self.waiters.grant(turn);
        }
        if !closed && self.waiters.held() == 0 {
            self.pace = None;
        }
        if let Some(at) = self.next_probe() {
            self.waiters.alarm_first(at);
        }
        self.pace.is_some()
    }

    /// Whether a first attempt may go: always, unless the breaker is open and no probe is due.
    pub(crate) fn admit_call(&mut self, now: Instant) -> bool {
        if !self.is_breaker_open() {
            return true;
        }
        let probe = self.pace.as_ref().is_none_or(|pace| now >= pace.next_probe());
        if probe {
            self.postpone_probe(now);
        }
        probe
    }

    /// Counts a call that is not a success. A success is only a deposit.
    pub(crate) fn call_ended(&mut self, now: Instant, signal: Signal) {
        self.allowance.deposit(now);
        self.deposits += 1;
        self.record(now, signal, 1);
    }

    pub(crate) fn retry_ended(&mut self, now: Instant, turn: Turn, signal: Signal) {
        self.land(turn);
        self.record(now, signal, 1);
        if let (Signal::Healthy, Some(pace)) = (signal, &mut self.pace) {
            pace.retry_succeeded(now, self.waiters.held());
            if turn == Turn::Probe {
                pace.pass_on(now, turn);
            }
        }
    }

    pub(crate) fn snapshot(&self, now: Instant) -> Snapshot {
        let (balance, (available, waiting, in_flight)) =
            (self.allowance.balance(now), self.levels(now));
        Snapshot {
            health: self.monitor.health(),
            breaker_open: self.is_breaker_open(),
            switched_off: self.limits.off,
            ratio: self.ratio(),
            calls: balance.calls,
            retries: balance.retries,
            available,
            waiting,
            in_flight,
        }
    }

    /// The retries that there is room for, that are waiting, and that are under way.
    pub(crate) fn levels(&self, now: Instant) -> (u64, u32, u32) {
        (if self.limits.off { 0 } else { self.available(now) }, self.waiters.len(), self.in_flight)
    }

    fn record(&mut self, now: Instant, signal: Signal, count: u64) {
        match signal {
            Signal::Healthy => {
                self.blind_hedges = 0;
                self.monitor.succeeded(now, count);
            }
            Signal::Failed | Signal::Throttled => {
                self.monitor.failed(now, signal == Signal::Throttled);
                if self.monitor.is_down() {
                    self.postpone_probe(now);
                }
            }
            Signal::Neutral => {}
        }
    }

    fn land(&mut self, turn: Turn) {
        self.in_flight -= 1;
        if let (Turn::Probe, Some(pace)) = (turn, &mut self.pace) {
            pace.probe_ended();
        }
    }

    fn postpone_probe(&mut self, now: Instant) {
        if let Some(pace) = &mut self.pace {
            pace.postpone_probe(now, self.monitor.failing_for(now));
        }
    }

    fn next_probe(&self) -> Option<Instant> {
        self.pace.as_ref().filter(|_| self.has_room_in_flight()).map(Pace::next_probe)
    }

    fn available(&self, now: Instant) -> u64 {
        self.allowance.balance(now).room.saturating_sub(self.waiters.charged())
    }

    fn has_room_in_flight(&self) -> bool {
        self.in_flight < self.settings.max_in_flight
    }

    fn is_breaker_open(&self) -> bool {
        self.settings.breaker && self.monitor.is_down()
    }

    fn ratio(&self) -> f64 {
        self.settings.ratio.min(self.limits.ratio)
    }
}
