//! Steers a limit that is engaged. Behind a queue, latency is in proportion to the attempts in
//! flight, so each batch says what limit would have given the latency that is wanted.

use super::{baseline::Baseline, cohorts::Cohort};

/// The share of the limit that is in force while the queue is longer than the deadline. The
/// dependency is still working on attempts that have timed out.
const TO_DRAIN: f64 = 0.25;
/// A limit that has fallen to this share of its start, with answers still slow, does not help.
const LOWEST: f64 = 0.2;
/// The limit lifts when no attempt sent for this long has shown a queue. An attempt takes up to
/// one deadline to show it, and a drained queue takes about as long to form again.
const LIFT_AFTER: f64 = 2.75;
const LIFT_AFTER_RELAPSE: f64 = 5.0;
/// A cut aims at least this far down, so that a limit which does not help soon reaches its lowest.
const LEAST_CUT: f64 = 0.9;
const MOST_GROWTH: f64 = 4.0;
/// This share of a batch may time out by chance, beyond the usual share.
const NOISE: f64 = 0.1;
/// The limit takes about this long to follow the batches, and no batch moves it over half way.
const SMOOTHING: f64 = 1.0 / 3.0;

#[derive(Debug)]
pub(super) struct Control {
    limit: f64,
    start: f64,
    /// Whether latency has been seen to follow the load.
    is_proven: bool,
    /// Whether the queue came back when an earlier limit lifted, which is proof too.
    is_relapse: bool,
}

impl Control {
    pub(super) fn new(start: f64, is_relapse: bool) -> Self {
        Self { limit: start, start, is_proven: is_relapse, is_relapse }
    }

    /// How long it stays with no sign of a queue.
    pub(super) fn lifts_after(&self) -> f64 {
        if self.is_relapse { LIFT_AFTER_RELAPSE } else { LIFT_AFTER }
    }

    pub(super) fn limit(&self, is_overflowing: bool) -> f64 {
        (self.limit * if is_overflowing { TO_DRAIN } else { 1.0 }).round().max(1.0)
    }

    /// Follows a batch that was sent over `span`. Returns whether the limit may be of any use.
    pub(super) fn adjust(&mut self, batch: &Cohort, span: f64, baseline: &Baseline) -> bool {
        let latency = batch.latency_with_timeouts(baseline.chance_of_timeout() + NOISE);
        self.is_proven |= latency < baseline.proof();
        let aim = if self.is_proven { baseline.target() } else { baseline.unqueued() };
        let fitting = batch.load() * (aim / latency).min(MOST_GROWTH);
        let wanted = if latency < aim {
            fitting.max(self.limit)
        } else {
            fitting.min(self.limit * LEAST_CUT)
        };
        // With no queue to be seen, every refusal may be needless.
        let weight = if latency < baseline.unqueued() { 1.0 } else { (span / SMOOTHING).min(0.5) };
        self.limit += weight * (wanted - self.limit);
        self.limit >= self.start * LOWEST
    }
}
