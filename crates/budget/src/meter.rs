//! One dependency's running totals, kept for its handle and given to the `metrics` facade.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
};

use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};
use tower_steady_core::{
    Outcome, Report, Stop,
    layer::{Tally, lock},
};

/// What a dependency's calls have come to, since its budget was made. A call is counted when it
/// ends or is cancelled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Calls, whatever their outcome.
    pub calls: u64,
    /// Calls that succeeded.
    pub succeeded: u64,
    /// Calls that were not sent.
    pub not_sent: u64,
    /// Calls that failed.
    pub failed: u64,
    /// Calls whose outcome is unknown.
    pub unknown: u64,
    /// Attempts, first ones included.
    pub attempts: u64,
    /// Attempts after the first: retries, hedges and polls.
    pub retries: u64,
    /// Calls that succeeded after a retry.
    pub retry_successes: u64,
    /// Calls answered from the dependency's record of their key.
    pub replayed: u64,
    /// Calls that did not succeed, by why they stopped.
    pub stops: HashMap<Stop, u64>,
}

#[derive(Default)]
pub(crate) struct Meter {
    pub(crate) name: OnceLock<Arc<str>>,
    /// Successes at the first attempt, which take no lock.
    plain: Tally,
    others: Mutex<Totals>,
    /// Registered at the first call, so that the recorder may be installed after the stack is built.
    handles: OnceLock<Handles>,
}

struct Handles {
    /// In the order of [`OUTCOMES`].
    calls: [Counter; 4],
    attempts: Counter,
    retries: Counter,
    retry_successes: Counter,
    replayed: Counter,
    stops: HashMap<Stop, Counter>,
    available: Gauge,
    waiting: Gauge,
    in_flight: Gauge,
}

const OUTCOMES: [Outcome; 4] =
    [Outcome::Succeeded, Outcome::NotSent, Outcome::Failed, Outcome::Unknown { key: None }];

fn describe() {
    describe_counter!("steady_calls_total", "Calls that have ended, by outcome.");
    describe_counter!("steady_attempts_total", "Attempts, first ones included.");
    describe_counter!("steady_retries_total", "Attempts after a call's first.");
    describe_counter!("steady_retry_successes_total", "Calls that succeeded after a retry.");
    describe_counter!("steady_stops_total", "Calls that did not succeed, by why they stopped.");
    describe_counter!("steady_dedupe_total", "Keyed requests, by how they were answered.");
    describe_gauge!("steady_budget_available", "Retries that the budget has room for.");
    describe_gauge!("steady_retries_waiting", "Retries in their backoff, or held at the gate.");
    describe_gauge!("steady_retries_in_flight", "Retries under way.");
}

impl Meter {
    /// Every series starts at zero, since Prometheus cannot see the first rise of one that does not.
    #[inline]
    fn handles(&self) -> &Handles {
        self.handles.get_or_init(|| {
            let name = self.name.get().cloned().unwrap_or_else(|| "unnamed".into());
            describe();
            let plain = |metric| counter!(metric, "dependency" => name.clone());
            let labelled = |metric, label, value: &'static str| counter!(metric, "dependency" => name.clone(), label => value);
            let gauge = |metric| gauge!(metric, "dependency" => name.clone());
            Handles {
                calls: OUTCOMES.map(|outcome| labelled("steady_calls_total", "outcome", outcome.as_str())),
                attempts: plain("steady_attempts_total"),
                retries: plain("steady_retries_total"),
                retry_successes: plain("steady_retry_successes_total"),
                replayed: labelled("steady_dedupe_total", "result", "replayed"),
                stops: Stop::ALL.iter().map(|&stop| (stop, labelled("steady_stops_total", "reason", stop.as_str()))).collect(),
                available: gauge("steady_budget_available"),
                waiting: gauge("steady_retries_waiting"),
                in_flight: gauge("steady_retries_in_flight"),
            }
        })
    }

    pub(crate) fn start(&self) {
        self.handles();
    }

    /// Counts a success at the first attempt.
    #[inline]
    pub(crate) fn count_success(&self, replayed: bool) {
        if replayed {
            return self.count_other(&Report::PLAIN_SUCCESS, replayed);
        }
        let handles = self.handles();
        self.plain.add();
        handles.calls[0].increment(1);
        handles.attempts.increment(1);
    }

    pub(crate) fn count(&self, report: &Report, replayed: bool) {
        match report {
            Report { attempts: 1, stop: None, .. } => self.count_success(replayed),
            _ => self.count_other(report, replayed),
        }
    }

    fn count_other(&self, report: &Report, replayed: bool) {
        let handles = self.handles();
        let totals = &mut *lock(&self.others);
        let add = |total: &mut u64, counter: &Counter, amount: u64| {
            *total += amount;
            counter.increment(amount);
        };
        totals.calls += 1;
        match report.outcome {
            Outcome::Succeeded => add(&mut totals.succeeded, &handles.calls[0], 1),
            Outcome::NotSent => add(&mut totals.not_sent, &handles.calls[1], 1),
            Outcome::Failed => add(&mut totals.failed, &handles.calls[2], 1),
            Outcome::Unknown { .. } => add(&mut totals.unknown, &handles.calls[3], 1),
        }
        let attempts = u64::from(report.attempts);
        add(&mut totals.attempts, &handles.attempts, attempts);
        add(&mut totals.retries, &handles.retries, attempts.saturating_sub(1));
        add(&mut totals.replayed, &handles.replayed, replayed.into());
        match report.stop {
            Some(stop) => add(totals.stops.entry(stop).or_default(), &handles.stops[&stop], 1),
            None => {
                add(&mut totals.retry_successes, &handles.retry_successes, (attempts > 1).into())
            }
        }
    }

    /// Sets the gauges, once there has been a call.
    pub(crate) fn show(&self, levels: impl FnOnce() -> (u64, u32, u32)) {
        let Some(handles) = self.handles.get() else { return };
        let (available, waiting, in_flight) = levels();
        handles.available.set(available as f64);
        handles.waiting.set(waiting);
        handles.in_flight.set(in_flight);
    }

    pub(crate) fn totals(&self) -> Totals {
        let (plain, mut totals) = (self.plain.sum(), lock(&self.others).clone());
        totals.calls += plain;
        totals.succeeded += plain;
        totals.attempts += plain;
        totals
    }
}
