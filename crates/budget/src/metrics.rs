//! One dependency's running totals, kept for its handle and given to the `metrics` facade.
//!
//! An exporter may forget a series that has been idle, which silences the handles to it. So they
//! are registered again whenever they are a little old.

use std::{
    cell::LazyCell,
    collections::HashMap,
    mem::discriminant,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{
    Counter, Gauge, Histogram, IntoF64, Key, Label, Level, Metadata, Unit, describe_counter,
    describe_gauge, describe_histogram, histogram, with_recorder,
};
use thread_local::ThreadLocal;
use tower_steady_core::{Outcome, Report, Stop};
use tower_steady_internal::{Timestamp, lock};

use crate::snapshot::Snapshot;

const REGISTER_EVERY: Duration = Duration::from_millis(100);
const METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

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
pub(crate) struct Metrics {
    name: OnceLock<Arc<str>>,
    /// Made at the first call, so that the budget may be named after it is built.
    series: OnceLock<Mutex<Series>>,
    /// Successes at the first attempt, which take no lock that threads share.
    plain: ThreadLocal<Box<Mutex<PlainSuccesses>>>,
    others: Mutex<Totals>,
    /// Whether the histograms were found to have no recorder, since they were last registered.
    untimed: AtomicBool,
}

/// What is timed, in the order of [`HISTOGRAMS`].
#[derive(Clone, Copy)]
pub(crate) enum TimedWork {
    Call,
    Attempt,
}

/// A value that is worked out only if it is asked for, which a series with no recorder never does.
struct Lazy<F>(F);

impl<F: FnOnce() -> f64> IntoF64 for Lazy<F> {
    fn into_f64(self) -> f64 {
        self.0()
    }
}

#[derive(Default)]
struct PlainSuccesses {
    count: u64,
    /// The counters of succeeded calls and of attempts.
    counters: Option<[Counter; 2]>,
    histograms: Option<[Histogram; 2]>,
}

struct Series {
    /// In the order of [`COUNTERS`], and then one for each of [`Stop::ALL`].
    counters: Vec<(Key, Counter)>,
    /// In the order of [`GAUGES`].
    gauges: Vec<(Key, Gauge)>,
    histograms: [(Key, Histogram); 2],
    registered_at: Timestamp,
}

type CounterName = (&'static str, Option<(&'static str, &'static str)>);
type GaugeName = (&'static str, fn(&Snapshot) -> f64);

const COUNTERS: [CounterName; 8] = [
    ("steady_calls_total", Some(("outcome", "succeeded"))),
    ("steady_attempts_total", None),
    ("steady_calls_total", Some(("outcome", "not-sent"))),
    ("steady_calls_total", Some(("outcome", "failed"))),
    ("steady_calls_total", Some(("outcome", "unknown"))),
    ("steady_retries_total", None),
    ("steady_retry_successes_total", None),
    ("steady_dedupe_total", Some(("result", "replayed"))),
];

const GAUGES: [GaugeName; 4] = [
    ("steady_budget_available", |now| now.available as f64),
    ("steady_retries_waiting", |now| now.waiting.into()),
    ("steady_retries_in_flight", |now| now.in_flight.into()),
    ("steady_attempt_limit", |now| now.limit.unwrap_or(0).into()),
];

const HISTOGRAMS: [&str; 2] = ["steady_call_duration_seconds", "steady_attempt_duration_seconds"];
const WAIT_FOR_TURN: &str = "steady_rate_limit_wait_seconds";

fn describe() {
    describe_histogram!(WAIT_FOR_TURN, Unit::Seconds, "An attempt's wait for its turn.");
    describe_histogram!(
        HISTOGRAMS[0],
        Unit::Seconds,
        "A call's time, from its start to its outcome."
    );
    describe_histogram!(HISTOGRAMS[1], Unit::Seconds, "An attempt's time, to its verdict.");
    describe_counter!("steady_calls_total", "Calls that have ended, by outcome.");
    describe_counter!("steady_attempts_total", "Attempts, first ones included.");
    describe_counter!("steady_retries_total", "Attempts after a call's first.");
    describe_counter!("steady_retry_successes_total", "Calls that succeeded after a retry.");
    describe_counter!("steady_stops_total", "Calls that did not succeed, by why they stopped.");
    describe_counter!("steady_dedupe_total", "Keyed requests, by how they were answered.");
    describe_gauge!("steady_budget_available", "Retries that the budget has room for.");
    describe_gauge!("steady_retries_waiting", "Retries in their backoff, or held at the gate.");
    describe_gauge!("steady_retries_in_flight", "Retries under way.");
    describe_gauge!(
        "steady_attempt_limit",
        "The limit on attempts in flight; zero while there is none."
    );
}

impl Series {
    fn new(dependency: Arc<str>) -> Self {
        describe();
        let key = |(name, label): CounterName| {
            let label = label.map(|(name, value)| Label::new(name, value));
            let labels = [Label::new("dependency", dependency.clone())].into_iter().chain(label);
            Key::from_parts(name, labels.collect::<Vec<_>>())
        };
        let stops =
            Stop::ALL.iter().map(|it| ("steady_stops_total", Some(("reason", it.as_str()))));
        let counters = COUNTERS.into_iter().chain(stops).map(|name| (key(name), Counter::noop()));
        let gauges = GAUGES.iter().map(|&(name, _)| (key((name, None)), Gauge::noop()));
        let histograms = HISTOGRAMS.map(|name| (key((name, None)), Histogram::noop()));
        let registered_at = Timestamp::default();
        Self { counters: counters.collect(), gauges: gauges.collect(), histograms, registered_at }
    }

    /// Every series starts at zero, since Prometheus cannot see the first rise of one that does not.
    fn register(&mut self, now: Timestamp) {
        self.registered_at = now;
        with_recorder(|recorder| {
            for (key, counter) in &mut self.counters {
                *counter = recorder.register_counter(key, &METADATA);
            }
            for (key, gauge) in &mut self.gauges {
                *gauge = recorder.register_gauge(key, &METADATA);
            }
            for (key, histogram) in &mut self.histograms {
                *histogram = recorder.register_histogram(key, &METADATA);
            }
        });
    }

    /// Gives a thread its own handles to the series that every call adds to.
    fn share_with(&self, plain: &mut PlainSuccesses) {
        plain.counters = Some([0, 1].map(|index| self.counters[index].1.clone()));
        plain.histograms = Some([0, 1].map(|index| self.histograms[index].1.clone()));
    }
}

impl Metrics {
    pub(crate) fn new(name: Option<Arc<str>>) -> Self {
        Self { name: name.map(OnceLock::from).unwrap_or_default(), ..Self::default() }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.name.get().map(|name| &**name)
    }

    pub(crate) fn set_name_once(&self, name: &str) {
        self.name.get_or_init(|| name.into());
    }

    /// Makes the series, if this is the first call.
    pub(crate) fn start(&self) {
        let name = || self.name.get().cloned().unwrap_or_else(|| "unnamed".into());
        self.series.get_or_init(|| Mutex::new(Series::new(name())));
    }

    /// Shows `update` the series, freshly registered, once there has been a call.
    fn with_series<R>(&self, now: Timestamp, update: impl FnOnce(&Series) -> R) -> Option<R> {
        let mut series = lock(self.series.get()?);
        if now >= series.registered_at + REGISTER_EVERY {
            series.register(now);
            self.plain.iter().for_each(|plain| series.share_with(&mut lock(plain)));
            self.untimed.store(false, Relaxed);
        }
        Some(update(&series))
    }

    #[inline]
    pub(crate) fn count(&self, report: &Report, replayed: bool) {
        if report.attempts == 1 && report.stop.is_none() && !replayed {
            let mut plain = lock(self.plain.get_or_default());
            if let PlainSuccesses { count, counters: Some(counters), .. } = &mut *plain {
                *count += 1;
                return counters.iter().for_each(|counter| counter.increment(1));
            }
        }
        self.count_under_lock(report, replayed);
    }

    #[cold]
    fn count_under_lock(&self, report: &Report, replayed: bool) {
        let attempts = u64::from(report.attempts);
        let is =
            |outcome: Outcome| u64::from(discriminant(&report.outcome) == discriminant(&outcome));
        let stop = Stop::ALL.iter().position(|&stop| Some(stop) == report.stop);
        let totals = &mut *lock(&self.others);
        totals.calls += 1;
        if let Some(stop) = report.stop {
            *totals.stops.entry(stop).or_default() += 1;
        }
        // In the order of `COUNTERS`.
        let amounts = [
            (&mut totals.succeeded, is(Outcome::Succeeded)),
            (&mut totals.attempts, attempts),
            (&mut totals.not_sent, is(Outcome::NotSent)),
            (&mut totals.failed, is(Outcome::Failed)),
            (&mut totals.unknown, is(Outcome::Unknown { key: None })),
            (&mut totals.retries, attempts.saturating_sub(1)),
            (&mut totals.retry_successes, (stop.is_none() && attempts > 1).into()),
            (&mut totals.replayed, replayed.into()),
        ];
        self.start();
        self.with_series(Timestamp::now(), |series| {
            for ((total, amount), (_, counter)) in amounts.into_iter().zip(&series.counters) {
                *total += amount;
                counter.increment(amount);
            }
            stop.inspect(|stop| series.counters[COUNTERS.len() + stop].1.increment(1));
            let plain = &mut lock(self.plain.get_or_default());
            if plain.counters.is_none() {
                series.share_with(plain);
            }
        });
    }

    /// Records how long a call or attempt that began at `start` has taken.
    #[inline]
    pub(crate) fn time(&self, timed: TimedWork, start: Timestamp) {
        if !self.untimed.load(Relaxed) {
            self.record(timed, start);
        }
    }

    fn record(&self, timed: TimedWork, start: Timestamp) {
        let plain = self.plain.get_or_default();
        if lock(plain).histograms.is_none() {
            self.start();
            self.with_series(Timestamp::now(), |series| series.share_with(&mut lock(plain)));
        }
        let mut was_asked = false;
        if let Some(histograms) = &lock(plain).histograms {
            histograms[timed as usize].record(Lazy(|| {
                was_asked = true;
                (Timestamp::now() - start).as_secs_f64()
            }));
        }
        if !was_asked {
            self.untimed.store(true, Relaxed);
        }
    }

    /// Only a dependency with a rate limit has this series.
    pub(crate) fn record_wait_for_turn(&self, waited: Duration) {
        let dependency = self.name.get().cloned().unwrap_or_else(|| "unnamed".into());
        histogram!(WAIT_FOR_TURN, "dependency" => dependency).record(waited);
    }

    pub(crate) fn set_gauges(&self, now: Timestamp, snapshot: impl FnOnce() -> Snapshot) {
        self.with_series(now, |series| {
            let snapshot = LazyCell::new(snapshot);
            for ((_, gauge), (_, read)) in series.gauges.iter().zip(GAUGES) {
                gauge.set(Lazy(|| read(&snapshot)));
            }
        });
    }

    pub(crate) fn totals(&self) -> Totals {
        let plain: u64 = self.plain.iter().map(|plain| lock(plain).count).sum();
        let mut totals = lock(&self.others).clone();
        totals.calls += plain;
        totals.succeeded += plain;
        totals.attempts += plain;
        totals
    }
}
