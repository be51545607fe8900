//! What recent attempts say of the dependency. Pure: the time is an argument.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use crate::snapshot::Health;

/// Failures in a row that make the dependency down.
const DOWN_AFTER: u32 = 8;
/// A run of failures shorter than this may come from an overloaded server that turns work away in
/// bursts.
const BRIEF: Duration = Duration::from_millis(250);
/// A brief run of failures is taken for overload if it ends this soon after the last run did.
const RECURRING: Duration = Duration::from_secs(1);
/// After this long with no attempt, the dependency's health is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(20);

/// Trips at about 15% for a busy client, and on three in a row for a quiet one.
const THROTTLED: Threshold = Threshold { share: 0.1, slack: 2.5, attempts: 50.0, half_life: 5.0 };
/// Trips at about 42% and clears at 37%. Below that, retries are worth their load.
const FAILING: Threshold = Threshold { share: 0.36, slack: 6.0, attempts: 100.0, half_life: 20.0 };

/// When a share of bad attempts is too high.
#[derive(Debug)]
struct Threshold {
    share: f64,
    /// Bad attempts beyond the share that are put down to chance. It also keeps a share near the
    /// limit from flickering, since the state only clears once the excess is under one.
    slack: f64,
    /// About how many attempts are remembered.
    attempts: f64,
    /// The time in which old attempts lose half their weight, in seconds.
    half_life: f64,
}

/// Fading counts of attempts, and of the bad ones among them.
#[derive(Clone, Copy, Debug, Default)]
struct FadingShare {
    seen: f64,
    bad: f64,
    too_high: bool,
}

impl FadingShare {
    fn add(&mut self, limit: &Threshold, elapsed: Duration, count: u64, bad: bool) {
        let kept = (1.0 - limit.attempts.recip()).powi(count.try_into().unwrap_or(i32::MAX));
        let added = limit.attempts * (1.0 - kept);
        let kept = kept * (-elapsed.as_secs_f64() / limit.half_life).exp2();
        self.seen = self.seen * kept + added;
        self.bad = self.bad * kept + if bad { added } else { 0.0 };
        let excess = self.bad - limit.share * self.seen;
        self.too_high = excess > if self.too_high { 1.0 } else { limit.slack };
    }
}

/// Failures in a row.
#[derive(Debug)]
struct FailureRun {
    length: u32,
    began: Timestamp,
    failing_before: FadingShare,
}

#[derive(Debug, Default)]
pub(crate) struct HealthMonitor {
    throttled: FadingShare,
    failing: FadingShare,
    run: Option<FailureRun>,
    last_attempt: Option<Timestamp>,
    last_down: Option<Timestamp>,
    unhealthy_since: Option<Timestamp>,
}

impl HealthMonitor {
    pub(crate) fn forget_if_idle(&mut self, now: Timestamp) {
        if self.last_attempt.is_some_and(|at| now >= at + FORGET_AFTER) {
            *self = Self::default();
        }
    }

    pub(crate) fn succeeded(&mut self, now: Timestamp, count: u64) {
        if let Some(run) = self.run.take().filter(|run| run.length >= DOWN_AFTER) {
            let recurring = self.last_down.replace(now).is_some_and(|at| now - at < RECURRING);
            // An outage that is over says nothing of how many attempts will fail from here on.
            if !recurring || now - run.began >= BRIEF {
                self.failing = run.failing_before;
            }
        }
        self.add(now, count, false, false);
    }

    pub(crate) fn failed(&mut self, now: Timestamp, overloaded: bool) {
        let first = FailureRun { length: 0, began: now, failing_before: self.failing };
        let run = self.run.get_or_insert(first);
        run.length = run.length.saturating_add(1);
        self.add(now, 1, true, overloaded);
    }

    /// An attempt is slow enough to suggest a queue, though it has not failed.
    pub(crate) fn overdue(&mut self, now: Timestamp) {
        self.add(now, 1, false, true);
    }

    fn add(&mut self, now: Timestamp, count: u64, failed: bool, overloaded: bool) {
        let elapsed = now - self.last_attempt.replace(now).unwrap_or(now);
        self.throttled.add(&THROTTLED, elapsed, count, overloaded);
        self.failing.add(&FAILING, elapsed, count, failed);
        let unhealthy = self.health() != Health::Healthy;
        self.unhealthy_since = unhealthy.then(|| self.unhealthy_since.unwrap_or(now));
    }

    pub(crate) fn health(&self) -> Health {
        if self.is_down() && !self.is_throttled() {
            Health::Down
        } else if self.is_throttled() || self.failing.too_high {
            Health::Shedding
        } else {
            Health::Healthy
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.length >= DOWN_AFTER)
    }

    /// Whether the dependency shows overload outright, by throttling or timing out.
    pub(crate) fn is_throttled(&self) -> bool {
        self.throttled.too_high
    }

    /// How long the dependency has been anything but healthy.
    pub(crate) fn unhealthy_for(&self, now: Timestamp) -> Option<Duration> {
        self.unhealthy_since.map(|since| now - since)
    }

    /// How long every attempt has been failing.
    pub(crate) fn failing_for(&self, now: Timestamp) -> Duration {
        self.run.as_ref().map_or(Duration::ZERO, |run| now - run.began)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throttling_counts_for_less_as_it_ages() {
        for (seconds_apart, needed) in [(0, Some(3)), (1, Some(4)), (10, None)] {
            let (mut monitor, start) = (HealthMonitor::default(), Timestamp::now());
            let tripped = (1..100).find(|count| {
                monitor.failed(start + Duration::from_secs(count * seconds_apart), true);
                monitor.is_throttled()
            });
            assert_eq!(tripped, needed, "{seconds_apart} s apart");
        }
    }

    #[test]
    fn a_busy_client_sheds_at_a_fifth_throttled_and_not_at_a_tenth() {
        for (successes_between, health) in [(4, Health::Shedding), (9, Health::Healthy)] {
            let (mut monitor, now) = (HealthMonitor::default(), Timestamp::now());
            for _ in 0..200 {
                monitor.succeeded(now, successes_between);
                monitor.failed(now, true);
            }
            assert_eq!(monitor.health(), health);
        }
    }

    #[test]
    fn brief_outages_that_keep_coming_are_overload_and_others_are_forgiven() {
        for (lasting, period, health) in [
            (Duration::ZERO, RECURRING / 2, Health::Shedding),
            (Duration::ZERO, RECURRING, Health::Healthy),
            (BRIEF, RECURRING / 2, Health::Healthy),
        ] {
            let (mut monitor, start) = (HealthMonitor::default(), Timestamp::now());
            for began in (0..5).map(|outage| start + period * outage) {
                (0..20).for_each(|_| monitor.failed(began, false));
                monitor.succeeded(began + lasting, 1);
            }
            assert_eq!(monitor.health(), health, "{lasting:?} in every {period:?}");
        }
    }
}
